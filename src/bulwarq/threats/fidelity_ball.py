"""The pure states within a given infidelity of each row."""

from typing import Self

import torch
from torch import Tensor

from bulwarq.arguments.states import complex_rows, real_rows, row_norms
from bulwarq.threats.balls import Ball


class FidelityBall(Ball):
    """Rows hold real and imaginary parts in turn, and `radius` is an infidelity.

    A state in the ball is cos(t) centre + sin(t) v, for a unit v orthogonal to the centre and sin(t)^2 up to
    the radius. Every point that is returned has that form, so it has the centre's global phase.
    """

    power = 2

    def resized(self, radius: Tensor) -> Self:
        return super().resized(radius.clamp(max=1))

    @property
    def angle(self) -> Tensor:
        """The largest t, less what rounding the radius and the amplitudes could add."""
        rounding, radius = torch.finfo(self.centre.dtype).eps, self.radius.double().clamp(max=1)
        return (radius.where(radius == 1, radius * (1 - rounding)).sqrt().asin() - rounding).clamp(min=0)

    def project(self, points: Tensor) -> Tensor:
        overlap, rest = _split(points, self.centre)
        phase = torch.where(overlap == 0, 1, overlap.sgn())
        moved = (points != self.centre).any(1, keepdim=True)
        return self._rotated(
            rest / phase, moved * torch.atan2(row_norms(rest), overlap.abs()).minimum(self.angle)
        )

    def furthest(self, gradient: Tensor) -> Tensor:
        return self._rotated(_split(gradient, self.centre)[1], self.angle)

    def direction(self, gradient: Tensor) -> Tensor:
        return real_rows(_unit(complex_rows(gradient.double()))).to(gradient)

    def step(self, points: Tensor, gradient: Tensor, size: Tensor | float) -> Tensor:
        """A step as large as the radius is as long as the way from the centre to the edge."""
        length = (size / self.radius).nan_to_num(0, 0, 0) * self.angle
        return self.project(points + real_rows(length * _unit(_split(gradient, points)[1])))

    def sample(self, generator: torch.Generator | None = None) -> Tensor:
        noise = self.oriented(torch.randn(self.centre.shape, generator=generator).to(self.centre))
        # Among evenly drawn states of d amplitudes, the infidelity has the distribution function s^(d - 1).
        depth = torch.rand(self.radius.shape, generator=generator).to(noise) ** (1 / (noise.shape[1] - 2))
        return self._rotated(_split(noise, self.centre)[1], (depth * self.angle.sin()).asin())

    def oriented(self, noise: Tensor) -> Tensor:
        """Give the noise each centre's global phase, read against a vector that no symmetry favours."""
        centre = complex_rows(self.centre)
        reference = (1j * torch.arange(centre.shape[1], dtype=torch.float64).square()).exp().to(centre)
        return real_rows(complex_rows(noise) * (1j * (centre @ reference).angle()).exp()[:, None])

    def heading(self, points: Tensor) -> Tensor:
        return self.project(points) - self.centre

    def probes(self, signs: Tensor) -> tuple[Tensor, Tensor]:
        return self.furthest(signs), self.furthest(-signs)

    def distance(self, points: Tensor) -> Tensor:
        overlap, rest = _split(points, self.centre)
        return torch.atan2(row_norms(rest), overlap.abs()).sin().square()[:, 0].to(points)

    def _size(self, step: Tensor) -> Tensor:
        return self.distance(self.centre + step)

    def _rotated(self, towards: Tensor, angle: Tensor) -> Tensor:
        centre = _unit(complex_rows(self.centre.double()))
        # Where `towards` is only rounding, it may be far from orthogonal to the centre, and shows no way.
        towards = _split(real_rows(_unit(towards)), self.centre)[1]
        towards = _unit(towards).where(row_norms(towards) > 0.5, 0)
        moved = real_rows(_unit(angle.cos() * centre + angle.sin() * towards)).to(self.centre)
        return moved.where(angle > 0, self.centre)


def _split(rows: Tensor, along: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's overlap with the state `along`, and its part orthogonal to that, in complex128."""
    vectors, state = complex_rows(rows.double()), _unit(complex_rows(along.double()))
    overlap = (state.conj() * vectors).sum(1, keepdim=True)
    return overlap, vectors - overlap * state


def _unit(vectors: Tensor) -> Tensor:
    return vectors / row_norms(vectors).clamp(min=torch.finfo(torch.float64).tiny)
