"""Reducing a circuit and its observables to the work that the answer depends on."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial

from bulwarq.circuits import Circuit
from bulwarq.engine.gf2 import Span, parity, restrict
from bulwarq.engine.lowering import Frame, Readout, Rotation, lower
from bulwarq.engine.schedule import Layer, schedule

Group = Sequence[Rotation | Readout]  # a layer, or readouts that share a flip; its order is free


@dataclass(frozen=True, eq=False)
class Task:
    """What is left to simulate, on addresses of `n_bits`. With no observables, it gives the final state."""

    circuit: Circuit
    observables: tuple[str, ...]
    from_zero: bool
    n_bits: int
    groups: list[Group]
    frame: Frame


@lru_cache(maxsize=256)
def reduce_circuit(circuit: Circuit, observables: tuple[str, ...], from_zero: bool) -> Task:
    """Keep the observables' light cone and, from |0>, only the addresses that its rotations can reach."""
    rotations, frame = lower(circuit)
    n_bits = circuit.n_qubits
    if not observables:
        return Task(circuit, observables, from_zero, n_bits, [*schedule(rotations)], frame)
    readouts = [frame.readout(column, letters) for column, letters in enumerate(observables)]
    seen = [rotation for rotation in rotations if rotation.sign]  # a global phase is never seen
    groups: list[Group] = [*_light_cone(schedule(seen), readouts, n_bits), *_by_flip(readouts)]
    if from_zero:
        groups = [*itertools.dropwhile(_is_phases, groups)]
        flips = Span()
        flips.extend((member.flip for group in groups for member in group), n_bits)
        new_mask = cache(partial(restrict, basis=flips.basis))
        groups, n_bits = [moved(group, flips.coordinates, new_mask) for group in groups], len(flips)
    return Task(circuit, observables, from_zero, n_bits, groups, frame)


def moved(group: Group, new_flip: Callable[[int], int], new_mask: Callable[[int], int]) -> Group:
    """Return the group in other coordinates."""
    return [
        member._replace(
            flip=new_flip(member.flip), sign=new_mask(member.sign), control=new_mask(member.control)
        )
        for member in group
    ]


def _is_phases(group: Group) -> bool:
    return isinstance(group[0], Rotation) and not group[0].flip


def _light_cone(layers: list[Layer], readouts: Sequence[Readout], n_bits: int) -> list[Layer]:
    """Drop each rotation that commutes with the readouts and with all the rotations kept after it."""
    later = Span(readout.sign << n_bits | readout.flip for readout in readouts)  # as Pauli strings

    def matters(rotation: Rotation) -> bool:
        signs = {rotation.sign, rotation.sign ^ rotation.control}  # a control makes it two Pauli rotations
        crossed = [rotation.flip << n_bits | sign for sign in signs]
        if not any(parity(string & other) for other in reversed(later.basis) for string in crossed):
            return False
        later.extend((sign << n_bits | rotation.flip for sign in signs), 2 * n_bits)
        return True

    kept = [[*filter(matters, layer)] for layer in reversed(layers)]
    return [layer for layer in reversed(kept) if layer]


def _by_flip(readouts: Sequence[Readout]) -> list[list[Readout]]:
    def key(readout: Readout) -> tuple[int, int]:
        return readout.flip, parity(readout.flip & readout.sign)

    return [list(group) for _, group in itertools.groupby(sorted(readouts, key=key), key)]
