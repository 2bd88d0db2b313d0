"""Branch and bound over boxes of components, for all rows and rivals at once.

Each margin starts with one box that holds its whole threat. A box is closed once a lower bound on the
margin within it is positive. An open box is searched for a counterexample, and then halved along the side
that costs the bound most. A row is proved when all boxes of all its margins are closed.

Soundness rests on the bounds in `bounds.py`, and on `_outside`, which drops boxes that miss the threat.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from bulwarq.attacks import Judge
from bulwarq.certification.bounds import Bounds, Region, corner_bound, curvature, lower_bounds
from bulwarq.certification.components import Components
from bulwarq.certification.form import VALUES_PER_CHUNK, Form
from bulwarq.certification.margins import Margins
from bulwarq.threats.balls import Ball, L2Ball, LinfBall

# Soundness depends on this constant alone. A box is dropped only if it misses the threat by more than this
# fraction of the terms compared, which allows for their rounding. A larger value is safer and drops fewer.
_ROUNDING_ALLOWANCE = 1e-9

# The others steer the effort. They change which rows are decided and how tightly, but falsify no proof.
# A box has 2^n corners to run for n components, so a higher limit buys tighter bounds at a steep cost.
_MAX_CORNER_COMPONENTS = 10
# Corners are run if the tangent would close the box with this fraction of the gaps. Higher runs fewer.
_CORNER_GAP_FRACTION = 0.25
# The part of its gap that counts towards halving a side that cost the bound nothing. Higher splits evenly.
_SPLIT_GAP_FRACTION = 0.1
# Until a row has spent the first fraction of its budget, a box must reach the second fraction of the least
# margin seen. Raising either spends more runs on proving larger margins, which need fewer shots.
_POLISH_BUDGET_FRACTION, _POLISH_MARGIN_FRACTION = 1 / 8, 0.5
# A row is skipped if its estimated runs are more than this many budgets. Higher skips fewer rows.
_HOPELESS_BUDGETS = 64
_ALWAYS_TRIED_COMPONENTS = 3  # with no more components than this, no row is skipped
_MIN_BATCH, _MAX_BATCH = 16, 8192  # boxes bounded at once; more take more memory and fewer steps

# The cost model, in amplitude updates. A higher cost leaves a row fewer boxes.
_WORK_PER_ROW = 1.5e9  # the default allowance
_WORK_PER_CIRCUIT = 3000  # for each run, whatever its gates
_WORK_PER_DENSITY_ENTRY = 8  # for each gate under noise, where the state is a density matrix
_WORK_PER_FEATURE = {LinfBall: 150, L2Ball: 1000}  # for cutting one box to the threat
_RUNS_PER_GRADIENT = 4  # the runs that a value with its gradient counts as


def default_budget(form: Form) -> int:
    """Return the runs per row that cost about the same, whatever the size of the circuits."""
    return int(_WORK_PER_ROW / _work_per_run(form))


def _work_per_run(form: Form) -> int:
    work = 0
    for part in form.parts:
        n_amplitudes = 2**part.circuit.n_qubits
        per_gate = _WORK_PER_DENSITY_ENTRY * n_amplitudes**2 if part.backend.noisy else n_amplitudes
        work += _WORK_PER_CIRCUIT + len([*part.circuit.factors()]) * per_gate
    return work


@dataclass(frozen=True)
class _Boxes:
    owner: Tensor  # the index of each box's margin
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


@dataclass(frozen=True)
class _Assessment:
    """What is known of each box. Only `lower` enters a proof, and the rest guides the search."""

    lower: Tensor  # a bound on the margin within the box
    estimate: Tensor  # of the least margin within it
    worst: Tensor  # [boxes, components], the corner at which that is expected
    slope: Tensor  # [boxes, components], the margin's gradient at the centre
    priority: Tensor  # [boxes, components]; the side with the highest is halved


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
        self.boxes_fit = components.are_features and isinstance(ball, LinfBall)  # none sticks out
        self.uses_corners = len(components) <= _MAX_CORNER_COMPONENTS and not self.form.amplitude
        weight = components.weight
        # How fast each component shifts each part's angles, or moves the amplitudes, [parts, components].
        self.rates = weight.norm(dim=0)[None] if self.form.amplitude else self.form.spans @ weight.abs()
        self.runs_per_cut = _WORK_PER_FEATURE[type(ball)] * len(ball.stretch) // _work_per_run(self.form)
        self.lower = torch.full_like(slack, math.inf)
        self.spent = torch.zeros(len(ball.centre), dtype=torch.long)

    def run(self, *, polish: bool) -> Tensor:
        """Return a lower bound on each margin net of its slack, or -inf where the search found none.

        A margin barely above zero would call for endless shots, so `polish` asks for more at first.
        """
        boxes = self._enclosing_boxes()
        self.lower[self._hopeless(boxes)] = -math.inf
        widest = len(self.form.bias) if self.boxes_fit else max(self.form.weight.shape)
        batch = min(max(VALUES_PER_CHUNK // widest, _MIN_BATCH), _MAX_BATCH)
        polish_runs = _POLISH_BUDGET_FRACTION * self.budget if polish else 0
        while len(boxes := boxes[self._alive()[boxes.owner]]):  # depth first, so memory stays small
            boxes = boxes[:-batch] + self._split(boxes[-batch:], polish_runs)
        return self.lower

    def _alive(self) -> Tensor:
        """Give up the margins of rows that cannot be proved, and return the mask of the others."""
        row = self.margins.row
        failed = (self.lower <= 0) | (self.judge.worst.score[row] <= self.slack)
        lost = torch.zeros_like(self.spent, dtype=torch.bool).index_fill(0, row[failed], True)[row]
        self.lower[lost] = -math.inf
        return ~lost

    def _split(self, boxes: _Boxes, polish_runs: float) -> _Boxes:
        """Close the boxes that can be closed, attack the others, and return their halves."""
        if not self.boxes_fit:
            self._charge(self.margins.row[boxes.owner], self.runs_per_cut)
            boxes = boxes[~self._outside(boxes)]
        rows = self.margins.row[boxes.owner]
        self._charge(rows, _RUNS_PER_GRADIENT)
        least_seen = self.judge.worst.score[rows] - self.slack[boxes.owner]
        target = (_POLISH_MARGIN_FRACTION * least_seen).where(self.spent[rows] < polish_runs, 0)
        found = self._assess(boxes, target)
        closed = found.lower > target
        self.lower.scatter_reduce_(0, boxes.owner[closed], found.lower[closed], "amin")
        self._attack(boxes.owner, found, ~closed & (found.estimate < least_seen))

        # An open box that cannot be split further leaves its margin with the bound that it has now.
        boxes, lower, priority = boxes[~closed], found.lower[~closed], found.priority[~closed]
        ended = (self.spent[rows[~closed]] >= self.budget) | ~priority.any(1)
        self.lower.scatter_reduce_(0, boxes.owner[ended], lower[ended].nan_to_num(-math.inf), "amin")
        return boxes[~ended].halved(priority[~ended].argmax(1))

    def _assess(self, boxes: _Boxes, target: Tensor) -> _Assessment:
        """Bound each box from its centre, and also from its corners where they may reach `target`."""
        margins, weight = self.margins[boxes.owner], self.components.weight
        if self.form.amplitude:
            spread = (boxes.radii @ weight.abs().T).norm(dim=1, keepdim=True)
        else:
            spread = boxes.radii @ self.rates.T
        centre = torch.addmm(self.origin[boxes.owner], boxes.centre, weight.T)
        region = Region(centre, spread, lambda direction: self._support(boxes, direction @ weight))
        bounds = lower_bounds(margins, region, self.slack[boxes.owner])
        slope = bounds.gradient @ weight
        found = _Assessment(
            lower=bounds.lower.amax(1),
            estimate=bounds.linear.clone(),
            worst=boxes.centre - slope.sign() * boxes.radii,
            slope=slope,
            priority=boxes.radii * (margins.half_range @ self.rates),
        )
        if self.uses_corners:
            self._tighten(found, boxes, centre, bounds, target)
        return found

    def _tighten(
        self, found: _Assessment, boxes: _Boxes, centre: Tensor, bounds: Bounds, target: Tensor
    ) -> None:
        """Improve `found` in place by running the corners of the boxes that they are likely to close."""
        half_range = self.margins.half_range[boxes.owner]
        curvature_gaps = curvature(half_range[:, None], self.rates.T * boxes.radii[:, :, None])
        hoped_for = bounds.linear - _CORNER_GAP_FRACTION * curvature_gaps.sum(1)
        promising = (found.lower <= target) & (hoped_for > target)
        batch = max(VALUES_PER_CHUNK // (len(self.components.weight) * len(self._signs)), 1)
        for some in promising.nonzero()[:, 0].split(batch):
            values, gaps = self._corners(boxes[some], centre[some]), curvature_gaps[some]
            found.estimate[some], corner = values.min(1)
            found.worst[some] = boxes.centre[some] + self._signs[corner] * boxes.radii[some]
            lower, side_costs = corner_bound(values, gaps)
            if not self.boxes_fit:
                # Corners may lie outside the threat. So bound the tangent over the threat, and only the
                # remainder by its corners: taking away a tangent leaves the curvature as it was.
                remainder = values - (found.slope[some] * boxes.radii[some]) @ self._signs.T
                tangent_drop = bounds.at_centre[some] - bounds.linear[some]
                lower = lower.maximum(remainder.amin(1) - gaps.sum(1) - tangent_drop)
            found.lower[some] = found.lower[some].maximum(lower)
            found.priority[some] = side_costs + _SPLIT_GAP_FRACTION * gaps

    def _corners(self, boxes: _Boxes, centre: Tensor) -> Tensor:
        """Return the margin, net of its slack, at every corner of each box."""
        margins = self.margins[boxes.owner]
        steps = self._signs @ (boxes.radii[:, :, None] * self.components.weight.T)
        self._charge(margins.row, len(self._signs))
        values = margins.values(steps.add_(centre[:, None])).sum(2)
        return values + (margins.constant - self.slack[boxes.owner])[:, None]

    def _attack(self, owner: Tensor, found: _Assessment, candidates: Tensor) -> None:
        """Offer the judge two real inputs for each row's candidate box with the lowest estimate."""
        estimate = found.estimate.where(candidates, math.inf)
        order = estimate.argsort()[: int(estimate.isfinite().sum())]
        order = order[self.margins.row[owner[order]].argsort(stable=True)]
        rows = self.margins.row[owner[order]]
        first_of_row = rows.diff(prepend=rows.new_full((1,), -1)) > 0
        if len(best := order[first_of_row]):
            ball = self.ball[owner[best]]
            at_corner = ball.centre + found.worst[best] @ self.components.unmixing.T
            downhill = ball.furthest(-found.slope[best] @ self.components.mixing)
            for points in (at_corner, downhill):
                self.judge.consider(points.to(self.judge.worst.points), rows[first_of_row])

    def _support(self, boxes: _Boxes, direction: Tensor) -> Tensor:
        """Return the most gained along `direction` from each box's centre, within box and threat."""
        gain = (direction.abs() * boxes.radii).sum(1)
        if self.boxes_fit:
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
        """Return the mask of boxes that a plane separates from the threat.

        The plane is chosen as if the threat were an ellipsoid, and then tested against the true threat.
        """
        middle = self._cut_box[0][boxes.owner] if isinstance(self.ball, LinfBall) else 0 * boxes.centre
        nearest = middle.clamp(boxes.centre - boxes.radii, boxes.centre + boxes.radii)
        normal = (nearest - middle) @ self._metric
        least = (normal * boxes.centre - normal.abs() * boxes.radii).sum(1)
        rounding = _ROUNDING_ALLOWANCE * (normal.abs() * (boxes.centre.abs() + boxes.radii)).sum(1)
        return least > self._furthest(boxes.owner, normal) + rounding

    def _enclosing_boxes(self) -> _Boxes:
        """Return the smallest box of components around each margin's threat."""
        owner, axes = torch.arange(len(self.margins)), torch.eye(len(self.components), dtype=torch.float64)
        above, below = (
            torch.stack([self._furthest(owner, axis.expand(len(owner), -1)) for axis in side], 1)
            for side in (axes, -axes)
        )
        return _Boxes(owner, (above - below) / 2, (above + below) / 2)

    def _hopeless(self, boxes: _Boxes) -> Tensor:
        """Estimate which margins need far more runs than the budget.

        A box closes when its curvature gap N S^2 / 2 is below about the margin at the row. That limits
        sqrt(N) S, which the n sides divide equally, and so gives the number of pieces along each side.
        """
        margins, n = self.margins, len(self.components)
        at_row = margins.constant + margins.values(self.origin[:, None])[:, 0].sum(1)
        shifts = boxes.radii * (margins.half_range.sqrt() @ self.rates)  # sqrt(N) S along each side
        if self.form.amplitude:
            shifts = shifts / self.origin.norm(dim=1, keepdim=True)
        limit = (2 * at_row.clamp(min=0)).sqrt()[:, None]
        runs = (shifts * n / limit).clamp(min=1).prod(1)
        if self.uses_corners or self.form.amplitude:  # here the sides add in squares, so boxes are larger
            n_boxes = (shifts * math.sqrt(n) / limit).clamp(min=1).prod(1)
            runs = runs.minimum(n_boxes * (2**n if self.uses_corners else 1))
        return (runs > _HOPELESS_BUDGETS * self.budget) & (n > _ALWAYS_TRIED_COMPONENTS)

    def _charge(self, rows: Tensor, runs: int) -> None:
        self.spent += runs * rows.bincount(minlength=len(self.spent))

    @cached_property
    def _cut_box(self) -> tuple[Tensor, Tensor]:
        """The centre, as components, and the radii of each threat's box as the input bounds cut it."""
        lowest, highest = self.ball.box
        shift = ((lowest + highest) / 2 - self.ball.centre) @ self.components.mixing.T
        return shift, (highest - lowest) / 2

    @cached_property
    def _metric(self) -> Tensor:
        """The quadratic form of the ellipsoid that an L2 ball makes among the components."""
        stretched = self.components.mixing * self.ball.stretch
        return torch.linalg.pinv(stretched @ stretched.T)  # type: ignore[no-any-return]

    @cached_property
    def _signs(self) -> Tensor:
        """The corners of a box of radius 1, [corners, components], with side 0 changing fastest."""
        bits = torch.arange(2 ** len(self.components))[:, None] >> torch.arange(len(self.components)) & 1
        return 2 * bits.double() - 1
