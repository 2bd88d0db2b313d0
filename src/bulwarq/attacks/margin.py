"""Attacks on the margin over each rival class. They need no third class, and ignore the logits' scale."""

import math

import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor

from bulwarq.attacks.apgd import climb
from bulwarq.attacks.base import Attack
from bulwarq.attacks.judge import Lowest
from bulwarq.attacks.problem import Problem, margin_loss


class Margin(Attack):
    """One linear step against every rival, which is exact on a linear model, then APGD on the best `rivals`.

    Each pair of a row and a rival gets two short runs of `steps`: from the linear step, and from the side
    of a row that the model gives to that rival. Longer runs go where they can matter. Round r makes 2^r
    of them for each pair that has less than 2^-r of its clean margin left, and a last one refines the best.
    """

    steps: NonNegativeInt = 12
    rivals: PositiveInt = 9
    rounds: int = Field(default=3, ge=0, le=10)

    def propose(self, problem: Problem, hint: Tensor | None = None) -> Tensor:
        """`hint` holds a point for each row, from which one short run starts in place of the usual two."""
        best = Lowest(problem.ball.centre)
        rows, pairs = closest_rivals(problem, self.rivals, best)
        if not self.steps:
            return best.points
        logits, gradient = pairs.slope(pairs.ball.centre, margin_loss)
        clean = -margin_loss(logits, pairs.goal)
        left = torch.full_like(clean, math.inf)

        def run(chosen: Tensor, start: Tensor | None, steps: int) -> None:
            for block in problem.blocks(chosen[best.score[rows[chosen]] >= problem.enough]):
                points = _fresh_starts(pairs[block], guided=0.5) if start is None else start[block]
                tops = climb(pairs[block], points, steps, margin_loss, best, rows[block])
                left.scatter_reduce_(0, block, -tops, "amin")

        if hint is None:
            run(pairs.indices, pairs.ball.furthest(gradient), self.steps)
            run(pairs.indices, _fresh_starts(pairs, guided=1), self.steps)
        else:
            run(pairs.indices, hint[rows], self.steps)
        for r in range(1, self.rounds + 1):
            run(pairs.indices[left < clean / 2**r].repeat(2**r), None, 2 * self.steps)
        if not problem.victim.random:  # whose noise would drown such fine work
            run(pairs.indices[left < clean / 12], best.points[rows], 8 * self.steps)
        return best.points


def _fresh_starts(pairs: Problem, guided: float) -> Tensor:
    """Head some of the starts for a row that the model gives to the wanted class, and the rest at random.

    A hardened model has few weak directions. Noise, spread over all features, cancels along each of them.
    """
    ball, victim = pairs.ball, pairs.victim
    wanted = pairs.goal.labels if pairs.goal.rival is None else pairs.goal.rival
    classes, order = victim.predictions.sort(stable=True)
    first, end = (torch.searchsorted(classes, wanted, right=right) for right in (False, True))
    picks = (first + (pairs.uniform(len(pairs)) * (end - first)).long()).clamp(max=len(order) - 1)
    heading = ball.heading(victim.rows[order[picks]])
    chosen = (end > first) & (pairs.uniform(len(pairs)) < guided)
    return ball.furthest(heading.where(chosen[:, None], ball.oriented(pairs.uniform(*heading.shape) - 0.5)))


def closest_rivals(problem: Problem, count: int, best: Lowest) -> tuple[Tensor, Problem]:
    """Pair each row with the `count` rivals to which one linear step loses the most of the margin.

    Return the pairs' row numbers and the pairs, rank by rank. The steps are offered to `best`.
    A targeted problem has one pair per row, whose rival is whichever class is ahead.
    """
    n_rivals = 1 if problem.goal.targeted else (problem.victim.n_classes or 2) - 1
    rivals, fractions = [], []
    for shift in range(1, n_rivals + 1):
        rivals.append((problem.goal.labels + shift) % (n_rivals + 1))
        pairs = problem if problem.goal.targeted else problem.against(rivals[-1])
        before, gradient = pairs.slope(problem.ball.centre, margin_loss)
        points = problem.ball.furthest(gradient)
        after = problem.victim.logits(points)
        best.offer(points, problem.goal.margin(after))
        # On a periodic loss the step may overshoot, so what the gradient promised counts too.
        lead = margin_loss(before, pairs.goal)
        promised = (gradient * (points - problem.ball.centre)).sum(1)
        fractions.append(promised.fmax(margin_loss(after, pairs.goal) - lead) / lead.abs())
    if problem.goal.targeted:
        return problem.indices, problem
    ranks = torch.stack(fractions).nan_to_num(0).topk(min(count, n_rivals), dim=0).indices
    rows = problem.indices.repeat(len(ranks))
    return rows, problem[rows].against(torch.stack(rivals).gather(0, ranks).flatten())
