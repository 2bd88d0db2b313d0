"""Where a model runs, and how it does on test rows."""

from typing import NamedTuple

import torch
import torch.nn.functional as F

from bulwarq.backends import Backend
from bulwarq.data import Dataset
from bulwarq.models.base import Classifier
from bulwarq.models.borrowing import hosts_of
from bulwarq.models.outputs import loss_logits

ROWS_A_CALL = 4096


class Score(NamedTuple):
    """The share of rows that are right, and the mean cross-entropy."""

    accuracy: float
    loss: float


def backends_of(model: object) -> list[Backend]:
    """Return every backend that `model` runs a circuit on."""
    return [part.backend for part in hosts_of(model)]


@torch.no_grad()
def score(model: Classifier, data: Dataset) -> Score:
    """Run the model once on the test rows, with no attack."""
    logits = loss_logits(torch.cat([model(x).cpu() for x in data.x_test.split(ROWS_A_CALL)]))
    right = logits.argmax(1) == data.y_test
    return Score(right.double().mean().item(), F.cross_entropy(logits, data.y_test).item())
