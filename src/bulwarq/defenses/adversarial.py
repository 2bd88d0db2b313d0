"""Training against an attack on the current weights."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from bulwarq.arguments.settings import check_fields
from bulwarq.attacks import ascend, frozen
from bulwarq.models.declaration import class_logits
from bulwarq.models.recipe import Schedule
from bulwarq.threats import Threat, check_threat
from bulwarq.training.objective import Objective, check_progress


@dataclass(frozen=True)
class _AgainstAttack(Objective):
    threat: Threat
    _: KW_ONLY
    steps: PositiveInt = 3
    ramp: Annotated[float, Field(ge=0, le=1)] = 0.1

    def __post_init__(self) -> None:
        check_threat(self.threat)
        check_fields(self)

    def prepare(self, model: nn.Module, schedule: Schedule) -> Schedule:
        return schedule.model_copy(update={"epochs": 2 * schedule.epochs})

    def check(self, model: nn.Module, x: Tensor) -> None:
        self.threat.for_model(model, x)

    def _attack(
        self, model: nn.Module, x: Tensor, loss: Callable[[Tensor], Tensor], progress: float
    ) -> Tensor:
        check_progress(progress)
        eps = self.threat.eps * (min(1, progress / self.ramp) if self.ramp else 1)
        threat = self.threat.with_eps(eps).for_model(model, x)
        step_size = eps * min(1.25, 2 / self.steps)
        return ascend(model, x, threat, loss, steps=self.steps, step_size=step_size)


@dataclass(frozen=True)
class Adversarial(_AgainstAttack):
    """Cross-entropy on inputs that PGD finds afresh for each batch (Madry et al., arXiv:1706.06083).

    The attack takes `steps` steps from a random start. Its eps grows from zero over the first `ramp`
    of training.
    """

    name = "adversarial"

    def __call__(self, model: nn.Module, x: Tensor, y: Tensor, progress: float = 1.0) -> Tensor:
        worst = self._attack(model, x, lambda logits: logits * _odds_slope(logits.detach(), y), progress)
        return super().__call__(model, worst, y)


@dataclass(frozen=True, kw_only=True)
class Trades(_AgainstAttack):
    """Clean cross-entropy, plus `beta` times how far an attack moves the predicted distribution.

    From Zhang et al., arXiv:1901.08573. A larger `beta` gives up clean accuracy for robustness. Unlike
    theirs, the attack starts anywhere in the threat, since the divergence has no gradient at the input.
    """

    name = "trades"
    beta: NonNegativeFloat = 6.0

    def __call__(self, model: nn.Module, x: Tensor, y: Tensor, progress: float = 1.0) -> Tensor:
        with frozen(model), torch.no_grad():
            anchor = class_logits(model, x)
        worst = self._attack(model, x, lambda logits: _divergence(anchor, logits), progress)
        clean, attacked = class_logits(model, torch.cat([x, worst])).chunk(2)
        return F.cross_entropy(clean, y) + self.beta * _divergence(clean, attacked).mean()


def _odds_slope(logits: Tensor, y: Tensor) -> Tensor:
    """Return the gradient of `cross_entropy_loss`. Through autograd it costs as much as a small circuit."""
    rivals = logits.scatter(1, y[:, None], -math.inf)
    return (rivals - rivals.logsumexp(1, keepdim=True)).exp().scatter(1, y[:, None], -1)


def _divergence(clean: Tensor, attacked: Tensor) -> Tensor:
    return F.kl_div(attacked.log_softmax(1), clean.log_softmax(1), reduction="none", log_target=True).sum(1)
