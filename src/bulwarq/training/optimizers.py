"""The default optimiser, and what `train` needs of any other."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim.adam import adam as adam_step

from bulwarq.errors import InputError


class Optimizer(Protocol):
    """What `train` needs of an optimiser. Every `torch.optim.Optimizer` is one."""

    @property
    def param_groups(self) -> list[dict[str, Any]]: ...

    def step(self) -> object: ...


MakeOptimizers = Callable[[nn.Module, float], Sequence[Optimizer]]


class Adam:
    """torch's Adam through its functional form.

    `torch.optim.Adam` takes the same steps, but imports torch's compiler when first built, which takes
    longer than training a small model.
    """

    def __init__(self, weights: Iterable[Tensor], learning_rate: float) -> None:
        trained = [weight for weight in weights if weight.requires_grad]
        self.param_groups: list[dict[str, Any]] = [{"params": trained, "lr": learning_rate}]
        self._fused = all(w.is_floating_point() and (w.is_cpu or w.is_cuda) for w in trained)
        self._state = [
            (
                weight,
                torch.zeros_like(weight),
                torch.zeros_like(weight),
                torch.zeros((), dtype=torch.float32, device=weight.device if self._fused else "cpu"),
            )
            for weight in trained
        ]

    @torch.no_grad()
    def step(self) -> None:
        live = [(weight, weight.grad, *rest) for weight, *rest in self._state if weight.grad is not None]
        weights, gradients, means, squares, counts = ([row[i] for row in live] for i in range(5))
        adam_step(
            weights,
            gradients,
            means,
            squares,
            [],
            counts,
            fused=self._fused,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=self.param_groups[0]["lr"],
            weight_decay=0,
            eps=1e-8,
            maximize=False,
        )


def adam(model: nn.Module, learning_rate: float) -> list[Optimizer]:
    """Return one Adam over all weights."""
    return [Adam(model.parameters(), learning_rate)]


def made_by(make: MakeOptimizers, model: nn.Module, learning_rate: float) -> Sequence[Optimizer]:
    """Call a user's `optimizers`, refusing an optimiser or its class in place of the function."""
    made = make(model, learning_rate) if callable(make) and not isinstance(make, type) else None
    if not (isinstance(made, Sequence) and made and all(hasattr(each, "param_groups") for each in made)):
        raise InputError(
            f"optimizers is a {type(make).__name__} that makes no list of optimisers. Give a function such "
            "as lambda model, rate: [torch.optim.SGD(model.parameters(), rate)]."
        )
    return made
