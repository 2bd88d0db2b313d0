"""The probabilities of a circuit's outcomes, from any backend."""

from collections.abc import Sequence
from itertools import product

import torch
from torch import Tensor

from bulwarq.backends.base import Backend
from bulwarq.circuits import Circuit
from bulwarq.errors import LimitError

_MOST_QUBITS = 10


def outcome_probabilities(
    backend: Backend, circuit: Circuit, angles: Tensor, qubits: Sequence[int], *, state: Tensor | None = None
) -> Tensor:
    """Return [B, 2^len(qubits)], where the first of `qubits` is the highest bit of an outcome."""
    if len(qubits) > _MOST_QUBITS:
        raise LimitError(
            f"The circuit measures {len(qubits)} qubits, and an import takes up to {_MOST_QUBITS}."
        )
    words = [dict(zip(qubits, letters, strict=True)) for letters in product("IZ", repeat=len(qubits))]
    strings = ["".join(word.get(qubit, "I") for qubit in range(circuit.n_qubits)) for word in words]
    spectrum = backend.expectations(circuit, angles, strings, state=state)
    for _ in qubits:  # the Walsh-Hadamard transform, one qubit at a time
        even, odd = spectrum[..., 0::2], spectrum[..., 1::2]
        spectrum = torch.cat([even + odd, even - odd], -1)
    return spectrum / len(strings)


def zero_probability(
    backend: Backend, circuit: Circuit, angles: Tensor, *, state: Tensor | None = None
) -> Tensor:
    """Return [B]: the probability that every qubit reads 0, which is what a fidelity kernel measures."""
    return outcome_probabilities(backend, circuit, angles, range(circuit.n_qubits), state=state)[:, 0]
