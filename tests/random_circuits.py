"""Seeded random circuits over the whole gate table."""

import numpy as np
import torch

from bulwarq.circuits import GATES, Circuit, Slot, op


def random_circuit(n_qubits, seed, repeats=2, n_slots=None):
    """Every gate that fits, `repeats` times, shuffled. Some angles are constants; some slots are shared."""
    rng = np.random.default_rng(seed)
    gates = [gate for gate in GATES.values() if gate.n_qubits <= n_qubits] * repeats
    n_slots = n_slots or max(1, len(gates) // 2)

    def angle():
        return Slot(int(rng.integers(n_slots))) if rng.random() < 0.8 else float(rng.uniform(-7, 7))

    operations = [
        op(
            gate.name,
            rng.permutation(n_qubits)[: gate.n_qubits].tolist(),
            *(angle() for _ in range(gate.n_angles)),
        )
        for gate in rng.permutation(gates)
    ]
    return Circuit(n_qubits, operations)


def random_observables(n_qubits, seed, count=4):
    rng = np.random.default_rng(seed)
    alphabets = ["IZ", "IXYZ"] * count
    return ["".join(rng.choice(list(alphabet), n_qubits)) for alphabet in alphabets[:count]]


def random_angles(circuit, n_rows, seed, dtype=torch.float64):
    values = np.random.default_rng(seed).uniform(-7, 7, (n_rows, circuit.n_slots))
    return torch.tensor(values, dtype=dtype, requires_grad=True)


def with_gradients(output, *inputs):
    """The output, and the gradients of a fixed random weighting of it."""
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(0), dtype=torch.complex128)
    loss = (output * weights).real.sum()
    if not loss.requires_grad:
        return [output, *map(torch.zeros_like, inputs)]
    return [output, *torch.autograd.grad(loss, inputs, materialize_grads=True)]


def random_state(n_rows, n_qubits):
    generator = torch.Generator().manual_seed(n_qubits)
    return torch.randn(n_rows, 2**n_qubits, generator=generator, dtype=torch.complex128).requires_grad_()
