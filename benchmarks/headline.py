"""The headline figures: the tutorial's circuit against every peer, a whole training step, and memory."""

import itertools
import subprocess
import sys
from pathlib import Path

import pennylane as qml
import torch
import torch.nn.functional as F

import bulwarq as bq
from benchmarks.race import COMPILED_LIBRARIES, LIBRARIES, case_of, pythons, run
from benchmarks.timing import median_seconds
from tests.interop.tutorial import looped, value_and_gradients

QUBITS, LAYERS = 8, 32

PEAK_MEMORY = """
import sys, torch, bulwarq as bq
circuit = bq.circuits.strongly_entangling(12, int(sys.argv[1]))
angles = torch.rand(256, circuit.n_slots, requires_grad=True)
bq.Simulator().expectations(circuit, angles, ["Z" * 12]).sum().backward()
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0], angles.nbytes)
"""


def fastest_form(peer, case, ours):
    """Return the seconds and description of a peer's fastest form, having checked each against `ours`."""
    forms = []
    for python, dtype, split in itertools.product(pythons(peer), ("float32", "float64"), (False, True)):
        if result := run(
            peer, case._replace(dtype=dtype, process_per_core=split), against=ours, python=python
        ):
            layout = "a process per core" if split else "one process"
            forms.append((result["seconds"], f"{dtype}, {layout}, {Path(python).parents[1].name}"))
    if not forms:  # leaving it out would flatter us
        sys.exit(f"{peer} gave no result in any form.")
    return min(forms)


def value_and_gradient():
    case = case_of(bq.circuits.strongly_entangling(QUBITS, LAYERS), 256, entangling_layers=LAYERS)
    ours = run("ours", case)
    print("Value and gradient, batch 256, microseconds per sample")
    print(f"  {'Bulwarq':18}{ours['seconds'] / case.n_rows * 1e6:10.1f}")
    peers = {"jax_baseline": "JAX baseline"} | COMPILED_LIBRARIES | LIBRARIES
    del peers["aer"]  # it has no gradients
    for peer, name in peers.items():
        seconds, form = fastest_form(peer, case, ours)
        ratio = seconds / ours["seconds"]
        print(f"  {name:18}{seconds / case.n_rows * 1e6:10.1f}{ratio:8.0f}x  {form}", flush=True)


def training_step():
    data = bq.load_data("symbols")
    x, y = data.x_train[:20].flatten(1), data.y_train[:20]
    model = bq.models.reuploading(data, n_qubits=QUBITS, n_layers=LAYERS, logit_scale=1, init_scale=0.1)
    shape = LAYERS, QUBITS, 3

    def circuit(inputs, weight, bias):
        qml.StronglyEntanglingLayers(weight * inputs.unflatten(-1, shape) + bias, range(QUBITS))
        return [qml.expval(qml.Z(qubit)) for qubit in range(4)]

    def layer_on(device):
        start = {name: getattr(model, name).detach().reshape(shape).clone() for name in ("weight", "bias")}
        qnode = qml.QNode(circuit, qml.device(device, wires=QUBITS))
        return qml.qnn.TorchLayer(qnode, dict.fromkeys(start, shape), start)

    lightning, default = layer_on("lightning.qubit"), layer_on("default.qubit")
    peers = {
        "default.qubit, batched": (default, lambda rows: default(rows.repeat(1, 3))),
        "lightning.qubit, a loop": (lightning, looped(lambda row: lightning(row.repeat(3)))),
    }

    def seconds(module, forward):
        optimizer = torch.optim.Adam(module.parameters(), 0.1)

        def step():
            optimizer.zero_grad()
            F.cross_entropy(forward(x), y).backward()
            optimizer.step()

        return median_seconds(step)

    wanted = value_and_gradients(model, x, [model.weight, model.bias])
    for layer, forward in peers.values():
        found = value_and_gradients(forward, x, [layer.weight, layer.bias])
        torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)
    ours = seconds(model, model)
    print("A training step with Adam, batch 20, milliseconds")
    print(f"  {'Bulwarq':24}{ours * 1e3:10.2f}")
    for name, peer in peers.items():
        theirs = seconds(*peer)
        print(f"  {name:24}{theirs * 1e3:10.0f}{theirs / ours:8.0f}x")


def memory():
    print("Peak memory of a process at 12 qubits, batch 256, MiB")
    for layers in 4, 64, 256:
        output = subprocess.check_output([sys.executable, "-c", PEAK_MEMORY, str(layers)])
        peak, angles = map(int, output.split())
        print(f"  {layers:3} layers{peak / 2**10:8.0f} (angles and gradient: {2 * angles / 2**20:.1f})")


if __name__ == "__main__":
    value_and_gradient()
    training_step()
    memory()
