"""FGSM (Goodfellow et al., arXiv:1412.6572) and PGD (Madry et al., arXiv:1706.06083)."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from bulwarq.arguments.states import real_rows, shaped_like
from bulwarq.attacks.base import Attack
from bulwarq.attacks.judge import Lowest
from bulwarq.attacks.problem import LOSSES, LossName, Problem
from bulwarq.errors import UnsupportedError
from bulwarq.models.declaration import outputs_of
from bulwarq.models.model_state import Model, frozen
from bulwarq.threats import Threat


class FGSM(Attack):
    """One step, to the point that would be worst if the loss were linear."""

    loss: LossName = "cross-entropy"

    def propose(self, problem: Problem) -> Tensor:
        return problem.ball.furthest(problem.slope(problem.ball.centre, LOSSES[self.loss])[1])


class PGD(Attack):
    """Steps of a fixed size, by default 2.5 eps / steps, keeping the worst point on the way.

    The first run starts at the input unless `random_start`, and `restarts` more start at random.
    `momentum` is the decay of the sum of past gradients (Dong et al., arXiv:1710.06081).
    """

    steps: PositiveInt = 40
    step_size: PositiveFloat | None = None
    restarts: NonNegativeInt = 0
    momentum: float = Field(default=0, ge=0, le=1)
    random_start: bool = False
    loss: LossName = "cross-entropy"

    def propose(self, problem: Problem) -> Tensor:
        ball, best = problem.ball, Lowest(problem.ball.centre)
        size = self.step_size or 2.5 * ball.radius / self.steps
        for run in range(1 + self.restarts):
            points = ball.sample(problem.generator) if run or self.random_start else ball.centre
            velocity = torch.zeros_like(points)
            for step in range(self.steps):
                margin, gradient = self._measure(problem, points)
                if step:
                    best.offer(points, margin)
                if self.momentum:
                    gradient = velocity = self.momentum * velocity + F.normalize(gradient, p=1, eps=1e-30)
                points = ball.step(points, gradient, size)
            best.offer(points, problem.margin(points))
        return best.points

    def _measure(self, problem: Problem, points: Tensor) -> tuple[Tensor, Tensor]:
        """Return the margin and the gradient to follow."""
        logits, gradient = problem.slope(points, LOSSES[self.loss])
        return problem.goal.margin(logits), gradient


def ascend(
    model: Model, x: Tensor, threat: Threat, loss: Callable[[Tensor], Tensor], *, steps: int, step_size: float
) -> Tensor:
    """PGD for training loops: raise `loss` of the logits, and return the last points, shaped like `x`.

    Nothing is checked or judged. `threat` comes from `for_model`. The start is drawn from torch's
    global generator. The model runs in eval mode, and its weights get no gradient.
    """
    ball = threat.around(real_rows(x.detach()))
    points = ball.sample()
    with frozen(model):
        outputs = outputs_of(model, x)
        for _ in range(steps):
            leaf = points.detach().requires_grad_()
            total = loss(outputs.logits(model(shaped_like(leaf, x)))).sum()
            if not total.requires_grad:
                raise UnsupportedError(
                    "The model gives no gradient for its input, which this defence needs. Use GaussianNoise."
                )
            (gradient,) = torch.autograd.grad(total, leaf)
            points = ball.step(points, gradient.nan_to_num(0, 0, 0), step_size)
    return shaped_like(points, x)
