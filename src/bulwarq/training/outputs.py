"""What a module's output means, which training must read as attacks and proofs do."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from bulwarq.attacks import examined
from bulwarq.errors import InputError
from bulwarq.models.base import Classifier
from bulwarq.models.borrowing import evaluating
from bulwarq.models.outputs import both_probabilities, class_logits

_PROBED_ROWS = 64


def gives_lone_probability(model: nn.Module, x: Tensor, n_classes: int, like: Tensor) -> bool:
    """Refuse outputs that do not fit the classes, and say if there is just one, the chance of class 1."""
    if isinstance(model, Classifier):
        return False  # an import has widened it already, and a run could cost shots
    output = _first_output(model, x[:2].to(like), n_classes)
    if output.shape[1:].numel() > 1 or not _within_0_and_1(output):
        return False
    with examined(model, x[:_PROBED_ROWS]) as victim:
        return victim.probabilities


@contextmanager
def with_both_probabilities(model: nn.Module) -> Iterator[None]:
    """Have the model give both classes' chances, since a loss would take a lone one for a logit.

    A new model's logit may only happen to lie in [0, 1]. Once training moves it out, it is left alone.
    """

    def complete(_: nn.Module, __: object, output: Tensor) -> Tensor:
        if _within_0_and_1(output):
            return both_probabilities(output.clamp(0, 1))
        hook.remove()
        return output

    with model.register_forward_hook(complete) as hook:
        yield


def _within_0_and_1(output: Tensor) -> bool:
    return bool(((output - 0.5).abs() <= 0.5 + 1e-5).all())


def _first_output(model: nn.Module, x: Tensor, n_classes: int) -> Tensor:
    try:
        with evaluating(model), torch.no_grad():
            output = model(x)
    except RuntimeError as error:
        raise InputError(f"The model fails on a batch of shape {tuple(x.shape)}: {error}") from error
    if not isinstance(output, Tensor) or class_logits(output).shape != (len(x), n_classes):
        found = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
        raise InputError(
            f"For {len(x)} rows the model returns {found}, but the data has {n_classes} classes. "
            "Return one logit a class, or for two classes a single logit or probability."
        )
    return output
