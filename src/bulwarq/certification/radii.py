"""The largest eps at which the closed-form bounds still prove each row."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize.elementwise import find_root
from torch import Tensor

from bulwarq.certification.margins import Margins
from bulwarq.certification.reach import Reach

_TOLERANCE = 1e-3
_EVERYWHERE = 1e39  # beyond the largest float32


def certified_radii(reach: Reach, margins: Margins, lead: Tensor) -> Tensor:
    """Return a radius for each row of `margins`, whose values at the rows themselves are `lead`.

    Each radius is an eps at which a bound was computed and held, so the search cannot make one false.
    """
    lead = lead.view(-1, len(reach.form.offset) - 1)
    numbers, radii = torch.arange(lead.numel()).view_as(lead), lead.new_zeros(len(lead))
    rows = (lead > 0).all(1).nonzero()[:, 0]
    if not len(rows):
        return radii
    # The closest rival nearly always sets the radius, and the others then need one look each.
    order = numbers[rows].gather(1, lead[rows].argsort(1))
    found = _grow(reach, margins[order[:, 0]])
    for rivals in order[:, 1:].T:
        others = margins[rivals]
        short = _excess(reach, others, found) <= 0
        found[short] = _shrink(reach, others[short], torch.zeros_like(found[short]), found[short])
    radii[rows] = found.where(found < _EVERYWHERE, math.inf)
    return radii


def _excess(reach: Reach, margins: Margins, eps: Tensor) -> Tensor:
    return reach.bound(margins, eps)[0].amax(1).maximum(-2 * margins.half_range.sum(1) - 1e-30)


def _grow(reach: Reach, margins: Margins) -> Tensor:
    """Raise eps until the bound fails, and then close in."""
    low = torch.zeros_like(margins.constant)
    high = torch.full_like(low, 0.5 / (float(reach.gains.max()) or 1))
    growing = torch.arange(len(margins))
    for factor in [4] * 8 + [math.inf, 1]:
        growing = growing[_excess(reach, margins[growing], high[growing]) > 0]
        if not len(growing):
            break
        low[growing], high[growing] = high[growing], (factor * high[growing]).clamp(max=_EVERYWHERE)
    closing = high < _EVERYWHERE
    low[closing] = _shrink(reach, margins[closing], low[closing], high[closing])
    return low


def _shrink(reach: Reach, margins: Margins, low: Tensor, high: Tensor) -> Tensor:
    """Return the largest eps seen to hold while seeking the root between `low` and `high`."""
    best = low.clone()

    def excess(eps: NDArray[Any], numbers: NDArray[Any]) -> NDArray[Any]:
        sizes, which = torch.tensor(eps), torch.tensor(numbers).long()
        values = _excess(reach, margins[which], sizes)
        best[which] = best[which].maximum(sizes.where(values > 0, 0))
        return values.where(values != 0, -1e-30).numpy()  # an exact root would end the search, unproved

    if len(margins):
        tolerances = {"xrtol": _TOLERANCE, "fatol": 0}
        bracket = low.numpy(), high.numpy()
        find_root(excess, bracket, args=(np.arange(len(low)),), tolerances=tolerances, maxiter=200)
    return best


def agreeing_with(proved: Tensor, radius: Tensor, eps: Tensor) -> Tensor:
    """Make the curve agree with the outcomes at `eps`, since bounds are not strictly monotone in it."""
    return torch.where(proved, radius.maximum(eps), radius.where(radius < eps, eps.nextafter(0 * eps)))
