"""Running a listing on batches. A value that depends on the input is [B, size], and any other is [size]."""

from typing import Any

import torch
from torch import Tensor, nn

from bulwarq.backends import Backend
from bulwarq.models.listing import CONSTANTS, FIRST_STEP, INPUT, WEIGHTS, Listing, Numbers, Step
from bulwarq.models.program_steps import CIRCUIT, LINEAR, is_affine, is_pointwise, operator

FIXED, AFFINE, CURVED = range(3)  # how a value depends on the input


class Program(nn.Module):
    """Runs a listing. All weights lie in one flat parameter."""

    constants: Tensor

    def __init__(self, listing: Listing) -> None:
        super().__init__()
        self.listing = listing
        self.weight = nn.Parameter(torch.empty(listing.n_weights), requires_grad=listing.n_weights > 0)
        self.register_buffer("constants", torch.empty(listing.n_constants))
        self.circuits = [run.circuit() for run in listing.runs]
        self._indices = [[_index(o.order), *(_index(p.picks) for p in o.parts)] for o in listing.operands]

    def evaluate(self, operand: int, given: int, rows: Tensor, backend: Backend | None = None) -> Tensor:
        """Return an operand as [B, size], where the value numbered `given` is `rows`."""
        values = {WEIGHTS: self.weight, CONSTANTS: self.constants, given: rows}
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

    def dependence(self, operand: int) -> int:
        """Say how an operand depends on the input. A circuit on the way makes it CURVED."""
        degrees = {INPUT: AFFINE, WEIGHTS: FIXED, CONSTANTS: FIXED}

        def degree(number: int) -> int:
            read = self.listing.operands[number]
            highest = max((degrees[part.value] for part in read.parts), default=FIXED)
            return CURVED if highest and read.dtype else highest

        for number in self._needed(operand, INPUT):
            step = self.listing.steps[number - FIRST_STEP]
            each = {name: degree(source) for name, source in step.operands.items()}
            varying = {name for name in each if each[name]}
            if step.operation == CIRCUIT or (
                varying and not is_affine(step.operation, varying, step.options)
            ):
                degrees[number] = CURVED
            else:
                degrees[number] = max(each.values(), default=FIXED)
        return degree(operand)

    def reads_input(self, operand: int, given: int) -> bool:
        """Say whether an operand needs the input even when the value `given` is known."""
        steps = [self.listing.steps[number - FIRST_STEP] for number in self._needed(operand, given)]
        read = [operand, *(source for step in steps for source in step.operands.values())]
        return any(part.value == INPUT for number in read for part in self.listing.operands[number].parts)

    def varying_elements(self, operand: int) -> list[int]:
        """List the elements of an operand that depend on the input."""
        varying = {INPUT}
        for number, step in enumerate(self.listing.steps, FIRST_STEP):
            operands = [self.listing.operands[source] for source in step.operands.values()]
            if any(part.value in varying for read in operands for part in read.parts):
                varying.add(number)
        read = self.listing.operands[operand]
        joined = [part.value in varying for part in read.parts for _ in range(part.size)]
        return [element for element, at in enumerate(read.order or range(len(joined))) if joined[at]]

    def _needed(self, operand: int, given: int) -> list[int]:
        """List the steps that an operand needs, in running order, by the numbers of their values."""
        operands, steps = self.listing.operands, self.listing.steps
        wanted, needed = {part.value for part in operands[operand].parts}, []
        for number in reversed(range(FIRST_STEP, FIRST_STEP + len(steps))):
            if number in wanted and number != given:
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

    def _run_operator(self, step: Step, flat: dict[str, Tensor], n_rows: int) -> Tensor:
        def call(tensors: dict[str, Tensor]) -> Tensor:
            result = operator(step.operation)(**tensors, **step.options)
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

    def _run_circuit(self, step: Step, flat: dict[str, Tensor], rows: Tensor, backend: Backend) -> Tensor:
        run: Any = step.options["run"]
        circuit, observables = self.circuits[run], self.listing.runs[run].observables
        n_runs = step.size // len(observables)  # a sample may take several, such as one an image patch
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
