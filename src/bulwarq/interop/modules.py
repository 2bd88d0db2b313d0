"""A torch module as a source, whichever libraries run its circuits."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from bulwarq.interop.sources import Source
from bulwarq.models.declaration import declaration_of
from bulwarq.models.model_state import evaluating
from bulwarq.program.tracer import Tracer


class Circuits(Protocol):
    """Takes over the calls that run one library's circuits."""

    shots: int | None  # the fewest that any circuit has asked for so far

    def traced(self, tracer: Tracer) -> AbstractContextManager[Any]:
        """Send them to the tracer inside the block."""

    def exact(self) -> AbstractContextManager[Any]:
        """Run them on the library's exact simulator inside the block."""

    def follows_input_type(self, part: nn.Module) -> bool:
        """Say whether this layer casts its weights to the precision of its input."""


def module_source(module: nn.Module, libraries: Sequence[Circuits], n_inputs: int | None = None) -> Source:
    """Describe a module in eval mode. Its frozen weights become constants."""
    weights = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}

    def run(x: Tensor, context: Callable[[Circuits], AbstractContextManager[Any]]) -> Any:
        with evaluating(module), ExitStack() as stack:
            for library in libraries:
                stack.enter_context(context(library))
            return module(x)

    @torch.no_grad()
    def write_back(new: Mapping[str, Tensor]) -> None:
        for name, weight in weights.items():
            weight.copy_(new[name])

    typed = [part for part in module.modules() if not any(c.follows_input_type(part) for c in libraries)]
    return Source(
        type(module).__name__,
        traced=lambda x, tracer: run(x, lambda library: library.traced(tracer)),
        exact=lambda x: run(x, lambda library: library.exact()),
        weights=dict(weights),
        write_back=write_back,
        dtype=next((weight.dtype for part in typed for weight in part.parameters(False)), None),
        n_inputs=n_inputs,
        outputs=declaration_of(module).outputs,
        shots=lambda: min((library.shots for library in libraries if library.shots), default=None),
    )
