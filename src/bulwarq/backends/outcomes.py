"""The probabilities of a circuit's outcomes, from any backend."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bulwarq.backends.base import Backend, OutcomeReader
from bulwarq.circuits import Circuit
from bulwarq.circuits.outcomes import Observables, Outcomes
from bulwarq.errors import LimitError

_MOST_BY_STRINGS = 14  # qubits


def outcome_probabilities(
    backend: Backend, circuit: Circuit, angles: Tensor, qubits: Sequence[int], *, state: Tensor | None = None
) -> Tensor:
    """Return [B, 2^len(qubits)], where the first of `qubits` is the highest bit of an outcome."""
    return measured(backend, circuit, angles, Outcomes(circuit.n_qubits, tuple(qubits)), state=state)


def zero_probability(
    backend: Backend, circuit: Circuit, angles: Tensor, *, state: Tensor | None = None
) -> Tensor:
    """Return [B]: the probability that every qubit reads 0, which is what a fidelity kernel measures."""
    zero = Outcomes(circuit.n_qubits, tuple(range(circuit.n_qubits)), zero_only=True)
    return measured(backend, circuit, angles, zero, state=state)[:, 0]


def measured(
    backend: Backend, circuit: Circuit, angles: Tensor, observables: Observables, **options: Any
) -> Tensor:
    """Call `backend.expectations`. A backend that takes only Pauli strings gives outcomes through those."""
    if isinstance(backend, OutcomeReader) or not isinstance(observables, Outcomes):
        return backend.expectations(circuit, angles, observables, **options)
    if len(observables.qubits) > _MOST_BY_STRINGS:
        raise LimitError(
            f"The circuit measures {len(observables.qubits)} qubits, but a backend that takes only Pauli "
            f"strings gives the probabilities of up to {_MOST_BY_STRINGS}. Use one of Bulwarq's backends."
        )
    return from_z_strings(
        backend.expectations(circuit, angles, observables.z_strings, **options), observables
    )


def from_z_strings(values: Tensor, outcomes: Outcomes) -> Tensor:
    """Turn the expectations of `outcomes.z_strings` into the outcomes' probabilities."""
    if outcomes.zero_only:
        return values.mean(-1, keepdim=True)
    for _ in outcomes.qubits:  # the Walsh-Hadamard transform, one qubit at a time
        even, odd = values[..., 0::2], values[..., 1::2]
        values = torch.cat([even + odd, even - odd], -1)
    return values / len(outcomes)
