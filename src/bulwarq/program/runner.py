"""Running a listing on batches. A value that depends on the input is [B, size], and any other is [size]."""

import math
from collections.abc import Container
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from bulwarq.backends import Backend, Simulator
from bulwarq.backends.outcomes import measured
from bulwarq.circuits import Circuit
from bulwarq.program.listing import CONSTANTS, FIRST_STEP, WEIGHTS, Instruction, Listing, Operand
from bulwarq.program.operations import CIRCUIT, LINEAR, OPERATIONS, is_pointwise, run_operation
from bulwarq.program.overlaps import Overlaps, takes_short_cuts

_CHUNK_NUMBERS = 2**20  # angles and amplitudes at once, where a sample runs a circuit many times


class _Reading(NamedTuple):
    """How to fetch an operand: a piece of each part's value, and then elements of the joined pieces."""

    pieces: list[slice | Tensor]
    order: Tensor | None


class Program(nn.Module):
    """Runs a listing. All weights lie in one flat parameter."""

    constants: Tensor

    def __init__(self, listing: Listing) -> None:
        super().__init__()
        self.listing = listing
        self.weight = nn.Parameter(torch.empty(listing.n_weights), requires_grad=listing.n_weights > 0)
        self.register_buffer("constants", torch.empty(listing.n_constants))
        self._readings = [_reading(operand) for operand in listing.operands]
        self._orders: dict[tuple[int, ...], list[int]] = {}
        self._chunk = max(1, _CHUNK_NUMBERS // width) if (width := _repeated_width(listing)) else None

    @cached_property
    def circuits(self) -> list[Circuit]:
        return [run.circuit() for run in self.listing.runs]

    @cached_property
    def _overlaps(self) -> dict[int, Overlaps | None]:
        steps = enumerate(self.listing.steps, FIRST_STEP)
        return {n: Overlaps.of(self.listing, step) for n, step in steps if step.operation == CIRCUIT}

    def evaluate(self, operand: int, given: dict[int, Tensor], backend: Backend | None = None) -> Tensor:
        """Return an operand as [B, size], given a batch of some values by their numbers."""
        # Only the simulator: a device must see a whole request, to hold it against its budget.
        if self._chunk and isinstance(backend, Simulator) and len(next(iter(given.values()))) > self._chunk:
            chunks = zip(*(batch.split(self._chunk) for batch in given.values()), strict=True)
            return torch.cat(
                [self.evaluate(operand, dict(zip(given, c, strict=True)), backend) for c in chunks]
            )
        values, rows = {WEIGHTS: self.weight, CONSTANTS: self.constants, **given}, next(iter(given.values()))
        n_rows, dtype = len(rows), values[WEIGHTS].dtype
        if (key := (operand, *given)) not in self._orders:
            self._orders[key] = self._needed(operand, given)
        for number in self._orders[key]:
            step = self.listing.steps[number - FIRST_STEP]
            if step.operation == CIRCUIT and takes_short_cuts(backend) and self._overlaps[number]:
                values[number] = self._overlaps[number].run(values, len(rows), backend)  # type: ignore[union-attr, arg-type]
                continue
            flat = {name: self._gather(source, values) for name, source in step.operands.items()}
            if step.operation == CIRCUIT:
                assert backend is not None
                values[number] = self._run_circuit(step, flat, rows, backend)
            else:
                values[number] = self._run_operator(step, flat, n_rows).to(dtype)
        result = self._gather(operand, values)
        return result.expand(len(rows), result.shape[-1])

    def _needed(self, operand: int, given: Container[int]) -> list[int]:
        """List the steps that an operand needs, in running order, by the numbers of their values."""
        operands, steps = self.listing.operands, self.listing.steps
        wanted, needed = {part.value for part in operands[operand].parts}, []
        for number in reversed(range(FIRST_STEP, FIRST_STEP + len(steps))):
            if number in wanted and number not in given:
                needed.append(number)
                for source in steps[number - FIRST_STEP].operands.values():
                    wanted.update(part.value for part in operands[source].parts)
        return needed[::-1]

    def _gather(self, number: int, values: dict[int, Tensor]) -> Tensor:
        operand, (picks, order) = self.listing.operands[number], self._readings[number]
        pieces = []
        for part, index in zip(operand.parts, picks, strict=True):
            piece = values[part.value]
            if isinstance(index, Tensor):
                piece = piece.index_select(-1, index.to(piece.device))
            elif index != slice(0, piece.shape[-1]):
                piece = piece[..., index]
            pieces.append(piece)
        if len(pieces) > 1:
            batch = max((piece.shape[:-1] for piece in pieces), key=len)
            pieces = [torch.cat([piece.expand(*batch, piece.shape[-1]) for piece in pieces], -1)]
        flat = pieces[0] if pieces else self.constants[:0]
        if order is not None:
            flat = flat.index_select(-1, order.to(flat.device))
        return flat if operand.dtype is None else flat.to(getattr(torch, operand.dtype))

    def _run_operator(self, step: Instruction, flat: dict[str, Tensor], n_rows: int) -> Tensor:
        def call(tensors: dict[str, Tensor]) -> Tensor:
            result = run_operation(step.operation, tensors | step.options)
            return result if step.output is None else result[step.output]  # type: ignore[no-any-return]

        if is_pointwise(step.operation):
            return call(flat)
        batched = {name for name, tensor in flat.items() if tensor.ndim == 2}
        shaped = {
            name: tensor.reshape((*tensor.shape[:-1], *self.listing.operands[step.operands[name]].shape))
            for name, tensor in flat.items()
        }
        if not batched:
            return call(shaped).reshape(step.size)
        if not n_rows:  # vmap takes no empty batch
            return self.weight.new_zeros(0, step.size)
        if (axes := _batch_axes(step, shaped)) is not None:  # vmap costs more than a small reduction
            step = step.model_copy(update={"options": step.options | {"dim": axes}})
        elif step.operation != LINEAR or batched != {"input"}:
            call = torch.vmap(call, ({name: 0 if name in batched else None for name in flat},))
        return call(shaped).reshape(n_rows, step.size)

    def _run_circuit(
        self, step: Instruction, flat: dict[str, Tensor], rows: Tensor, backend: Backend
    ) -> Tensor:
        run: Any = step.options["run"]
        circuit, observables = self.circuits[run], self.listing.runs[run].observables
        n_runs = step.size // len(observables)  # a sample may take several, such as one per image patch
        stacked = {
            name: tensor.expand(len(rows), tensor.shape[-1]).reshape(
                len(rows) * n_runs, tensor.shape[-1] // n_runs
            )
            for name, tensor in flat.items()
        }
        values = measured(backend, circuit, stacked["angles"], observables, state=stacked.get("state"))
        return values.reshape(len(rows), step.size)


def _batch_axes(step: Instruction, shaped: dict[str, Tensor]) -> int | tuple[int, ...] | None:
    """If the step works along named axes of one operand, return their numbers in a batch."""
    axes = step.options.get("dim")
    if step.operation not in OPERATIONS or shaped.keys() != {"self"} or shaped["self"].ndim < 2:
        return None
    if isinstance(axes, int):
        return axes + (axes >= 0)
    return tuple(axis + (axis >= 0) for axis in axes) if isinstance(axes, tuple) and axes else None


def _repeated_width(listing: Listing) -> int:
    """Return the most numbers that one sample gives to a circuit that it runs more than once."""
    widths = [
        sum(math.prod(listing.operands[operand].shape) for operand in step.operands.values())
        for step in listing.steps
        if step.operation == CIRCUIT and step.size > len(listing.runs[int(step.options["run"])].observables)  # type: ignore[arg-type]
    ]
    return max(widths, default=0)


def _reading(operand: Operand) -> _Reading:
    """Where the joined parts are reordered anyway, let that one pass also repeat their elements."""
    if not operand.order:
        return _Reading(
            [_index(p.picks) if p.picks else slice(p.start, p.start + p.size) for p in operand.parts], None
        )
    pieces: list[slice | Tensor] = []
    places, offset = [], 0
    for part in operand.parts:
        picks = part.picks or np.arange(part.start, part.start + part.size)
        distinct, inverse = np.unique(picks, return_inverse=True)
        in_a_row = len(distinct) and distinct[-1] - distinct[0] + 1 == len(distinct)
        pieces.append(slice(int(distinct[0]), int(distinct[-1]) + 1) if in_a_row else _index(distinct))
        places.append(inverse + offset)
        offset += len(distinct)
    return _Reading(pieces, _index(np.concatenate(places)[list(operand.order)]))


def _index(numbers: Any) -> Tensor:
    with torch.inference_mode(False):  # it may later enter a graph
        return torch.tensor(numbers, dtype=torch.long, device="cpu")
