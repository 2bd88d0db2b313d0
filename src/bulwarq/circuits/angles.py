"""Replacing large angles by small ones that give the same gates.

Engines and shift rules add angles such as pi/2 to an angle, and a large one would swallow them. Every gate
has the period 4 pi. Taking a remainder would multiply the rounding error of pi by the number of periods,
so the equivalent angle is found from the sine and cosine, which are accurate at any size.
"""

import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # building a circuit does not load torch
    from torch import Tensor

LARGEST_ANGLE = 32.0  # radians; up to here, float32 rounds a sum by about 1e-6


def reduced_constant(angle: float) -> float:
    """Return `angle`, or its equivalent in [-2 pi, 2 pi] if it is past `LARGEST_ANGLE`."""
    return angle if abs(angle) <= LARGEST_ANGLE else 2 * math.atan2(math.sin(angle / 2), math.cos(angle / 2))


def reduced_angles(angles: "Tensor") -> "Tensor":
    """Apply `reduced_constant` to each of the finite `angles`. Derivatives pass through unchanged."""
    values = angles.detach()
    large = values.abs() > LARGEST_ANGLE
    halves = values[large].cpu().double() / 2  # not every device has float64
    equivalents = 2 * halves.sin().atan2(halves.cos())
    return values.masked_scatter(large, equivalents.to(values)) + (angles - values)
