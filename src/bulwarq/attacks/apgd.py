"""Auto-PGD (Croce and Hein, arXiv:2003.01690): PGD that finds its own step size for each row."""

import math
from dataclasses import dataclass

import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from bulwarq.attacks.base import Attack
from bulwarq.attacks.judge import Lowest
from bulwarq.attacks.problem import LOSSES, Loss, LossName, Problem


class APGD(Attack):
    """Starts at random with steps of 2 eps, and halves them, back at its best point, whenever it stalls."""

    steps: PositiveInt = 100
    restarts: NonNegativeInt = 0
    loss: LossName = "cross-entropy"

    def propose(self, problem: Problem) -> Tensor:
        best = Lowest(problem.ball.centre)
        for rows in problem.blocks(problem.indices.repeat(1 + self.restarts)):
            runs = problem[rows]
            climb(runs, runs.ball.sample(problem.generator), self.steps, LOSSES[self.loss], best, rows)
        return best.points


@dataclass
class _Runs:
    """The state of the runs still going, one row each."""

    number: Tensor
    points: Tensor
    previous: Tensor
    size: Tensor
    value: Tensor  # of the loss at the last step
    rises: Tensor  # since the last checkpoint
    top: Tensor  # the highest loss so far, then its point and its gradient
    top_points: Tensor
    top_gradient: Tensor
    to_beat: Tensor  # the top at the last checkpoint, or -inf if the size was halved there

    def __getitem__(self, keep: Tensor) -> "_Runs":
        return _Runs(*(values.index_select(0, keep) for values in vars(self).values()))

    def record(self, value: Tensor, gradient: Tensor) -> None:
        higher = value > self.top
        self.rises, self.value = self.rises + (value > self.value), value
        self.top = value.where(higher, self.top)
        self.top_points = self.points.where(higher, self.top_points)
        self.top_gradient = gradient.where(higher, self.top_gradient)

    def checkpoint(self, window: int, gradient: Tensor) -> Tensor:
        """Send stalled runs back to their top with half the step, and return the gradient to follow."""
        stalled = (self.rises <= 0.75 * window) | (self.top <= self.to_beat)
        self.size = self.size.where(~stalled, self.size / 2)
        self.points = self.top_points.where(stalled, self.points)
        self.to_beat = self.top.where(~stalled, -math.inf)
        self.rises = torch.zeros_like(self.rises)
        return self.top_gradient.where(stalled, gradient)


def climb(problem: Problem, start: Tensor, steps: int, loss: Loss, best: Lowest, rows: Tensor) -> Tensor:
    """Run APGD once for each row of `problem`, and return the highest loss that each run reached.

    Every point is offered to `best` under its number in `rows`. Runs that share a number share their fate:
    once one has gone far enough, all stop. So does a run that has come to rest.
    """
    size, windows = 2 * problem.ball.radius, _windows(steps)
    low = torch.full_like(size, -math.inf)
    runs = _Runs(problem.indices, start, start, size, low, torch.zeros_like(size), low, start, start * 0, low)
    tops = low[:, 0].clone()
    for step in range(steps + 1):
        logits, gradient = problem.slope(runs.points, loss)
        best.offer(runs.points, problem.goal.margin(logits), rows)
        runs.record(loss(logits, problem.goal)[:, None], gradient)
        tops[runs.number] = runs.top[:, 0]
        if step == steps:
            break
        if step in windows:
            gradient = runs.checkpoint(windows[step], gradient)
        here = runs.points
        ahead = problem.ball.step(here, gradient, runs.size)
        at_rest = ((ahead - here).abs().amax(1) == 0) & (not problem.victim.random)
        if step:
            ahead = problem.ball.project(ahead.lerp(2 * here - runs.previous, 0.25))
        runs.previous, runs.points = here, ahead
        going = ((best.score[rows] >= problem.enough) & ~at_rest).nonzero()[:, 0]
        if not len(going):
            break
        if len(going) < len(rows):
            problem, runs, rows = problem[going], runs[going], rows[going]
    return tops


def _windows(steps: int) -> dict[int, int]:
    """Map each checkpoint of the paper's schedule to the number of steps since the one before."""
    windows, step, fraction = {}, 0, 0.22
    while step < steps:
        window = max(round(fraction * steps), 1)
        step, fraction = step + window, max(fraction - 0.03, 0.06)
        windows[step] = window
    return windows
