"""Importing a model whose inputs are states.

The tracer follows real numbers, so it is given a real state. A program that only places its input in a
circuit's start state then runs on complex rows as it stands, and is checked against its source on those.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bulwarq.errors import UnsupportedError
from bulwarq.program.listing import CONSTANTS, INPUT, Listing
from bulwarq.program.operations import CIRCUIT
from bulwarq.program.tracer import PLACE_BITS, Tracer

_ONLY_PREPARED = (
    "A model of states must prepare each input whole, as the start of one circuit. This one does more with "
    "its amplitudes."
)


class StateTracer(Tracer):
    """Leaves out what changes no state: a cast to complex numbers, and a division by the norm."""

    def __init__(self, sample: Tensor, weights: dict[str, Tensor], rows: Tensor) -> None:
        super().__init__(sample, weights)
        self.rows_are_real = not rows.imag.any()

    def apply(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if not args or not self._is_whole_input(args[0]):
            return super().apply(func, args, kwargs)
        if func.__name__ == "_to_copy.default" and kwargs.get("dtype", torch.float32).is_complex:
            kwargs = kwargs | {"dtype": kwargs["dtype"].to_real()}
        elif func.__name__ == "linalg_vector_norm.default" and (*args, 2)[1] == 2:
            if (norm := func(*args, **kwargs)).numel() == 1:
                return torch.ones_like(norm)
        elif func.__name__ == "div.Tensor" and self._is_one(args[1]):
            self._write(result := func(*args), self.tags(args[0]).expand(result.shape))
            return result
        return super().apply(func, args, kwargs)

    def _is_one(self, thing: Any) -> bool:
        return not self.follows(thing) and bool((torch.as_tensor(thing) == 1).all())

    def _is_whole_input(self, thing: Any) -> bool:
        if not isinstance(thing, Tensor) or not self.follows(thing) or self._is_complex(thing):
            return False
        tags = self.tags(thing).flatten().sort().values
        return tags.equal((INPUT << PLACE_BITS) + torch.arange(self.n_inputs))


def real_state(state: Tensor) -> Tensor:
    return F.normalize(state.abs(), dim=-1)


def check_only_prepared(listing: Listing) -> None:
    """Refuse a program in which the input goes anywhere but straight into the start of its one circuit."""
    runs = [step for step in listing.steps if step.operation == CIRCUIT]
    others = [listing.result] + [
        operand
        for step in listing.steps
        for name, operand in step.operands.items()
        if (step.operation, name) != (CIRCUIT, "state")
    ]

    def read_by(operands: list[int]) -> set[int]:
        return {part.value for operand in operands for part in listing.operands[operand].parts}

    if len(runs) != 1 or "state" not in runs[0].operands or INPUT in read_by(others):
        raise UnsupportedError(_ONLY_PREPARED)
    if read_by([runs[0].operands["state"]]) - {CONSTANTS} != {INPUT}:
        raise UnsupportedError(_ONLY_PREPARED)


def check_prepared_whole(start: Callable[[Tensor], Any], n_amplitudes: int, like: Tensor) -> None:
    """Refuse a `start` that drops or repeats an amplitude, or pads with anything but zero."""
    marks = 1j * torch.arange(1, n_amplitudes + 1).to(like)
    placed = start(marks[None])[0]
    if placed.real.any() or not placed.imag[placed != 0].sort().values.equal(marks.imag):
        raise UnsupportedError(_ONLY_PREPARED)
