"""Where a model runs, and how it does on test rows."""

from statistics import fmean
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from bulwarq.backends import Backend
from bulwarq.data import Dataset
from bulwarq.errors import InputError
from bulwarq.models.base import Classifier
from bulwarq.models.borrowing import hosts_of
from bulwarq.models.outputs import loss_logits

ROWS_A_CALL = 4096


class Score(NamedTuple):
    """The fraction of rows that are right, the mean cross-entropy, and the accuracy on each class present."""

    accuracy: float
    loss: float
    per_class: dict[int, float]

    @property
    def balanced_accuracy(self) -> float:
        """The mean over classes, in which a rare class counts as much as any other."""
        return fmean(self.per_class.values())

    @property
    def worst_class(self) -> int:
        return min(self.per_class, key=self.per_class.__getitem__)


def class_accuracies(right: Tensor, labels: Tensor) -> dict[int, float]:
    """Return the fraction of rows that are `right` in each class that has rows."""
    return {label: right[labels == label].double().mean().item() for label in labels.unique().tolist()}


def backends_of(model: object) -> list[Backend]:
    """Return every backend that `model` runs a circuit on."""
    return [part.backend for part in hosts_of(model)]


def device_named(name: str | torch.device | None) -> torch.device | None:
    """Return the torch device named, once it has shown that it works."""
    if name is None:
        return None
    try:
        torch.ones(1, device=name).item()
    except (RuntimeError, TypeError, AssertionError, ImportError) as error:  # it varies with the build
        cause = str(error).partition("\n")[0].partition(". ")[0]
        raise InputError(f"torch cannot use the device {name!r} ({cause}). Name another, or none.") from error
    return torch.device(name)


@torch.no_grad()
def score(model: Classifier, data: Dataset) -> Score:
    """Run the model once on the test rows, with no attack."""
    logits = loss_logits(torch.cat([model(x).cpu() for x in data.x_test.split(ROWS_A_CALL)]))
    right = logits.argmax(1) == data.y_test
    loss = F.cross_entropy(logits, data.y_test).item()
    return Score(right.double().mean().item(), loss, class_accuracies(right, data.y_test))
