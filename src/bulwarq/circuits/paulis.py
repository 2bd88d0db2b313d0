"""Observables, written as Pauli strings such as "ZIX"."""

import itertools
from collections.abc import Sequence

from bulwarq.circuits.outcomes import Observables, Outcomes
from bulwarq.errors import InputError


def z_on_each(n_qubits: int) -> tuple[str, ...]:
    """Return Z on qubit 0, Z on qubit 1, and so on."""
    return tuple("I" * qubit + "Z" + "I" * (n_qubits - qubit - 1) for qubit in range(n_qubits))


def z_strings(n_qubits: int, max_weight: int) -> tuple[str, ...]:
    """Return every product of Z on one to `max_weight` qubits. One set of shots gives them all."""
    qubits = range(n_qubits)
    return tuple(
        "".join("Z" if qubit in chosen else "I" for qubit in qubits)
        for weight in range(1, max_weight + 1)
        for chosen in itertools.combinations(qubits, weight)
    )


def check_observables(observables: Sequence[str], n_qubits: int) -> Observables:
    """Return `observables` in hashable form, refusing any but Pauli strings or outcomes on `n_qubits`."""
    if isinstance(observables, Outcomes):
        if observables.n_qubits != n_qubits:
            raise InputError(
                f"The outcomes are of {observables.n_qubits} qubits, but the circuit has {n_qubits}."
            )
        return observables
    if isinstance(observables, str) or not hasattr(observables, "__len__") or not len(observables):
        raise InputError(f"Observables are a list of one or more Pauli strings, not {observables!r}.")
    for letters in observables:
        if not isinstance(letters, str) or len(letters) != n_qubits or letters.strip("IXYZ"):
            raise InputError(
                f"The observable {letters!r} must have one of I, X, Y or Z for each of {n_qubits} qubits."
            )
    return tuple(observables)
