"""Outcomes as observables: the projectors whose expectations are their probabilities."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any

from bulwarq.errors import InputError, LimitError

MAX_MEASURED = 20  # qubits whose every outcome is listed


@dataclass(frozen=True)
class Outcomes(Sequence[str]):
    """A projector for each outcome of `qubits`, or with `zero_only`, for that in which they all read 0.

    The first of `qubits` is the highest bit of an outcome. A projector is written like a Pauli string:
    "1I0" says that qubit 0 reads 1 and qubit 2 reads 0.
    """

    n_qubits: int
    qubits: tuple[int, ...]
    zero_only: bool = False

    def __post_init__(self) -> None:
        qubits = self.qubits
        inside = all(isinstance(qubit, Integral) and 0 <= qubit < self.n_qubits for qubit in qubits)
        if not (qubits and inside and len(set(qubits)) == len(qubits)):
            raise InputError(
                f"qubits is {list(qubits)!r:.80}, but must list one or more of the qubits 0 to "
                f"{self.n_qubits - 1}, each once."
            )
        if len(qubits) > MAX_MEASURED and not self.zero_only:
            raise LimitError(
                f"Probabilities can be listed for up to {MAX_MEASURED} qubits, and {len(qubits)} are "
                "measured. Measure fewer."
            )
        object.__setattr__(self, "qubits", tuple(map(int, qubits)))

    def __len__(self) -> int:
        return 1 if self.zero_only else 1 << len(self.qubits)

    def __getitem__(self, outcome: Any) -> Any:
        if isinstance(picked := range(len(self))[outcome], range):
            return tuple(map(self.__getitem__, picked))
        return self.placed(f"{picked:0{len(self.qubits)}b}")

    @cached_property
    def z_strings(self) -> tuple[str, ...]:
        """Every product of Z on `qubits`, in the order of the Walsh transform of their probabilities."""
        return tuple(map(self.placed, itertools.product("IZ", repeat=len(self.qubits))))

    def placed(self, letters: Sequence[str]) -> str:
        """Return the string that has `letters` on `qubits`, and I elsewhere."""
        chosen = dict(zip(self.qubits, letters, strict=True))
        return "".join(chosen.get(qubit, "I") for qubit in range(self.n_qubits))


Observables = tuple[str, ...] | Outcomes


def hashable(observables: Sequence[str]) -> Observables:
    """Return Pauli strings as a tuple, and outcomes as they are."""
    return observables if isinstance(observables, Outcomes) else tuple(observables)
