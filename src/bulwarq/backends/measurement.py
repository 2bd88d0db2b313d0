"""Reading many observables from the same shots."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bulwarq.circuits import Circuit, op
from bulwarq.circuits.outcomes import Observables, Outcomes

Values = NDArray[np.float64]

_TO_Z_BASIS = {"I": (), "Z": (), "X": ("H",), "Y": ("SX",)}
_COUNTED_QUBITS = 12  # up to here a table of every outcome's signs is small


@dataclass(frozen=True)
class Group:
    """Pauli strings that agree on every qubit they share, so one circuit measures them all.

    An outcome has one bit for each of `qubits`, the first being the most significant.
    """

    basis: str
    observables: Observables
    columns: Sequence[int]  # where the caller listed them

    @cached_property
    def qubits(self) -> tuple[int, ...]:
        return tuple(qubit for qubit, letter in enumerate(self.basis) if letter != "I") or (0,)

    @cached_property
    def substrings(self) -> tuple[str, ...]:
        """Every string that these shots determine, in the order of their Walsh transform."""
        choices = ["I" + letter if qubit in self.qubits else "I" for qubit, letter in enumerate(self.basis)]
        return tuple(map("".join, product(*choices)))

    def means(self, bits: NDArray[Any]) -> Values:
        """Average each observable over measured bits [B, shots, qubits]."""
        planes = np.ascontiguousarray(np.moveaxis(bits, 2, 0), np.uint8)
        odd = [np.bitwise_xor.reduce(planes[support]).sum(1) for support in self._supports]
        return (bits.shape[1] - 2.0 * np.stack(odd, 1)) / bits.shape[1]  # type: ignore[no-any-return]

    def sample(self, probabilities: Values, shots: int, rng: "np.random.Generator") -> Values:
        """Draw `shots` outcomes for each row of probabilities [B, 2^qubits], and average as `means` does."""
        drawn = _counts(probabilities, shots, rng)
        if len(self.qubits) <= _COUNTED_QUBITS:
            return drawn.astype(float) @ self._signs / shots  # type: ignore[no-any-return]
        rows = []
        for counts in drawn:
            seen = counts.nonzero()[0]
            rows.append(counts[seen] @ self._signs_of(seen) / shots)
        return np.array(rows)

    @cached_property
    def _supports(self) -> NDArray[np.bool_]:
        return np.array([[letters[qubit] != "I" for qubit in self.qubits] for letters in self.observables])

    @cached_property
    def _signs(self) -> Values:
        return self._signs_of(np.arange(2 ** len(self.qubits)))

    def _signs_of(self, outcomes: NDArray[np.int64]) -> Values:
        return self.means(outcomes[:, None, None] >> np.arange(len(self.qubits))[::-1] & 1)


class _Counts(Group):
    """Outcomes, whose means are their frequencies."""

    observables: Outcomes

    @cached_property
    def qubits(self) -> tuple[int, ...]:
        return self.observables.qubits

    def means(self, bits: NDArray[Any]) -> Values:
        if self.observables.zero_only:
            return (~bits.any(2)).mean(1, keepdims=True)  # type: ignore[no-any-return]
        seen = bits.astype(np.uint8) @ (1 << np.arange(len(self.qubits))[::-1])
        return np.stack([np.bincount(row, minlength=len(self.observables)) for row in seen]) / bits.shape[1]  # type: ignore[no-any-return]


def frequencies(probabilities: Values, shots: int, rng: "np.random.Generator") -> Values:
    """Draw `shots` outcomes for each row of `Outcomes`' probabilities, and return the fraction of each."""
    if probabilities.shape[1] == 1:
        return rng.binomial(shots, probabilities.clip(0, 1)) / shots
    return _counts(probabilities, shots, rng) / shots


def _counts(probabilities: Values, shots: int, rng: "np.random.Generator") -> NDArray[np.int64]:
    probabilities = probabilities.clip(0)
    return rng.multinomial(shots, probabilities / probabilities.sum(1, keepdims=True))


@lru_cache(maxsize=256)
def groups_of(observables: Observables) -> tuple[Group, ...]:
    """Cover `observables` with few groups: longest string first, each into the first group that fits."""
    if isinstance(observables, Outcomes):
        return (
            _Counts(observables.placed("Z" * len(observables.qubits)), observables, range(len(observables))),
        )
    found: list[tuple[list[str], list[int]]] = []
    for column in sorted(range(len(observables)), key=lambda c: observables[c].count("I")):
        letters = observables[column]
        for basis, columns in found:
            if all(a == b or "I" in (a, b) for a, b in zip(basis, letters, strict=True)):
                basis[:] = map(max, basis, letters)  # "I" sorts before X, Y and Z
                columns.append(column)
                break
        else:
            found.append((list(letters), [column]))
    return tuple(Group("".join(b), tuple(observables[c] for c in cs), tuple(cs)) for b, cs in found)


def in_given_order(groups: Sequence[Group], values: Sequence[Values]) -> Values:
    """Join each group's values into the columns that the caller asked for."""
    return np.concatenate(values, 1)[:, np.argsort([c for group in groups for c in group.columns])]


@lru_cache(maxsize=256)
def in_z_basis(circuit: Circuit, basis: str) -> Circuit:
    """Return `circuit` followed by the gates after which measuring Z measures `basis`."""
    gates = [op(gate, qubit) for qubit, letter in enumerate(basis) for gate in _TO_Z_BASIS[letter]]
    return Circuit(circuit.n_qubits, [*circuit.operations, *gates]) if gates else circuit


def walsh(values: Values) -> Values:
    """Return the Walsh-Hadamard transform of each row, divided by the row's length."""
    n_rows, size = values.shape
    for _ in range(size.bit_length() - 1):
        low, high = values.reshape(n_rows, 2, size // 2).swapaxes(0, 1)
        values = np.stack([low + high, low - high], 2) / 2
    return values.reshape(n_rows, size)
