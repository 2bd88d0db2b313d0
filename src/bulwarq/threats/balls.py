"""The geometry of a threat around a batch of rows: a norm ball for each row, cut by the input bounds."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Self

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Ball(ABC):
    """Every point that a method returns lies in its row's ball, rounding included."""

    power: ClassVar[int] = 1  # a small step's distance grows as this power of its length

    centre: Tensor  # [B, features]
    radius: Tensor  # [B, 1]
    stretch: Tensor  # [features]
    bounds: tuple[Tensor, Tensor]  # [features] each

    def __getitem__(self, rows: Tensor | slice) -> Self:
        some = type(self)(self.centre[rows], self.radius[rows], self.stretch, self.bounds)
        if "box" in vars(self):  # searches drop rows at every step, and picking beats rounding anew
            vars(some)["box"] = self.box[0][rows], self.box[1][rows]
        return some

    def resized(self, radius: Tensor) -> Self:
        return type(self)(self.centre, radius, self.stretch, self.bounds)

    def moved_to(self, centre: Tensor) -> Self:
        """Return balls of the same size around other points, in the precision of those."""
        lower, upper = self.bounds
        bounds = lower.to(centre), upper.to(centre)
        return type(self)(centre, self.radius.to(centre), self.stretch.to(centre), bounds)

    @cached_property
    def box(self) -> tuple[Tensor, Tensor]:
        """The lowest and the highest value that each feature can be given."""
        reach, up = self.radius * self.stretch, self.centre.new_ones(())
        return self._moved(reach, -up), self._moved(reach, up)

    def distance(self, points: Tensor) -> Tensor:
        """Return the smallest radius that reaches each point, [B]."""
        step = points - self.centre
        return self._size((step / self.stretch).where(step != 0, 0))

    @abstractmethod
    def project(self, points: Tensor) -> Tensor:
        """Return the nearest points in the ball."""

    @abstractmethod
    def furthest(self, gradient: Tensor) -> Tensor:
        """Return the points in the ball that gain most along `gradient`."""

    @abstractmethod
    def direction(self, gradient: Tensor) -> Tensor:
        """Return the step of size 1 that gains most along `gradient`."""

    def step(self, points: Tensor, gradient: Tensor, size: Tensor | float) -> Tensor:
        """Return `points` moved by `size` along `gradient`, and projected."""
        return self.project(points + size * self.direction(gradient))

    @abstractmethod
    def sample(self, generator: torch.Generator | None = None) -> Tensor:
        """Draw evenly from each uncut ball, and project."""

    def sample_edge(self, generator: torch.Generator | None = None) -> Tensor:
        """Return the furthest points in a random direction."""
        return self.furthest(
            self.oriented(torch.randn(self.centre.shape, generator=generator).to(self.centre))
        )

    def oriented(self, noise: Tensor) -> Tensor:
        """Return random directions that depend on no arbitrary choice in how the centres are written."""
        return noise

    def heading(self, points: Tensor) -> Tensor:
        """Return a gradient that leads from each centre towards its point."""
        return ((points - self.centre) / self.stretch.square()).nan_to_num(0, 0, 0)

    def probes(self, signs: Tensor) -> tuple[Tensor, Tensor]:
        """Return valid inputs one radius ahead of the centres along `signs`, and one radius behind."""
        step = self.radius * self.direction(signs)
        return (self.centre + step).clamp(*self.bounds), (self.centre - step).clamp(*self.bounds)

    @abstractmethod
    def _size(self, step: Tensor) -> Tensor: ...

    def _moved(self, size: Tensor, sign: Tensor) -> Tensor:
        """Step from the centre, rounding inwards: a large feature is coarser than a small step."""
        points = self.centre.addcmul(size, sign)
        overshot = (points - self.centre).abs_().gt_(size)  # as numbers, since masks are slow
        inwards = points.addcmul(overshot, sign, value=-torch.finfo(points.dtype).max)
        return points.nextafter(inwards).clamp_(*self.bounds)


