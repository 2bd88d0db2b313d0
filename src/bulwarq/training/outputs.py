"""Having training read a module's output as attacks and proofs do."""

from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from bulwarq.attacks import examined
from bulwarq.errors import InputError
from bulwarq.models.base import Classifier
from bulwarq.models.borrowing import evaluating, parts_of
from bulwarq.models.outputs import both_probabilities, class_logits, leaves_0_to_1

PROBED_ROWS = 64
# Whether a module gives a lone probability, and its layers then. Probing every batch would cost a run.
_probed: WeakKeyDictionary[nn.Module, tuple[bool, list[type]]] = WeakKeyDictionary()


def probe(model: nn.Module, x: Tensor, n_classes: int | None = None) -> None:
    """Refuse outputs that do not fit the classes, and note if there is just one, the chance of class 1."""
    try:
        with evaluating(model), torch.no_grad():
            output = model(x[:2])
    except RuntimeError as error:
        raise InputError(f"The model fails on a batch of shape {tuple(x[:2].shape)}: {error}") from error
    n_rows = len(x[:2])
    if not isinstance(output, Tensor) or (n_classes and class_logits(output).shape != (n_rows, n_classes)):
        found = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
        classes = f", but the data has {n_classes} classes" if n_classes else ""
        raise InputError(
            f"For {n_rows} rows the model returns {found}{classes}. "
            "Return one logit a class, or for two classes a single logit or probability."
        )
    lone = output.shape[1:].numel() == 1 and bool(output.isfinite().all()) and not leaves_0_to_1(output)
    if lone:
        with examined(model, x[:PROBED_ROWS]) as victim:
            lone = victim.probabilities
    _probed[model] = lone, _layers(model)


@contextmanager
def with_both_probabilities(model: nn.Module, x: Tensor) -> Iterator[None]:
    """Have a model with a lone probability give both, since a loss would take the one for a logit.

    A new model's logit may only happen to lie in [0, 1]. Once training moves it out, it is left alone.
    """

    def complete(_: nn.Module, __: object, output: Tensor) -> Tensor:
        if leaves_0_to_1(output):
            _probed[model] = False, _layers(model)
        return both_probabilities(output.clamp(0, 1)) if _probed[model][0] else output

    if _gives_lone_probability(model, x):
        with nn.Module.register_forward_hook(model, complete):  # a scripted module disowns the method
            yield
    else:
        yield


def _gives_lone_probability(model: nn.Module, x: Tensor) -> bool:
    if isinstance(model, Classifier) or not isinstance(model, nn.Module):
        return False  # an import has widened it already, and a run could cost shots
    if model not in _probed or _probed[model][1] != _layers(model):
        probe(model, x)
    return _probed[model][0]


def _layers(model: nn.Module) -> list[type]:
    return [type(part) for part in parts_of(model)]
