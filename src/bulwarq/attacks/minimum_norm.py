"""The search for the smallest change that reaches the goal."""

import math

import torch
from pydantic import PositiveInt
from torch import Tensor

from bulwarq.attacks.base import Attack
from bulwarq.attacks.judge import Lowest
from bulwarq.attacks.margin import closest_rivals
from bulwarq.attacks.problem import Problem, margin_loss

_HALVINGS = 10


class MinimumNorm(Attack):
    """Returns the smallest successful change that it finds within the threat, or else the nearest miss.

    Like FMN (Pintor et al., arXiv:2102.12827) it runs PGD in a ball that shrinks and grows. Here Newton's
    method sets the radius, and each of the closest `rivals` gets a run of its own.
    """

    steps: PositiveInt = 30
    rivals: PositiveInt = 3

    def propose(self, problem: Problem, hint: Tensor | None = None) -> Tensor:
        """`hint` holds a good point for each row, from which one more run starts."""
        centre = problem.ball.centre
        nearest, misses = Lowest(centre), Lowest(centre)
        rows, pairs = closest_rivals(problem, self.rivals, misses)
        offer_shrunk(problem, misses.points, nearest)
        self._track(pairs, pairs.ball.centre, rows, nearest, misses)
        if hint is not None:
            offer_shrunk(problem, hint, nearest)
            self._track(problem, hint, problem.indices, nearest, misses)
        offer_shrunk(problem, nearest.points, nearest)
        return nearest.points.where(nearest.score.isfinite()[:, None], misses.points)

    def _track(self, problem: Problem, points: Tensor, rows: Tensor, nearest: Lowest, misses: Lowest) -> None:
        """Follow the decision boundary towards its nearest point, staying just beyond it."""
        radius, tolerance = problem.ball.distance(points)[:, None], problem.victim.tolerance
        power = problem.ball.power  # the margin is linear in a step's length, not always in its distance
        for step in range(self.steps):
            ball, remaining = problem.ball, (1 + math.cos(math.pi * step / self.steps)) / 2
            logits, gradient = problem.slope(points, margin_loss)
            margin = problem.goal.margin(logits)
            misses.offer(points, margin, rows)
            nearest.offer(points, ball.distance(points).where(margin < -tolerance, math.inf), rows)

            known = radius.where(radius > 0, ball.radius)
            gain = (gradient * (ball.resized(known).furthest(gradient) - ball.centre)).sum(1, keepdim=True)
            short = 2 * tolerance - margin_loss(logits, problem.goal)[:, None]
            length, known_length = radius ** (1 / power), known ** (1 / power)
            wanted = (length + known_length * short / gain).nan_to_num(0).clamp(min=0) ** power
            wanted = wanted * (1 + 0.02 * remaining)
            wanted = wanted.clamp(radius / 2, (2 * known).minimum(ball.radius))
            points = ball.centre + (points - ball.centre) * (wanted / known) ** (1 / power)
            size = wanted * (2 if step == 0 else 0.01 + 0.8 * remaining)
            points, radius = ball.resized(wanted).step(points, gradient, size), wanted

            if step == self.steps // 3:  # by now it shows which runs cannot win
                estimate = (radius ** (1 / power) + known_length * (short / gain).clamp(min=0))[:, 0]
                going = estimate <= 1.3 * nearest.score[rows].minimum(ball.radius[:, 0]) ** (1 / power)
                if not going.any():
                    return
                problem, points, radius, rows = problem[going], points[going], radius[going], rows[going]


def offer_shrunk(problem: Problem, points: Tensor, nearest: Lowest, rows: Tensor | None = None) -> None:
    """Bisect for the smallest ball that each successful point can be pulled into, and offer that distance.

    This needs no gradients. The points may lie beyond the problem's radius.
    """
    rows = problem.indices if rows is None else rows
    reached = problem.margin(points) < 0
    if not reached.any():
        return
    problem, points, rows = problem[reached], points[reached], rows[reached]
    high = problem.ball.distance(points)[:, None]
    low = torch.zeros_like(high)
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        trial = problem.ball.resized(middle).project(points)
        holds = (problem.margin(trial) < -problem.victim.tolerance)[:, None]
        points, low, high = trial.where(holds, points), low.where(holds, middle), middle.where(holds, high)
    nearest.offer(points, problem.ball.distance(points), rows)
