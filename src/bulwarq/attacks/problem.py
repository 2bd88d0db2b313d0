"""What an attack is asked to do: the model, the reach and the goal, kept apart."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Literal, Self

import torch
from torch import Tensor

from bulwarq.arguments.tensors import ArrayLike, as_labels, as_tensor
from bulwarq.attacks.victim import Victim
from bulwarq.threats import Threat, check_threat
from bulwarq.threats.balls import Ball

_VALUES_PER_BLOCK = 2**18


@dataclass(frozen=True, eq=False)
class Goal:
    """Any class but `labels`, or, if targeted, exactly `labels`. A `rival` narrows the margin loss to it."""

    labels: Tensor
    targeted: bool = False
    rival: Tensor | None = None

    def __getitem__(self, rows: Tensor | slice) -> "Goal":
        return Goal(self.labels[rows], self.targeted, None if self.rival is None else self.rival[rows])

    def margin(self, logits: Tensor) -> Tensor:
        """Return how far each row is from the goal: below zero just where argmax reaches it."""
        reached = (logits.argmax(1) == self.labels) == self.targeted
        margin = -margin_loss(logits, Goal(self.labels, self.targeted))
        margin = torch.where(reached, margin.clamp(max=-torch.finfo(margin.dtype).tiny), margin)
        return margin.nan_to_num(math.inf, math.inf)  # no answer is no evidence


Loss = Callable[[Tensor, Goal], Tensor]  # one value per row, which an attack raises


def margin_loss(logits: Tensor, goal: Goal) -> Tensor:
    """The rival's logit less the label's, with the sign reversed for a target."""
    labels = goal.labels[:, None]
    if goal.rival is None:
        other = logits.scatter(1, labels, -math.inf).max(1, keepdim=True).values
    else:
        other = logits.gather(1, goal.rival[:, None])
    lead = (other - logits.gather(1, labels))[:, 0]
    return -lead if goal.targeted else lead


def cross_entropy_loss(logits: Tensor, goal: Goal) -> Tensor:
    """The log odds against the label. They rise with cross-entropy, but their gradient never underflows."""
    labels = goal.labels[:, None]
    odds = logits.scatter(1, labels, -math.inf).logsumexp(1) - logits.gather(1, labels)[:, 0]
    return -odds if goal.targeted else odds


LossName = Literal["cross-entropy", "margin"]
LOSSES: dict[LossName, Loss] = {"cross-entropy": cross_entropy_loss, "margin": margin_loss}


@dataclass(frozen=True, eq=False)
class Problem:
    """A search may leave a row once its margin is below `enough`."""

    victim: Victim
    ball: Ball
    goal: Goal
    generator: torch.Generator
    enough: float = -math.inf

    @classmethod
    def of(
        cls, victim: Victim, y: ArrayLike, threat: Threat, *, target: ArrayLike = None, seed: int = 0
    ) -> Self:
        """Check a user's arguments, and pose the problem for the victim's batch."""
        check_threat(threat)
        rows = victim.rows
        labels = as_labels(y, len(rows), victim.n_classes)
        victim.check_threshold(labels)
        if target is not None:
            target = as_tensor(target, "target")
            target = target if target.ndim else target.expand(len(rows))
            labels = as_labels(target, len(rows), victim.n_classes, "target")
        ball = victim.facing(threat).around(rows)
        goal = Goal(labels.to(rows.device, copy=True), target is not None)
        return cls(victim, ball, goal, torch.Generator().manual_seed(int(seed)))

    def __len__(self) -> int:
        return len(self.goal.labels)

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return replace(self, ball=self.ball[rows], goal=self.goal[rows])

    @property
    def indices(self) -> Tensor:
        return torch.arange(len(self), device=self.goal.labels.device)

    def blocks(self, rows: Tensor) -> Iterator[Tensor]:
        """Split row numbers so that a search's memory does not grow with the data set."""
        if len(rows):
            yield from rows.split(min(max(_VALUES_PER_BLOCK // self.ball.centre.shape[1], 1), 2048))

    def against(self, rival: Tensor | None) -> Self:
        return replace(self, goal=replace(self.goal, rival=rival))

    def resized(self, radius: Tensor) -> Self:
        return replace(self, ball=self.ball.resized(radius))

    def frugal(self) -> Self:
        """Let searches leave a row as soon as it is broken beyond doubt."""
        return replace(self, enough=-self.victim.tolerance)

    def margin(self, points: Tensor) -> Tensor:
        return self.goal.margin(self.victim.logits(points))

    def slope(self, points: Tensor, loss: Loss) -> tuple[Tensor, Tensor]:
        """Return the logits and the gradient of `loss`, with zero for any part that is not finite."""
        logits, gradient = self.victim.gradient(points, lambda logits, rows: loss(logits, self.goal[rows]))
        return logits, gradient.nan_to_num(0, 0, 0)

    def uniform(self, *shape: int) -> Tensor:
        """Draw from [0, 1) on the CPU, so that a seed means the same on every device."""
        return torch.rand(shape, generator=self.generator).to(self.ball.centre)
