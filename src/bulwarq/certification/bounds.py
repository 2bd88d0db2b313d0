"""Lower bounds on a margin over a region, from its value and gradient at the centre or from its corners."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from bulwarq.certification.margins import Margins
from bulwarq.results.certification import Method

METHODS: tuple[Method, ...] = ("lipschitz", "angle", "second order")


class Region(NamedTuple):
    """A set of circuit inputs for each margin."""

    centre: Tensor  # [B, inputs]
    spread: Tensor  # [B, parts], the most that a step from the centre shifts angles or moves amplitudes
    support: Callable[[Tensor], Tensor]  # the most that such a step gains along directions [B, inputs]


class Bounds(NamedTuple):
    """Lower bounds [B, methods], and the pieces of the second-order one."""

    lower: Tensor
    at_centre: Tensor
    gradient: Tensor
    linear: Tensor  # what the bound would be with no curvature


def lower_bounds(margins: Margins, region: Region, slack: Tensor) -> Bounds:
    """Bound each margin less its `slack` by every method in `METHODS`."""
    bound = _for_amplitudes if margins.form.amplitude else _for_angles
    return bound(margins, region, margins.constant - slack)


def after_shift(values: Tensor, half_range: Tensor, angle_shift: Tensor) -> Tensor:
    """Return the least that a trigonometric sum within `half_range` of zero can fall to from `values`."""
    # Near 1 the arccos takes the square root of float64's own rounding, so lean to the safe side.
    angle = (values / half_range - 1e-14).nan_to_num(0).clamp(-1, 1).acos()
    return half_range * (angle + angle_shift).clamp(max=math.pi).cos()


def curvature(half_range: Tensor, angle_shift: Tensor) -> Tensor:
    """Return how far the sum of the parts can fall below its tangent."""
    return (half_range * angle_shift.square()).sum(-1) / 2


def corner_bound(values: Tensor, curvature_gaps: Tensor) -> tuple[Tensor, Tensor]:
    """Bound a function on boxes by its values at their corners, [B, 2^sides], with side 0 changing fastest.

    Along side i the function lies above the parabola through its two ends that lies `curvature_gaps[:, i]`
    below their chord. So the error is a sum of squares, where a tangent's is the square of the sum, and a
    steep side adds none. Return the bound, and what each side took from it.
    """
    least = [values.amin(1)]
    for curvature_gap in curvature_gaps.T[:, :, None]:
        left, right = values[:, 0::2], values[:, 1::2]
        dip = (curvature_gap - (left - right).abs() / 4).clamp(min=0)
        values = left.minimum(right) - dip.square() / curvature_gap.where(curvature_gap > 0, 1)
        least.append(values.amin(1))
    return least[-1], -torch.stack(least, 1).diff()


def _for_angles(margins: Margins, region: Region, constant: Tensor) -> Bounds:
    values, gradient = margins.expand(region.centre)
    at_centre = constant + values.sum(1)
    linear = at_centre - region.support(-gradient)
    lower = [
        at_centre - (margins.half_range * region.spread).sum(1),
        constant + after_shift(values, margins.half_range, region.spread).sum(1),
        linear - curvature(margins.half_range, region.spread),
    ]
    return Bounds(torch.stack(lower, 1), at_centre, gradient, linear)


def _for_amplitudes(margins: Margins, region: Region, constant: Tensor) -> Bounds:
    """The margin is a quadratic form in the amplitudes over their squared length, so expand the form."""
    length, step, half_range = region.centre.norm(dim=1), region.spread[:, 0], margins.half_range[:, 0]
    values, gradient = margins.expand(region.centre.where(length[:, None] > 0, 1))
    at_centre, ratio = constant + values[:, 0], step / length
    gradient = gradient + (2 * at_centre / length.square()).nan_to_num(0, 0, 0)[:, None] * region.centre
    linear = at_centre - region.support(-gradient)
    form = linear - (half_range - constant).clamp(min=0) * ratio.square()
    lower = [
        torch.full_like(form, -math.inf),
        constant + after_shift(values[:, 0], half_range, 2 * ratio.asin()),
        form / (1 + ratio * form.sign()).square(),
    ]
    return Bounds(torch.stack(lower, 1).where(ratio[:, None] < 1, -math.inf), at_centre, gradient, linear)
