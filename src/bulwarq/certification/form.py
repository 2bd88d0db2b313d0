"""A model as proofs see it: an affine map, circuits, and a linear head, all in float64."""

import copy
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from bulwarq.backends import Simulator
from bulwarq.certification.recording import Call, jacobian, refusal, trace, without_shots
from bulwarq.certification.spectra import slot_spans
from bulwarq.circuits import Circuit
from bulwarq.models.outputs import Outputs

VALUES_PER_CHUNK = 2**19  # in the largest temporary of a step, so that memory does not grow with the data
_SPARSE_BELOW = 1 / 16


@dataclass(frozen=True, eq=False)
class Part:
    """One circuit and its part of the head. The input sets either its angles or its start amplitudes."""

    backend: Simulator
    shots: int | None
    circuit: Circuit
    observables: tuple[str, ...]
    head: Tensor  # [classes, observables]
    columns: slice  # of the circuit inputs
    fixed_angles: Tensor | None  # [1, slots], under amplitude encoding
    fixed_state: Tensor | None

    def measure(self, circuit_inputs: Tensor) -> Tensor:
        angles, state = circuit_inputs[:, self.columns], self.fixed_state
        if self.fixed_angles is not None:
            angles, state = self.fixed_angles.expand(len(circuit_inputs), -1), angles
        return self.backend.expectations(self.circuit, angles, self.observables, state=state)


@dataclass(frozen=True, eq=False)
class Form:
    """circuit_inputs = weight x + bias, and logits = offset + the sum of head measure(circuit_inputs).

    The circuit inputs are the angles of all parts side by side, or else the amplitudes of the only part.
    """

    weight: Tensor  # [inputs, features], sparse if it is mostly zero
    bias: Tensor
    parts: tuple[Part, ...]
    offset: Tensor

    @property
    def amplitude(self) -> bool:
        return self.parts[0].fixed_angles is not None

    @property
    def chunk(self) -> int:
        """How many rows to work on at once."""
        terms = self.weight._nnz() if self.weight.is_sparse else 0
        return max(VALUES_PER_CHUNK // max(*self.weight.shape, terms), 16)

    @cached_property
    def spans(self) -> Tensor:
        """The highest frequency of each part in each angle, [parts, inputs]."""
        return torch.block_diag(*(self.bias.new_tensor([slot_spans(part.circuit)]) for part in self.parts))  # type: ignore[no-any-return]

    @cached_property
    def magnitudes(self) -> Tensor:
        return self.weight.abs()

    @cached_property
    def rates(self) -> Tensor:
        """How fast each feature can shift each part's angles, or move the amplitudes, [parts, features]."""
        if self.amplitude:
            return times(torch.ones_like(self.bias)[None], self.weight * self.weight).sqrt()
        return times(self.spans, self.magnitudes)

    def circuit_inputs(self, rows: Tensor) -> Tensor:
        return times(rows, self.weight.t()) + self.bias

    def logits(self, circuit_inputs: Tensor) -> Tensor:
        return sum((part.measure(circuit_inputs) @ part.head.T for part in self.parts), self.offset)


def times(rows: Tensor, matrix: Tensor) -> Tensor:
    """Return rows @ matrix, where the matrix may be sparse."""
    if not matrix.is_sparse:
        return rows @ matrix
    (sources, targets), values = matrix._indices(), matrix._values()
    return rows.new_zeros(len(rows), matrix.shape[1]).index_add_(1, targets, rows[:, sources] * values)


def read_form(model: nn.Module, shape: torch.Size, outputs: Outputs) -> Form:
    """Return the form of a `local_copy` that takes inputs of `shape`, or refuse it with the reason."""
    n_rows = min(max(VALUES_PER_CHUNK // shape.numel(), 2), 256)
    with torch.inference_mode(False), torch.enable_grad():
        x = torch.zeros(n_rows, *shape, dtype=torch.float64, device="cpu", requires_grad=True)
        calls, logits = trace(copy.deepcopy(model).double(), x)
        logits = outputs.scores(logits)
        amplitude = any(call.state is not None and call.state.requires_grad for call in calls)
        if amplitude and (len(calls) > 1 or any(rows.any() for rows in jacobian(calls[0].angles, x))):
            raise refusal("it encodes the input in amplitudes, and also in angles or in another circuit")
        blocks: list[Tensor] = [calls[0].state] if amplitude else [call.angles for call in calls]  # type: ignore[list-item]
        circuit_inputs, parts, first = torch.cat(blocks, 1).double(), [], 0
        for call, own in zip(calls, blocks, strict=True):
            parts.append(_part(call, logits, slice(first, first + own.shape[1]), amplitude))
            first += own.shape[1]
        weight = torch.cat([rows.to_sparse() for rows in jacobian(circuit_inputs, x)]).coalesce()
    if weight._nnz() >= _SPARSE_BELOW * weight.numel():
        weight = weight.to_dense()
    return Form(weight, circuit_inputs[0].detach().clone(), tuple(parts), logits[0].detach().double())


def _part(call: Call, logits: Tensor, columns: slice, amplitude: bool) -> Part:
    state = None if amplitude or call.state is None else call.state[0]
    return Part(
        backend=without_shots(call.backend),
        shots=call.backend.shots,
        circuit=call.circuit,
        observables=call.observables,
        head=torch.cat([*jacobian(logits, call.answer)]).double(),
        columns=columns,
        fixed_angles=call.angles[:1].detach().double() if amplitude else None,
        fixed_state=state,
    )
