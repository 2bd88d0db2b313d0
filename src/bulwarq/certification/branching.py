"""Branch and bound over boxes of components, for all rows and rivals at once."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from bulwarq.attacks import Judge
from bulwarq.certification.bounds import Region, corner_bound, curvature, lower_bounds
from bulwarq.certification.components import Components
from bulwarq.certification.form import VALUES_PER_CHUNK, Form
from bulwarq.certification.margins import Margins
from bulwarq.threats.balls import Ball, L2Ball, LinfBall

_CORNERED = 10  # components up to which a box's corners are worth running
_PROMISE = 0.25  # corners are run where the tangent clears this share of their sag
_EVEN = 0.1  # of its sag counts towards splitting a side, even if that side cost the bound nothing
_GRADIENT_RUNS = 4  # what a value with its gradient counts for
_POLISHING = 1 / 8  # the share of the budget that may go on a margin better than zero
_GRACE = 2**6  # by which the guess at a row's cost must pass the budget before the row is left alone
_WORK = 1.5e9  # amplitude updates that a row gets by default
_WORK_PER_FEATURE = {LinfBall: 150, L2Ball: 1000}  # and those that cutting a box to the threat counts for


def default_budget(form: Form) -> int:
    """Return the runs a row that cost about the same, whatever the size of the circuits."""
    return int(_WORK / _work_of_a_run(form))


def _work_of_a_run(form: Form) -> int:
    return sum(
        3000 + len([*part.circuit.factors()]) * (8 * 4**n if part.backend.noisy else 2**n)
        for part in form.parts
        for n in [part.circuit.n_qubits]
    )


@dataclass(frozen=True)
class _Boxes:
    owner: Tensor  # the number of each box's margin
    centre: Tensor  # [boxes, components], as a step from the row
    radii: Tensor

    def __len__(self) -> int:
        return len(self.owner)

    def __getitem__(self, which: Tensor | slice) -> "_Boxes":
        return _Boxes(self.owner[which], self.centre[which], self.radii[which])

    def __add__(self, other: "_Boxes") -> "_Boxes":
        return _Boxes(*map(torch.cat, zip(vars(self).values(), vars(other).values(), strict=True)))

    def halved(self, side: Tensor) -> "_Boxes":
        half = torch.zeros_like(self.radii).scatter_(1, side[:, None], 0.5) * self.radii
        centre = torch.stack([self.centre - half, self.centre + half], 1).flatten(0, 1)
        return _Boxes(self.owner.repeat_interleave(2), centre, (self.radii - half).repeat_interleave(2, 0))


class Search:
    """Splits boxes until every one is proved, the judge accepts a counterexample, or the budget is gone.

    Behind a PCA front, or under L2, boxes stick out of the threat. That is sound for a proof, and what
    sticks out is cut off where it can be. Counterexamples are real inputs, and only the judge accepts them.
    """

    def __init__(
        self, margins: Margins, slack: Tensor, ball: Ball, components: Components, judge: Judge, budget: int
    ) -> None:
        self.margins, self.slack, self.components, self.judge = margins, slack, components, judge
        self.ball, self.budget, self.form = ball[margins.row], budget, margins.form
        self.origin = self.form.circuit_inputs(self.ball.centre)
        self.boxed = components.are_features and isinstance(ball, LinfBall)
        self.cornered = len(components) <= _CORNERED and not self.form.amplitude
        weight = components.weight
        self.rates = weight.norm(dim=0)[None] if self.form.amplitude else self.form.spans @ weight.abs()
        self.cutting = _WORK_PER_FEATURE[type(ball)] * len(ball.stretch) // _work_of_a_run(self.form)
        self.lower = torch.full_like(slack, math.inf)
        self.spent = torch.zeros(len(ball.centre), dtype=torch.long)

    def run(self, *, polish: bool) -> Tensor:
        """Return a lower bound on each margin net of its slack, or -inf where the search found none.

        A margin barely above zero would call for endless shots, so `polish` asks for more at first.
        """
        boxes = self._hulls()
        hopeless = self._hopeless(boxes)
        self.lower[hopeless] = -math.inf
        widest = len(self.form.bias) if self.boxed else max(self.form.weight.shape)
        size = min(max(VALUES_PER_CHUNK // widest, 16), 8192)
        while len(boxes := boxes[self._alive()[boxes.owner]]):  # depth first, so memory stays small
            boxes = boxes[:-size] + self._split(boxes[-size:], polish * _POLISHING * self.budget)
        return self.lower

    def _alive(self) -> Tensor:
        """Give up the margins of rows that cannot be proved, and return the mask of the others."""
        row = self.margins.row
        failed = (self.lower <= 0) | (self.judge.worst.score[row] <= self.slack)
        lost = torch.zeros_like(self.spent, dtype=torch.bool).index_fill(0, row[failed], True)[row]
        self.lower[lost] = -math.inf
        return ~lost

    def _split(self, boxes: _Boxes, polishing: float) -> _Boxes:
        """Close the boxes that can be closed, and return the halves of the others."""
        if not self.boxed:
            self._charge(self.margins.row[boxes.owner], self.cutting)
            boxes = boxes[~self._outside(boxes)]
        margins, slack, weight = self.margins[boxes.owner], self.slack[boxes.owner], self.components.weight
        if self.form.amplitude:
            spread = (boxes.radii @ weight.abs().T).norm(dim=1, keepdim=True)
        else:
            spread = boxes.radii @ self.rates.T
        centre = torch.addmm(self.origin[boxes.owner], boxes.centre, weight.T)
        region = Region(centre, spread, lambda direction: self._support(boxes, direction @ weight))
        bounds = lower_bounds(margins, region, slack)
        self._charge(margins.row, _GRADIENT_RUNS)

        seen = self.judge.worst.score[margins.row] - slack
        wanted = (seen / 2).where(self.spent[margins.row] < polishing, 0)
        lower, slope = bounds.lower.amax(1), bounds.gradient @ weight
        worst, guess = boxes.centre - slope.sign() * boxes.radii, bounds.linear.clone()
        priority = boxes.radii * (margins.half_range @ self.rates)
        if self.cornered:
            curvature_gaps = curvature(margins.half_range[:, None], self.rates.T * boxes.radii[:, :, None])
            promising = (lower <= wanted) & (bounds.linear - _PROMISE * curvature_gaps.sum(1) > wanted)
            at_once = max(VALUES_PER_CHUNK // len(weight) >> len(self.components), 1)
            for some in promising.nonzero()[:, 0].split(at_once):
                values = self._corners(boxes[some], centre[some])
                guess[some], corner = values.min(1)
                worst[some] = boxes.centre[some] + self._signs[corner] * boxes.radii[some]
                found, losses = corner_bound(values, curvature_gaps[some])
                if not self.boxed:  # taking out a tangent adds no curvature, and the threat can bound it
                    rest = values - (slope[some] * boxes.radii[some]) @ self._signs.T
                    drop = bounds.at_centre[some] - bounds.linear[some]
                    found = found.maximum(rest.amin(1) - curvature_gaps[some].sum(1) - drop)
                lower[some], priority[some] = (
                    lower[some].maximum(found),
                    losses + _EVEN * curvature_gaps[some],
                )
        closed = lower > wanted
        self.lower.scatter_reduce_(0, boxes.owner[closed], lower[closed], "amin")
        self._attack(boxes.owner, guess.where(~closed & (guess < seen), math.inf), worst, slope)

        boxes, lower, priority = boxes[~closed], lower[~closed], priority[~closed]
        ended = (self.spent[self.margins.row[boxes.owner]] >= self.budget) | ~priority.any(1)
        self.lower.scatter_reduce_(0, boxes.owner[ended], lower[ended].nan_to_num(-math.inf), "amin")
        return boxes[~ended].halved(priority[~ended].argmax(1))

    def _corners(self, boxes: _Boxes, centre: Tensor) -> Tensor:
        """Return the margin, net of its slack, at every corner of each box."""
        margins = self.margins[boxes.owner]
        steps = self._signs @ (boxes.radii[:, :, None] * self.components.weight.T)
        self._charge(margins.row, len(self._signs))
        values = margins.values(steps.add_(centre[:, None])).sum(2)
        return values + (margins.constant - self.slack[boxes.owner])[:, None]

    def _attack(self, owner: Tensor, guess: Tensor, worst: Tensor, slope: Tensor) -> None:
        """Offer the judge two real inputs for the most threatening box of each row."""
        order = guess.argsort()[: int(guess.isfinite().sum())]
        order = order[self.margins.row[owner[order]].argsort(stable=True)]
        rows = self.margins.row[owner[order]]
        best = order[rows.diff(prepend=rows.new_full((1,), -1)) > 0]
        if len(best):
            ball, like = self.ball[owner[best]], self.judge.worst.points
            nearest = ball.centre + worst[best] @ self.components.unmixing.T
            for points in (nearest, ball.furthest(-slope[best] @ self.components.mixing)):
                self.judge.consider(points.to(like), self.margins.row[owner[best]])

    def _support(self, boxes: _Boxes, direction: Tensor) -> Tensor:
        """Return the most gained along `direction` from each box's centre, within box and threat."""
        gain = (direction.abs() * boxes.radii).sum(1)
        if self.boxed:
            return gain
        return gain.minimum(self._furthest(boxes.owner, direction) - (direction * boxes.centre).sum(1))

    def _furthest(self, owner: Tensor, direction: Tensor) -> Tensor:
        """Return the most that the threat gains along a direction of components, from the row."""
        gradient = direction @ self.components.mixing
        if isinstance(self.ball, LinfBall):
            shift, radii = self._cut_box
            return (direction * shift[owner]).sum(1) + gradient.abs_().mul_(radii[owner]).sum(1)
        ball = self.ball[owner]
        return (gradient * (ball.furthest(gradient) - ball.centre)).sum(1)

    def _outside(self, boxes: _Boxes) -> Tensor:
        """Find boxes that a plane parts from the threat, guessing the plane as if that were an ellipsoid."""
        middle = self._cut_box[0][boxes.owner] if isinstance(self.ball, LinfBall) else 0 * boxes.centre
        nearest = middle.clamp(boxes.centre - boxes.radii, boxes.centre + boxes.radii)
        normal = (nearest - middle) @ self._metric
        least = (normal * boxes.centre - normal.abs() * boxes.radii).sum(1)
        room = 1e-9 * (normal.abs() * (boxes.centre.abs() + boxes.radii)).sum(1)  # for rounding
        return least > self._furthest(boxes.owner, normal) + room

    def _hulls(self) -> _Boxes:
        """Return the smallest box of components around each margin's threat."""
        owner, axes = torch.arange(len(self.margins)), torch.eye(len(self.components), dtype=torch.float64)
        highest, depth = (
            torch.stack([self._furthest(owner, axis.expand(len(owner), -1)) for axis in side], 1)
            for side in (axes, -axes)
        )
        return _Boxes(owner, (highest - depth) / 2, (highest + depth) / 2)

    def _hopeless(self, boxes: _Boxes) -> Tensor:
        """Guess which margins need far more runs than the budget, from the size of box that could close."""
        margins, n = self.margins, len(self.components)
        lead = margins.constant + margins.values(self.origin[:, None])[:, 0].sum(1)
        angle_shifts = boxes.radii * (margins.half_range.sqrt() @ self.rates)
        if self.form.amplitude:
            angle_shifts = angle_shifts / self.origin.norm(dim=1, keepdim=True)
        allowed = (2 * lead.clamp(min=0)).sqrt()[:, None]
        runs = (angle_shifts * n / allowed).clamp(min=1).prod(1)
        if self.cornered or self.form.amplitude:
            runs = runs.minimum(
                (angle_shifts * math.sqrt(n) / allowed).clamp(min=1).prod(1) * 2 ** (n * self.cornered)
            )
        return (runs > _GRACE * self.budget) & (n > 3)

    def _charge(self, rows: Tensor, runs: int) -> None:
        self.spent += runs * rows.bincount(minlength=len(self.spent))

    @cached_property
    def _cut_box(self) -> tuple[Tensor, Tensor]:
        """The centre of each input box as components, and its radii."""
        lowest, highest = self.ball.box
        shift = ((lowest + highest) / 2 - self.ball.centre) @ self.components.mixing.T
        return shift, (highest - lowest) / 2

    @cached_property
    def _metric(self) -> Tensor:
        stretched = self.components.mixing * self.ball.stretch
        return torch.linalg.pinv(stretched @ stretched.T)  # type: ignore[no-any-return]

    @cached_property
    def _signs(self) -> Tensor:
        bits = torch.arange(2 ** len(self.components))[:, None] >> torch.arange(len(self.components)) & 1
        return 2 * bits.double() - 1
