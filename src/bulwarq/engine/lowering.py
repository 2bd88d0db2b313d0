"""Rewriting a circuit as two kinds of rotation, with its permutations folded into the addressing.

X, CNOT and SWAP only relabel basis states, so they move no data: a `Frame` records where each logical
qubit now lives. Every other gate becomes Y rotations, which are real and mix pairs of amplitudes, and
diagonal phases. An address is an index into the stored amplitudes; masks are vectors over its bits.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import pi
from typing import NamedTuple

from bulwarq.circuits import Circuit, Operation, Slot
from bulwarq.engine.gf2 import parity

NO_SLOT = -1


class Angle(NamedTuple):
    """rate * angles[slot] + offset."""

    slot: int
    rate: float
    offset: float

    def times(self, factor: float) -> "Angle":
        return Angle(self.slot, self.rate * factor, self.offset * factor)


class Rotation(NamedTuple):
    """A Y rotation, or a phase if `flip` is 0.

    A phase multiplies the amplitude at address i by exp(-i * angle), or by its conjugate where i has odd
    parity under `sign`. A Y rotation applies exp(-i * angle * Y) to the pair (i, i ^ flip), the member
    with even parity first, wherever the parity under `control` is `wanted`.
    """

    angle: Angle
    sign: int
    flip: int = 0
    control: int = 0
    wanted: int = 0


class Readout(NamedTuple):
    """Output `column` is the expectation of weight * (-i)^parity(flip & sign) * Z^sign X^flip."""

    column: int
    weight: int
    sign: int
    flip: int
    control: int = 0  # these two stay 0, and let a readout be moved and planned like a rotation
    wanted: int = 0


class Frame:
    """Logical qubit q reads parity(address & signs[q]) ^ inverted[q], and flips under flips[q]."""

    def __init__(self, n_qubits: int) -> None:
        self.flips = [1 << (n_qubits - 1 - qubit) for qubit in range(n_qubits)]
        self.signs = list(self.flips)
        self.inverted = [0] * n_qubits

    def cnot(self, control: int, target: int) -> None:
        self.signs[target] ^= self.signs[control]
        self.inverted[target] ^= self.inverted[control]
        self.flips[control] ^= self.flips[target]

    def phase(self, qubits: Sequence[int], angle: Angle) -> Rotation:
        """Return exp(-i * angle * Z...Z) on `qubits`."""
        sign, weight = self._z_string(qubits)
        return Rotation(angle.times(weight), sign)

    def y_rotation(self, target: int, controls: Sequence[int], angle: Angle) -> Rotation:
        """Return exp(-i * angle * Y) on `target`, under at most one control."""
        rotation = self.phase([target], angle)._replace(flip=self.flips[target])
        if not controls:
            return rotation
        (control,) = controls
        return rotation._replace(control=self.signs[control], wanted=1 ^ self.inverted[control])

    def readout(self, column: int, letters: str) -> Readout:
        """Return the Pauli string `letters` as it acts on the stored amplitudes."""
        sign, weight = self._z_string([q for q, letter in enumerate(letters) if letter in "YZ"])
        flip = 0
        for qubit, letter in enumerate(letters):
            flip ^= self.flips[qubit] if letter in "XY" else 0
        return Readout(column, weight * (-1) ** (letters.count("Y") // 2), sign, flip)

    def origin(self) -> int:
        """Return the address of the logical state |0...0>."""
        address = 0
        for flip, inverted in zip(self.flips, self.inverted, strict=True):
            address ^= flip * inverted
        return address

    def _z_string(self, qubits: Sequence[int]) -> tuple[int, int]:
        sign = inverted = 0
        for qubit in qubits:
            sign ^= self.signs[qubit]
            inverted ^= self.inverted[qubit]
        return sign, 1 - 2 * inverted


def lower(circuit: Circuit) -> tuple[list[Rotation], Frame]:
    """Return the circuit's rotations in time order, and the frame after the last of them."""
    frame = Frame(circuit.n_qubits)
    rotations: list[Rotation] = []
    for factor, qubits, source in _simplified(circuit).factors():
        if isinstance(source, Slot):
            angle = Angle(source.index, factor.rate, 0.0)
        else:
            angle = Angle(NO_SLOT, 0.0, factor.rate * source)
        rotations += _lower_factor(dict(zip(qubits, factor.generator, strict=True)), angle, frame)
    return rotations, frame


def commute(a: Rotation, b: Rotation) -> bool:
    """Say whether neither rotation moves amplitudes across the other's sign or control."""
    return not (
        parity(a.flip & b.sign)
        or parity(b.flip & a.sign)
        or parity(a.flip & b.control)
        or parity(b.flip & a.control)
    )


def _simplified(circuit: Circuit) -> Circuit:
    """Use RX H = H RZ and H RZ H = RX, in time order, each of which saves a Y rotation."""
    written: list[list[Operation]] = []
    runs: dict[int, list[Operation]] = {}  # each qubit's latest gates that touch no other
    for operation in circuit.operations:
        qubit, *others = operation.qubits
        if others or qubit not in runs:
            written.append([operation])
            runs = {q: run for q, run in runs.items() if q not in operation.qubits}
            runs |= {} if others else {qubit: written[-1]}
            continue
        run = runs[qubit]
        run.append(operation)
        if [gate.gate for gate in run[-2:]] == ["RX", "H"]:
            run[-2:] = operation, replace(run[-2], gate="RZ")
        elif [gate.gate for gate in run[-3:]] == ["H", "RZ", "H"]:
            run[-3:] = [replace(run[-2], gate="RX")]
    return Circuit(circuit.n_qubits, [operation for run in written for operation in run])


def _lower_factor(letters: dict[int, str], angle: Angle, frame: Frame) -> Iterator[Rotation]:
    controls, xs, ys, zs, minus = ([q for q in letters if letters[q] == letter] for letter in "1XYZ-")
    if minus and angle.slot == NO_SLOT and abs(angle.offset) == pi:
        if controls:
            frame.cnot(*controls, *minus)
        else:
            frame.inverted[minus[0]] ^= 1
    elif minus:  # |-><-| = (I - X) / 2
        yield from _lower_factor(letters | {minus[0]: "I"}, angle.times(0.5), frame)
        yield from _lower_factor(letters | {minus[0]: "X"}, angle.times(-0.5), frame)
    elif xs or ys:
        yield from _lower_y_rotation(controls, xs, ys, angle, frame)
    else:  # |1><1| = (I - Z) / 2
        for size in range(len(controls) + 1):
            for chosen in itertools.combinations(controls, size):
                yield frame.phase([*chosen, *zs], angle.times((-1) ** size / 2 ** len(controls)))


def _lower_y_rotation(
    controls: list[int], xs: list[int], ys: list[int], angle: Angle, frame: Frame
) -> Iterator[Rotation]:
    """Change basis until the generator is Y on one qubit and X on the rest, which CNOTs then clear."""
    target, *others = ys + xs
    basis_change = Angle(NO_SLOT, 0.0, pi / 4)
    changes = [(q, basis_change.times(-1)) for q in ys[1:]] if ys else [(target, basis_change)]
    yield from [frame.phase([qubit], change) for qubit, change in changes]
    for qubit in others:
        frame.cnot(target, qubit)
    yield frame.y_rotation(target, controls, angle)
    for qubit in others:
        frame.cnot(target, qubit)
    yield from [frame.phase([qubit], change.times(-1)) for qubit, change in changes]
