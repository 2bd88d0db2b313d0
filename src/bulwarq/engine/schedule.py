"""Gathering rotations into layers that commute within themselves, so that few sweeps apply them all."""

from collections.abc import Sequence
from math import pi, remainder

from bulwarq.engine.lowering import NO_SLOT, Angle, Rotation, commute

Layer = list[Rotation]  # all phases, or all Y rotations under one control

_LOOK_BACK = 48  # layers; keeps planning linear in the number of gates
_LOOK_AMONG = 256  # rotations of a layer, likewise
_NEGLIGIBLE = 1e-15  # radians; what rounding leaves when constants cancel
_LARGEST_RATE = 2.0  # of merged rotations; beyond it, rate * angle loses more digits than the gates would


def schedule(rotations: Sequence[Rotation]) -> list[Layer]:
    """Move each rotation to the earliest layer of its kind that it can reach by commuting."""
    layers: list[Layer] = []
    for rotation in rotations:
        _place(rotation, layers)
    return layers


def _kind(rotation: Rotation) -> tuple[bool, int, int]:
    return bool(rotation.flip), rotation.control, rotation.wanted


def _place(rotation: Rotation, layers: list[Layer]) -> None:
    kind, target = _kind(rotation), None
    place = len(layers)
    while place > max(0, len(layers) - _LOOK_BACK):
        layer = layers[place - 1]
        if _merge(rotation, layer):
            if not layer:
                del layers[place - 1]
            return
        if (rotation.flip or layer[0].flip) and not all(commute(rotation, other) for other in layer):
            break
        place -= 1
        target = layer if _kind(layer[0]) == kind else target
    if target:
        target.append(rotation)
    else:
        # A phase layer that waits at the end collects more phases, and one sweep applies them all.
        layers.insert(place if rotation.flip or not place else len(layers), [rotation])


def _merge(rotation: Rotation, layer: Layer) -> bool:
    """Merge `rotation` with one about the same axis in `layer`, if the two use at most one slot."""
    if bool(rotation.flip) != bool(layer[0].flip):
        return False
    ours = rotation.angle
    for place in range(max(0, len(layer) - _LOOK_AMONG), len(layer)):
        other, theirs = layer[place], layer[place].angle
        one_slot = ours.slot == theirs.slot or NO_SLOT in (ours.slot, theirs.slot)
        if one_slot and other[1:] == rotation[1:] and abs(ours.rate + theirs.rate) <= _LARGEST_RATE:
            offset = remainder(ours.offset + theirs.offset, 2 * pi)
            angle = Angle(max(ours.slot, theirs.slot), ours.rate + theirs.rate, offset)
            if angle.slot == NO_SLOT and abs(offset) < _NEGLIGIBLE:
                del layer[place]
            else:
                layer[place] = other._replace(angle=angle)
            return True
    return False
