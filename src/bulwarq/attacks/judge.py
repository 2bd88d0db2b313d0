"""Attacks propose, and the judge decides. No attack can report its own success or leave the threat."""

import math

import torch
from torch import Tensor

from bulwarq.arguments.states import real_rows, shaped_like
from bulwarq.attacks.problem import Problem


class Lowest:
    """For each row, the point with the lowest score so far."""

    def __init__(self, points: Tensor) -> None:
        self.points = points.clone()
        self.score = points.new_full((len(points),), math.inf)

    def offer(self, points: Tensor, score: Tensor, rows: Tensor | None = None) -> None:
        """Keep each point that beats its row's. `rows` numbers them, and may repeat a row."""
        if rows is None:
            self.points = points.where((score < self.score)[:, None], self.points)
            self.score = self.score.minimum(score)
            return
        offers = torch.arange(len(score), device=score.device)
        lowest = self.score.scatter_reduce(0, rows, score, "amin")
        winners = offers.where((score == lowest[rows]) & (score < self.score[rows]), -1)
        winner = torch.full_like(lowest, -1, dtype=torch.long).scatter_reduce(0, rows, winners, "amax")
        improved = (winner >= 0).nonzero()[:, 0]
        self.points[improved], self.score = points[winner[improved]], lowest


class Judge:
    """Projects each proposal onto the threat, asks the model again, and keeps each row's worst case."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.worst = Lowest(problem.ball.centre)

    @property
    def broken(self) -> Tensor:
        return self.worst.score < 0

    def consider(self, points: Tensor, rows: Tensor | None = None) -> Tensor:
        """Judge flat `points` for the numbered `rows`, by default all, and return their margins."""
        problem = self.problem if rows is None else self.problem[rows]
        points = problem.ball.project(points.detach().where(points.isfinite(), problem.ball.centre))
        margin = problem.margin(points)
        self.worst.offer(points, margin, rows)
        return margin

    def inputs(self) -> Tensor:
        """Return the worst cases in the shape and precision of the user's batch, and on its device."""
        x, ball, points = self.problem.victim.x, self.problem.ball, self.worst.points
        exact = real_rows(x).to(points.device)
        if exact.is_floating_point() and exact.dtype != points.dtype:
            moved = points != ball.centre
            if x.is_complex():  # a state keeps its norm only if it moves as a whole
                moved = moved.any(1, keepdim=True)
            points = ball.moved_to(exact).project(points.to(exact).where(moved, exact)).where(moved, exact)
        return shaped_like(points.to(x.device), x)
