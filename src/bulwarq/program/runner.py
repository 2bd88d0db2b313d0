"""Running a listing on batches. A value that depends on the input is [B, size], and any other is [size]."""

from collections.abc import Container
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from bulwarq.backends import Backend
from bulwarq.circuits import Circuit
from bulwarq.program.listing import CONSTANTS, FIRST_STEP, WEIGHTS, Instruction, Listing, Numbers
from bulwarq.program.operations import CIRCUIT, LINEAR, is_pointwise, run_operation


class Program(nn.Module):
    """Runs a listing. All weights lie in one flat parameter."""

    constants: Tensor

    def __init__(self, listing: Listing) -> None:
        super().__init__()
        self.listing = listing
        self.weight = nn.Parameter(torch.empty(listing.n_weights), requires_grad=listing.n_weights > 0)
        self.register_buffer("constants", torch.empty(listing.n_constants))
        self._indices = [[_index(o.order), *(_index(p.picks) for p in o.parts)] for o in listing.operands]

    @cached_property
    def circuits(self) -> list[Circuit]:
        return [run.circuit() for run in self.listing.runs]

    def evaluate(self, operand: int, given: dict[int, Tensor], backend: Backend | None = None) -> Tensor:
        """Return an operand as [B, size], given a batch of some values by their numbers."""
        values, rows = {WEIGHTS: self.weight, CONSTANTS: self.constants, **given}, next(iter(given.values()))
        for number in self._needed(operand, given):
            step = self.listing.steps[number - FIRST_STEP]
            flat = {name: self._gather(source, values) for name, source in step.operands.items()}
            if step.operation == CIRCUIT:
                assert backend is not None
                values[number] = self._run_circuit(step, flat, rows, backend)
            else:
                values[number] = self._run_operator(step, flat, len(rows)).to(self.weight.dtype)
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
        operand, (order, *picks) = self.listing.operands[number], self._indices[number]
        pieces = []
        for part, index in zip(operand.parts, picks, strict=True):
            piece = values[part.value]
            if index is not None:
                piece = piece.index_select(-1, index.to(piece.device))
            elif part.size != piece.shape[-1]:
                piece = piece.narrow(-1, part.start, part.size)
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
        if step.operation != LINEAR or batched != {"input"}:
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
        measured = backend.expectations(circuit, stacked["angles"], observables, state=stacked.get("state"))
        return measured.reshape(len(rows), step.size)


def _index(numbers: Numbers) -> Tensor | None:
    with torch.inference_mode(False):  # it may later enter a graph
        return torch.tensor(numbers, device="cpu") if numbers else None
