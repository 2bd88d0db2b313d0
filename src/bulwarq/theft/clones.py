"""Copying a model through its prediction service, which no split prevents."""

import time
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bulwarq.errors import UnsupportedError
from bulwarq.models.declaration import class_logits, declaration_of
from bulwarq.models.model_state import evaluating, shots_from_torch
from bulwarq.results.theft import ClonePoint, CloningCurve
from bulwarq.split.kernel_head import gaussian_kernel
from bulwarq.theft.draws import Draws
from bulwarq.theft.learners import standardised

_RIDGE = 0.03
_ROWS_IN_ALL = 1000  # short lists of queries are drawn several times, to steady the curve
_SLOW_BATCH = 8
_MOST_SECONDS = 120  # for all the queries to a model that could not be traced


def served_answers(model: nn.Module, x: Tensor) -> Tensor:
    """Ask the model itself about each row once, and return its logits."""
    slow, began, answers = declaration_of(model).untraced, time.monotonic(), []
    batches = x.split(_SLOW_BATCH if slow else len(x))
    with evaluating(model), shots_from_torch(model):
        for done, batch in enumerate(batches):
            spent = time.monotonic() - began
            # The first batches may include compiling, so they alone do not decide.
            if done > 1 and spent > _MOST_SECONDS * max(0.1, done / len(batches)):
                raise UnsupportedError(
                    f"This model could not be traced, so it can only be cloned, and {len(x):,} queries would "
                    f"take it more than {_MOST_SECONDS} seconds. Audit it on fewer rows."
                )
            answers.append(class_logits(model, batch).cpu().float())
    return torch.cat(answers)


def cloning_curves(
    inputs: Tensor, logits: Tensor, draws: Draws, queries: Sequence[int]
) -> tuple[CloningCurve, ...]:
    """Fit kernel ridge regression to the answers for pool rows, and score it on the test rows."""
    inputs, predicted = standardised(inputs), logits.argmax(1)
    kernel = gaussian_kernel(inputs * 0.7, inputs[: draws.n_pool] * 0.7)
    # Probabilities give the logits back. The floor keeps very unlikely classes from swamping the fit.
    answers = torch.cat([F.one_hot(predicted, draws.n_classes), logits.log_softmax(1).clamp_min(-6)], 1)
    labels: list[ClonePoint] = []
    probabilities: list[ClonePoint] = []
    for count in sorted({min(count, draws.n_pool) for count in queries}):
        repeats = max(1, min(draws.n_draws, _ROWS_IN_ALL // count))
        asked = torch.rand(repeats, draws.n_pool).argsort(1)[:, :count]
        prior = answers[asked].mean(1, keepdim=True)
        gram = kernel[asked[:, :, None], asked[:, None]] + _RIDGE * torch.eye(count)
        scores = kernel[draws.n_pool :].T[asked].mT @ torch.linalg.solve(gram, answers[asked] - prior) + prior
        for points, own in zip((labels, probabilities), scores.chunk(2, 2), strict=True):
            accuracy, agreement = (
                float((own.argmax(2) == truth[draws.n_pool :]).double().mean())
                for truth in (draws.y, predicted)
            )
            points.append(ClonePoint(queries=count, accuracy=accuracy, agreement=agreement))
    return (
        CloningCurve(answers="labels", points=tuple(labels)),
        CloningCurve(answers="probabilities", points=tuple(probabilities)),
    )
