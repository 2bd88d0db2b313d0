"""The gate table. Every engine, converter and proof derives what it needs from it.

A gate is a product of factors exp(-i * rate * angle * G), in time order. A generator G is a tensor
product with one letter per qubit: the Paulis I, X, Y and Z, or the projectors "1" (on |1>) and "-" (on
|->). So "1X" generates a controlled RX, and "1-" with the phase pi is CNOT. Matrices equal PennyLane's,
global phase included.
"""

from dataclasses import dataclass
from functools import cached_property, reduce
from math import pi
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import NDArray

_LETTERS = {
    "I": [[1, 0], [0, 1]],
    "X": [[0, 1], [1, 0]],
    "Y": [[0, -1j], [1j, 0]],
    "Z": [[1, 0], [0, -1]],
    "1": [[0, 0], [0, 1]],
    "-": [[0.5, -0.5], [-0.5, 0.5]],
}


def matrix_of(letters: str) -> NDArray[np.complex128]:
    """Return the tensor product that `letters` spells."""
    matrices: list[Any] = [np.array(_LETTERS[letter]) for letter in letters]
    return np.asarray(reduce(np.kron, matrices), np.complex128)


@dataclass(frozen=True)
class Factor:
    """exp(-i * rate * angle * generator), where angle is the gate's angle number `angle`, or 1 if None."""

    generator: str
    rate: float
    angle: int | None = None

    @cached_property
    def spectrum(self) -> tuple[float, ...]:
        """The distinct eigenvalues of rate * generator, in rising order."""
        eigenvalues = np.unique(np.linalg.eigvalsh(matrix_of(self.generator)).round())
        return tuple(sorted(self.rate * float(value) for value in eigenvalues))

    @property
    def span(self) -> float:
        """The highest frequency at which an expectation can vary with this factor's angle."""
        return self.spectrum[-1] - self.spectrum[0]


@dataclass(frozen=True)
class Gate:
    """A row of the table. Each angle appears in exactly one factor."""

    name: str
    factors: tuple[Factor, ...]

    @cached_property
    def n_qubits(self) -> int:
        return len(self.factors[0].generator)

    @cached_property
    def n_angles(self) -> int:
        return sum(factor.angle is not None for factor in self.factors)


def _rotation(generator: str, angle: int = 0) -> Factor:
    return Factor(generator, 0.5, angle)


def _phase(projector: str, angle: int = 0) -> Factor:
    return Factor(projector, -1.0, angle)


def _fixed_phase(projector: str, phase: float) -> Factor:
    return Factor(projector, -phase)


_FACTORS = {
    "H": [_fixed_phase("1", pi), Factor("Y", pi / 4)],
    "X": [_fixed_phase("-", pi)],
    "Y": [_fixed_phase("1", -pi / 2), _fixed_phase("-", pi), _fixed_phase("1", pi / 2)],
    "Z": [_fixed_phase("1", pi)],
    "S": [_fixed_phase("1", pi / 2)],
    "Sdg": [_fixed_phase("1", -pi / 2)],
    "T": [_fixed_phase("1", pi / 4)],
    "Tdg": [_fixed_phase("1", -pi / 4)],
    "SX": [_fixed_phase("-", pi / 2)],
    "SXdg": [_fixed_phase("-", -pi / 2)],
    "RX": [_rotation("X")],
    "RY": [_rotation("Y")],
    "RZ": [_rotation("Z")],
    "Phase": [_phase("1")],
    "Rot": [_rotation("Z", 0), _rotation("Y", 1), _rotation("Z", 2)],
    "U3": [_phase("1", 2), _rotation("Y", 0), _phase("1", 1)],
    "CNOT": [_fixed_phase("1-", pi)],
    "CZ": [_fixed_phase("11", pi)],
    "SWAP": [_fixed_phase("1-", pi), _fixed_phase("-1", pi), _fixed_phase("1-", pi)],
    "CRX": [_rotation("1X")],
    "CRY": [_rotation("1Y")],
    "CRZ": [_rotation("1Z")],
    "CPhase": [_phase("11")],
    "RXX": [_rotation("XX")],
    "RYY": [_rotation("YY")],
    "RZZ": [_rotation("ZZ")],
}

GATES = MappingProxyType({name: Gate(name, tuple(factors)) for name, factors in _FACTORS.items()})