class LinfBall(Ball):
    def project(self, points: Tensor) -> Tensor:
        return points.clamp(*self.box)

    def furthest(self, gradient: Tensor) -> Tensor:
        return self._moved(self.radius * self.stretch, gradient.sign())

    def direction(self, gradient: Tensor) -> Tensor:
        return gradient.sign() * self.stretch

    def sample(self, generator: torch.Generator | None = None) -> Tensor:
        noise = 2 * torch.rand(self.centre.shape, generator=generator).to(self.centre) - 1
        return self.project(self.centre + self.radius * self.stretch * noise)

    def _size(self, step: Tensor) -> Tensor:
        return step.abs().amax(1)


class L2Ball(Ball):
    """Shrinking to the ball and then clipping wastes whatever the bounds cut off. These methods do not."""

    def project(self, points: Tensor) -> Tensor:
        return self._along((points - self.centre) * self._shrink, 1)

    def furthest(self, gradient: Tensor) -> Tensor:
        return self._along(_levelled(self._unblocked(self.centre, gradient) * self.stretch), math.inf)

    def direction(self, gradient: Tensor) -> Tensor:
        return _unit(gradient * self.stretch) * self.stretch

    def step(self, points: Tensor, gradient: Tensor, size: Tensor | float) -> Tensor:
        return super().step(points, self._unblocked(points, gradient), size)

    def sample(self, generator: torch.Generator | None = None) -> Tensor:
        free = self.stretch > 0
        noise = torch.randn(self.centre.shape, generator=generator).to(self.centre) * free
        depth = torch.rand(self.radius.shape, generator=generator).to(self.centre) ** (1 / free.sum())
        return self._along(self.radius * depth * _unit(noise), 1)

    def _size(self, step: Tensor) -> Tensor:
        return torch.linalg.vector_norm(step, dim=1)  # type: ignore[no-any-return]

    @cached_property
    def _shrink(self) -> Tensor:
        return self.stretch.reciprocal().where(self.stretch > 0, 0)

    @cached_property
    def _room(self) -> tuple[Tensor, Tensor]:
        """The steps from the centre to each bound, unstretched."""
        down, up = (((side - self.centre) / self.stretch).where(self.stretch > 0, 0) for side in self.bounds)
        return down, up

    def _unblocked(self, points: Tensor, gradient: Tensor) -> Tensor:
        """Drop the parts of `gradient` that push against a bound already reached."""
        return gradient * (points + gradient.sign() * self.stretch).clamp(*self.bounds).ne_(points)

    def _along(self, ray: Tensor, limit: float) -> Tensor:
        """Return the centre plus clip(t * ray), for the largest t up to `limit` that stays in the ball.

        By the KKT conditions both the projection and the linear optimum have this form. The squared
        length is concave and piecewise linear in t^2, so Newton's method climbs to it from inside.
        """
        precision = torch.finfo(ray.dtype)
        squares, allowed = ray.square(), self.radius.square()
        limit = min(limit, math.sqrt(precision.max) / 2)
        t = (allowed / squares.sum(1, keepdim=True)).sqrt().nan_to_num(0).clamp(max=limit)
        for _ in range(ray.shape[1] + 1):  # each round clips one more feature at least; a few suffice
            wanted = t * ray
            step = wanted.clamp(*self._room)
            left = allowed - step.square().sum(1, keepdim=True)
            slope = (squares * step.clone().eq_(wanted)).sum(1, keepdim=True)
            short = (left > 32 * precision.eps * allowed) & (slope > 0) & (t < limit)
            if not short.any():
                break
            t = torch.where(short, (t.square() + left / slope).sqrt().clamp(max=limit), t)
        # A step that was clipped must land on its bound exactly, which the clamp in `_moved` sees to.
        return self._moved(wanted.abs() * self.stretch, wanted.sign())


def _levelled(rows: Tensor) -> Tensor:
    """Scale each row's largest entry to 1, or the squares of a tiny gradient would vanish."""
    return (rows / rows.abs().amax(1, keepdim=True)).nan_to_num(0)


def _unit(rows: Tensor) -> Tensor:
    rows = _levelled(rows)
    return rows / torch.linalg.vector_norm(rows, dim=1, keepdim=True).clamp(min=1)  # type: ignore[no-any-return]
