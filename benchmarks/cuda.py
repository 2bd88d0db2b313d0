"""On a machine with an NVIDIA card: check the CUDA kernel against the portable engine, then time it.

    python -m benchmarks.cuda
    compute-sanitizer --tool racecheck python -m benchmarks.cuda --check-only

The JAX baseline needs a CUDA build of JAX.
"""

import sys

import torch

import bulwarq as bq
from benchmarks.race import case_of
from benchmarks.timing import median_seconds
from tests.random_circuits import (
    random_angles,
    random_circuit,
    random_observables,
    random_state,
    with_gradients,
)

KERNEL, PORTABLE = bq.Simulator(engine="cuda"), bq.Simulator(engine="portable")
QUBITS, LAYERS, BATCH = 8, 32, 16_384
PORTABLE_BATCH = 2048  # autograd keeps a state for each gate


def check():
    for n_qubits in range(1, 12):
        circuit, observables = random_circuit(n_qubits, n_qubits), random_observables(n_qubits, n_qubits)
        for dtype, tolerance in (torch.float64, 1e-10), (torch.float32, 1e-4):
            angles, state = random_angles(circuit, 11, n_qubits, dtype), random_state(11, n_qubits)
            ours, theirs = (
                [
                    with_gradients(output.cpu(), angles, state)
                    for start in (None, state)
                    for output in (
                        simulator.expectations(circuit, angles.cuda(), observables, state=start),
                        simulator.states(circuit, angles.cuda(), state=start),
                    )
                ]
                for simulator in (KERNEL, PORTABLE)
            )
            torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)
    print(f"The kernel agrees with the portable engine on {torch.cuda.get_device_name()}.")


def race():
    from benchmarks.peers import jax_baseline

    circuit = bq.circuits.strongly_entangling(QUBITS, LAYERS)
    case = case_of(circuit, BATCH, entangling_layers=LAYERS)
    inputs, _ = case.inputs()

    def engine_call(simulator, n_rows):
        angles = torch.from_numpy(inputs[:n_rows]).cuda().requires_grad_()

        def call():
            values = simulator.expectations(circuit, angles, bq.circuits.z_on_each(QUBITS)[:4]).sum(1)
            (gradients,) = torch.autograd.grad(values.sum(), angles)
            torch.cuda.synchronize()
            return values, gradients

        return call

    print("Value and gradient, microseconds a sample")
    for name, simulator, n_rows in ("kernel", KERNEL, BATCH), ("portable", PORTABLE, PORTABLE_BATCH):
        print(f"  {name:10}{median_seconds(engine_call(simulator, n_rows)) / n_rows * 1e6:8.2f}")
    expected = engine_call(KERNEL, 1)()[1][0].tolist()
    torch.cuda.empty_cache()
    baseline = jax_baseline.prepare(case, inputs, None)
    torch.testing.assert_close(baseline()[1][0].tolist(), expected, atol=1e-2, rtol=0)  # JAX may use TF32
    print(f"  {'JAX':10}{median_seconds(baseline) / BATCH * 1e6:8.2f}")


if __name__ == "__main__":
    check()
    if "--check-only" not in sys.argv:
        race()
