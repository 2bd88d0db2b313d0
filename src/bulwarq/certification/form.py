"""A model as proofs see it: an affine map, circuits, and a linear head, all in float64."""

import copy
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from bulwarq.backends import Simulator
from bulwarq.certification.recording import jacobian, refusal, without_shots
from bulwarq.certification.spectra import slot_spans
from bulwarq.certification.tracing import affine_program
from bulwarq.circuits import Circuit
from bulwarq.circuits.outcomes import Observables
from bulwarq.models.outputs import Outputs
from bulwarq.program.listing import INPUT

VALUES_PER_CHUNK = 2**19  # in the largest temporary of a step, so that memory does not grow with the data
_SPARSE_BELOW = 1 / 16


@dataclass(frozen=True, eq=False)
class Part:
    """One circuit and its part of the head. The input sets either its angles or its start amplitudes."""

    backend: Simulator
    shots: int | None
    circuit: Circuit
    observables: Observables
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
        terms = len(self.weight.values()) if self.weight.is_sparse else 0
        outputs = (len(part.observables) for part in self.parts)
        return max(VALUES_PER_CHUNK // max(*self.weight.shape, terms, *outputs), 16)

    @cached_property
    def spans(self) -> Tensor:
        """The highest frequency of each part in each angle, [parts, inputs]."""
        return torch.block_diag(*(self.bias.new_tensor([slot_spans(part.circuit)]) for part in self.parts))  # type: ignore[no-any-return]

    @cached_property
    def transposed(self) -> Tensor:
        return self.weight.t().coalesce() if self.weight.is_sparse else self.weight.t()

    @cached_property
    def magnitudes(self) -> Tensor:
        return self.weight.abs()

    @cached_property
    def rates(self) -> Tensor:
        """How fast each feature can shift each part's angles, or move the amplitudes, [parts, features]."""
        if self.amplitude:
            return times(torch.ones_like(self.bias)[None], self.weight.square()).sqrt()
        return times(self.spans, self.magnitudes)

    def circuit_inputs(self, rows: Tensor) -> Tensor:
        return times(rows, self.transposed) + self.bias

    def logits(self, circuit_inputs: Tensor) -> Tensor:
        return sum((part.measure(circuit_inputs) @ part.head.T for part in self.parts), self.offset)


def times(rows: Tensor, matrix: Tensor) -> Tensor:
    """Return rows @ matrix, where the matrix may be sparse."""
    if not matrix.is_sparse:
        return rows @ matrix
    matrix = matrix.coalesce()  # free, if it is so already
    (sources, targets), values = matrix.indices(), matrix.values()
    return rows.new_zeros(len(rows), matrix.shape[1]).index_add_(1, targets, rows[:, sources] * values)


def read_form(model: nn.Module, shape: torch.Size, outputs: Outputs, *, states: bool = False) -> Form:
    """Return the form of a `local_copy` that takes inputs of `shape`, or refuse it with the reason.

    With `states`, the angles are fixed, and each part's `fixed_state` is what it makes of `probe_state`.
    """
    n_rows = 2 if states else min(max(VALUES_PER_CHUNK // shape.numel(), 2), 256)
    with torch.inference_mode(False), torch.enable_grad(), torch.device("cpu"):
        program, requests = affine_program(copy.deepcopy(model).double(), shape, states=states)

        def origin(size: int) -> Tensor:
            return torch.zeros(n_rows, size, dtype=torch.float64, requires_grad=True)

        x, measured = (
            origin(shape.numel()),
            {request.value: origin(request.step.size) for request in requests},
        )
        logits = outputs.scores(program.evaluate(program.listing.result, measured))
        parts, blocks, first = [], [], 0
        for request in requests:
            fronts = {
                name: program.evaluate(operand, {INPUT: x}).unflatten(
                    1, program.listing.operands[operand].shape
                )
                for name, operand in request.step.operands.items()
            }
            angles, amplitude = fronts["angles"], request.amplitude
            several = len(requests) > 1 or request.n_runs > 1
            if amplitude and (several or any(rows.any() for rows in jacobian(angles[:, 0], x))):
                raise refusal("it encodes the input in amplitudes, and also in angles or in another circuit")
            starts = fronts["state"][0].detach() if "state" in fronts else request.fixed_state
            heads = torch.cat([*jacobian(logits, measured[request.value])]).chunk(request.n_runs, 1)
            varying = fronts["state"] if amplitude else angles
            blocks.append(varying.flatten(1))
            for run, head in enumerate(heads):
                parts.append(
                    Part(
                        backend=without_shots(request.backend),
                        shots=request.backend.shots,
                        circuit=request.circuit,
                        observables=request.observables,
                        head=head,
                        columns=slice(first, first := first + varying.shape[2]),
                        fixed_angles=angles[0].detach().clone() if amplitude else None,
                        fixed_state=None if amplitude or starts is None else starts[run],
                    )
                )
        circuit_inputs = torch.cat(blocks, 1)
        if states:  # no angle varies
            weight = torch.zeros(first, shape.numel(), dtype=x.dtype, layout=torch.sparse_coo).coalesce()
        else:
            weight = torch.cat([rows.to_sparse() for rows in jacobian(circuit_inputs, x)]).coalesce()
    if len(weight.values()) >= _SPARSE_BELOW * weight.numel():
        weight = weight.to_dense()
    return Form(weight, circuit_inputs[0].detach().clone(), tuple(parts), logits[0].detach().clone())
