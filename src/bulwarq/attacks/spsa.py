"""SPSA (Uesato et al., arXiv:1802.05666): PGD on gradients estimated from the model's outputs alone."""

from collections.abc import Callable
from dataclasses import replace

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from bulwarq.attacks.pgd import PGD
from bulwarq.attacks.problem import LOSSES, LossName, Problem


class SPSA(PGD):
    """Each step asks about `samples` pairs of opposite points, `smoothing` times eps away.

    Probes that far apart see over a staircase or a ripple that hides the slope from autograd. Steps use
    momentum where the paper uses Adam.
    """

    samples: PositiveInt = 32
    smoothing: PositiveFloat = 0.5
    momentum: float = Field(default=0.9, ge=0, le=1)
    loss: LossName = "margin"

    def _measure(self, problem: Problem, points: Tensor) -> tuple[Tensor, Tensor]:
        def loss(some: Problem, probes: Tensor) -> Tensor:
            return LOSSES[self.loss](some.victim.logits(probes), some.goal)

        near = problem.resized(self.smoothing * problem.ball.radius)
        return problem.margin(points), estimate_gradient(near, points, self.samples, loss)


def estimate_gradient(
    problem: Problem, points: Tensor, samples: int, response: Callable[[Problem, Tensor], Tensor]
) -> Tensor:
    """Return a multiple of the mean gradient of `response` within the problem's radius of `points`."""
    around = replace(problem, ball=problem.ball.moved_to(points))
    total = torch.zeros_like(points)
    for rows in problem.blocks(problem.indices.repeat(samples)):
        some = around[rows]
        signs = some.ball.oriented((problem.uniform(*some.ball.centre.shape) - 0.5).sign())
        ahead, behind = some.ball.probes(signs)
        change = (response(some, ahead) - response(some, behind)).nan_to_num(0, 0, 0)
        total.index_add_(0, rows, change[:, None] * signs)
    return (total / problem.ball.stretch).nan_to_num(0, 0, 0)
