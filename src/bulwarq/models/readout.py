"""What a model measures when it has many classes.

A linear head on <Z> of each qubit has no higher rank than there are qubits, which is too low to keep dozens
of classes apart. Products of Z raise the rank, and come from the same shots.
"""

from typing import Annotated

from pydantic import Field

from bulwarq.circuits.paulis import z_strings
from bulwarq.data import Schema

FEW_CLASSES = 10
WIDE_QUBITS = 6  # the fewest that have `N_STRINGS` products of Z
N_STRINGS = 2**WIDE_QUBITS - 1

Strings = Annotated[int, Field(ge=1, le=N_STRINGS)]


def has_many_classes(schema: Schema) -> bool:
    return schema.n_classes > FEW_CLASSES


def default_strings(schema: Schema, n_qubits: int) -> int | None:
    """Return how many products of Z to measure, or None if Z on each qubit will do."""
    return N_STRINGS if has_many_classes(schema) and schema.n_classes > n_qubits else None


def readout(n_qubits: int, n_strings: int | None) -> tuple[str, ...]:
    """Return up to `n_strings` products of Z, those on the fewest qubits first, or else Z on each qubit."""
    return z_strings(n_qubits, WIDE_QUBITS if n_qubits <= WIDE_QUBITS else 3)[: n_strings or n_qubits]
