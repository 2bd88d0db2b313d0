"""The least of a margin sum(d_i p_i) over the states within an infidelity, in closed form.

The d_i are the eigenvalues of the margin's observable, and the p_i are their probabilities in the row's
state. Every mu below min(d) gives the lower bound mu + (1 - eps) / sum(p_i / (d_i - mu)), and the best mu
gives the least margin itself. So an inexact search for mu can loosen a proof, but never falsify one.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from bulwarq.arguments.states import real_rows

# Where the lowest eigenvalue has no probability, the best mu may be min(d) itself, and the formula is 0/0.
# This much amplitude there removes that case, and moves a margin by far less than the slack of any proof.
_LEAST_AMPLITUDE = 1e-12
_LOG_DEPTHS, _HALVINGS = (-70.0, 28.0), 44  # the search for log(depth), to within 1e-11


class LeastMargin:
    """A batch of margins, each in its own eigenbasis and in float64.

    `eigenvalues` is [B, levels], `amplitudes` is [B, 2^n] with unit rows, and `levels` gives each amplitude's
    eigenvalue. A `depth` is min(d) - mu, as a fraction of the eigenvalues' range.
    """

    def __init__(self, eigenvalues: Tensor, levels: Tensor, amplitudes: Tensor) -> None:
        self.lowest, self.levels = eigenvalues.amin(1), levels
        self.width = eigenvalues.amax(1) - self.lowest
        self.heights = self._heights_of(eigenvalues)
        bottom = self.heights[:, levels].argmin(1, keepdim=True)
        there = amplitudes.gather(1, bottom)
        self.amplitudes = amplitudes.scatter(
            1, bottom, there.where(there.abs() > _LEAST_AMPLITUDE, _LEAST_AMPLITUDE)
        )
        chances = self.amplitudes.real.square() + self.amplitudes.imag.square()
        self.chances = torch.zeros_like(eigenvalues).index_add(1, levels, chances)
        self.chances /= self.chances.sum(1, keepdim=True)

    def within(self, eps: float) -> Tensor:
        """Return each margin's least value over the states of infidelity up to `eps`."""
        depth = self._depth_for(eps)
        # This is the formula above, arranged so that no large terms cancel when mu is far below min(d).
        lost = self._mean(self.heights / (self.heights + depth))
        return self.lowest + self.width * (lost - eps) / self._mean(1 / (self.heights + depth))

    def at_centre(self) -> Tensor:
        return self.lowest + self.width * self._mean(self.heights)

    def worst(self, eps: float) -> Tensor:
        """Return the amplitudes of the states that reach `within(eps)`."""
        worst = self.amplitudes / (self.heights + self._depth_for(eps))[:, self.levels]
        return worst / real_rows(worst).norm(dim=1, keepdim=True)  # type: ignore[no-any-return]

    def radius(self, floor: Tensor) -> Tensor:
        """Return the infidelity at which each least margin falls to its `floor`, or 1 if it never does."""
        above = self.heights - self._heights_of(floor[:, None])
        depth = self._search(lambda factors: self._mean(above * factors.square()) > 0)
        return self._mean(above / (self.heights + depth)).clamp(0, 1)

    def _heights_of(self, values: Tensor) -> Tensor:
        return (values - self.lowest[:, None]) / self.width.where(self.width > 0, 1)[:, None]

    def _depth_for(self, eps: float) -> Tensor:
        def is_within(factors: Tensor) -> Tensor:  # their state's infidelity is variance over mean square
            variance = self._mean((factors - self._mean(factors)[:, None]).square())
            return variance < eps * self._mean(factors.square())

        return self._search(is_within)

    def _search(self, holds: Callable[[Tensor], Tensor]) -> Tensor:
        """Return the least depth, [B, 1], whose factors on the amplitudes pass a test that deep ones pass."""
        low, high = _LOG_DEPTHS
        found = self.heights.new_full((len(self.heights), 1), high)
        for halving in range(1, _HALVINGS + 1):
            tried = found - (high - low) / 2**halving
            found = tried.where(holds(1 / (self.heights + tried.exp()))[:, None], found)
        return found.exp()

    def _mean(self, values: Tensor) -> Tensor:
        return (self.chances * values).sum(1)
