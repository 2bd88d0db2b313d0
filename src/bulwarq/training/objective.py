"""What training minimises."""

from abc import ABC, abstractmethod
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bulwarq.errors import InputError
from bulwarq.models.declaration import class_logits
from bulwarq.models.recipe import Schedule, StoredDefense


class Objective:
    """Plain cross-entropy. A defence is a subclass, and works as a loss in any training loop.

    `a + b` is the mean of the two losses. A `Penalty` is added to that mean instead.
    """

    name: ClassVar[str]  # of a built-in defence, on the command line and in files

    def __call__(self, model: nn.Module, x: Tensor, y: Tensor, progress: float = 1.0) -> Tensor:
        """Return the loss of a batch. `progress` is the fraction of training done, for schedules."""
        return F.cross_entropy(class_logits(model, x), y)

    def prepare(self, model: nn.Module, schedule: Schedule) -> Schedule:
        """Refuse a model that this objective cannot train, and adapt the model's default schedule."""
        return schedule

    def check(self, model: nn.Module, x: Tensor) -> None:
        """Refuse training rows that this objective cannot use."""

    def start(self, model: nn.Module, x: Tensor) -> None:
        """Adjust the model to the training rows, once all checks have passed and before the first step."""

    def finish(self, model: nn.Module, x: Tensor, y: Tensor) -> None:
        """Adjust the model to the training rows after the last step."""

    def track(self, model: nn.Module) -> dict[str, float]:
        """Return figures to record after each epoch."""
        return {}

    def stored(self) -> tuple[StoredDefense, ...] | None:
        """Describe this for a model's recipe, or return None if it is code of the user's own."""
        name = vars(type(self)).get("name")  # a subclass does not inherit it, as it may do anything
        return None if name is None else (StoredDefense.of(name, vars(self)),)

    def __add__(self, other: "Objective") -> "Objective":
        return Combined(self, other) if isinstance(other, Objective) else NotImplemented


def check_defense(defense: object) -> None:
    """Refuse a name, a class or anything else in place of a defence or None."""
    if not isinstance(defense, Objective | None):
        raise InputError(f"defense is {defense!r:.60}. Give one of bulwarq.defenses, or several joined by +.")


def check_progress(progress: float) -> None:
    """Refuse a step or epoch number, which would run a schedule far past its end."""
    if not 0 <= progress <= 1:
        raise InputError(f"progress is {progress}, but must be the fraction of training done, from 0 to 1.")


class Penalty(Objective, ABC):
    """A cost on the weights. Alone, it is added to plain cross-entropy."""

    @abstractmethod
    def penalty(self, model: nn.Module) -> Tensor:
        """Return the cost, without any loss on data."""

    def __call__(self, model: nn.Module, x: Tensor, y: Tensor, progress: float = 1.0) -> Tensor:
        return super().__call__(model, x, y, progress) + self.penalty(model)


class Combined(Objective):
    """The mean of its parts' losses, plus its parts' penalties."""

    def __init__(self, *parts: Objective) -> None:
        self.parts: tuple[Objective, ...] = tuple(
            inner for part in parts for inner in (part.parts if isinstance(part, Combined) else [part])
        )

    def __call__(self, model: nn.Module, x: Tensor, y: Tensor, progress: float = 1.0) -> Tensor:
        losses = [part for part in self.parts if not isinstance(part, Penalty)] or [Objective()]
        mean = torch.stack([loss(model, x, y, progress) for loss in losses]).mean()
        return sum((part.penalty(model) for part in self.parts if isinstance(part, Penalty)), mean)

    def prepare(self, model: nn.Module, schedule: Schedule) -> Schedule:
        # Each part adapts the model's own schedule, and the most careful wish wins, whatever the order.
        wishes = [wish for part in self.parts if (wish := part.prepare(model, schedule)) != schedule] or [
            schedule
        ]
        return Schedule(
            epochs=max(wish.epochs for wish in wishes),
            batch_size=min(wish.batch_size for wish in wishes),
            learning_rate=min(wish.learning_rate for wish in wishes),
        )

    def check(self, model: nn.Module, x: Tensor) -> None:
        for part in self.parts:
            part.check(model, x)

    def start(self, model: nn.Module, x: Tensor) -> None:
        for part in self.parts:
            part.start(model, x)

    def finish(self, model: nn.Module, x: Tensor, y: Tensor) -> None:
        for part in self.parts:
            part.finish(model, x, y)

    def track(self, model: nn.Module) -> dict[str, float]:
        return {name: value for part in self.parts for name, value in part.track(model).items()}

    def stored(self) -> tuple[StoredDefense, ...] | None:
        parts = [part.stored() for part in self.parts]
        return None if None in parts else tuple(one for part in parts for one in part or ())

    def __repr__(self) -> str:
        return " + ".join(map(repr, self.parts))
