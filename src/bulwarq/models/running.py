"""Where a model runs, and how it does on test rows."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from bulwarq.backends import Backend
from bulwarq.data import Dataset
from bulwarq.models.base import Classifier, loss_logits

ROWS_A_CALL = 4096


class Score(NamedTuple):
    """The share of rows that are right, and the mean cross-entropy."""

    accuracy: float
    loss: float


def backends_of(model: nn.Module) -> list[Backend]:
    """Return every backend that `model` runs a circuit on."""
    found: Iterable[Any] = (getattr(part, "backend", None) for part in model.modules())
    return [backend for backend in found if hasattr(backend, "expectations")]


@torch.no_grad()
def score(model: Classifier, data: Dataset) -> Score:
    """Run the model once on the test rows, with no attack."""
    logits = loss_logits(torch.cat([model(x).cpu() for x in data.x_test.split(ROWS_A_CALL)]))
    right = logits.argmax(1) == data.y_test
    return Score(right.double().mean().item(), F.cross_entropy(logits, data.y_test).item())
