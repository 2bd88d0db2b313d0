"""Observables, written as Pauli strings such as "ZIX"."""

from collections.abc import Sequence

from bulwarq.errors import InputError


def z_on_each(n_qubits: int) -> tuple[str, ...]:
    """Return Z on qubit 0, Z on qubit 1, and so on."""
    return tuple("I" * qubit + "Z" + "I" * (n_qubits - qubit - 1) for qubit in range(n_qubits))


def check_observables(observables: Sequence[str], n_qubits: int) -> tuple[str, ...]:
    """Return `observables` as a tuple, refusing any that is not a Pauli string on `n_qubits`."""
    if isinstance(observables, str) or not hasattr(observables, "__len__") or not len(observables):
        raise InputError(f"Observables are a list of one or more Pauli strings, not {observables!r}.")
    for letters in observables:
        if not isinstance(letters, str) or len(letters) != n_qubits or letters.strip("IXYZ"):
            raise InputError(
                f"The observable {letters!r} must have one of I, X, Y or Z for each of {n_qubits} qubits."
            )
    return tuple(observables)
