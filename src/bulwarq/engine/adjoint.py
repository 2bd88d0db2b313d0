"""A compiled kernel behind torch autograd. The CPU and CUDA engines differ only in their `Runner`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from bulwarq.arguments.tensors import is_tracked, unit_rows
from bulwarq.circuits import Circuit
from bulwarq.engine import portable
from bulwarq.engine.plan import Plan, make_plan
from bulwarq.engine.reduction import reduce_circuit
from bulwarq.torch_internals import in_func_transform, is_batched_cotangent

Pair = tuple[Tensor, Tensor | None]


@dataclass(frozen=True)
class Runner:
    """An engine that runs plans. Its kernels take and give real matrices with one row per sample.

    A start is real or interleaved. The CPU kernel normalises it, but leaves that step out of its gradient.
    forward(plan, angles, start, keep) gives the output, and what `reverse` may reuse if `keep` is set.
    reverse(plan, angles, start, kept, cotangent, for_start) gives the gradients of angles and start.
    """

    lane_bits: Callable[[int, Tensor], int]
    forward: Callable[[Plan, Tensor, Tensor | None, bool], Pair]
    reverse: Callable[[Plan, Tensor, Tensor | None, Tensor | None, Tensor, bool], Pair]

    def expectations(
        self, circuit: Circuit, angles: Tensor, observables: Sequence[str], start: Tensor | None
    ) -> Tensor:
        """Return the expectation of each Pauli string, [B, observables]."""
        return self._run(circuit, tuple(observables), angles, start, zero_only=False)

    def states(
        self, circuit: Circuit, angles: Tensor, start: Tensor | None, zero_only: bool = False
    ) -> Tensor:
        """Return the final amplitudes, [B, 2^n], or only that of |0>, [B, 1]."""
        return self._run(circuit, (), angles, start, zero_only)

    def _run(
        self,
        circuit: Circuit,
        observables: tuple[str, ...],
        angles: Tensor,
        start: Tensor | None,
        zero_only: bool,
    ) -> Tensor:
        if is_transformed(angles) or (start is not None and is_transformed(start)):
            return _portable(circuit, observables, zero_only, angles, start)
        task = reduce_circuit(circuit, observables, start is None)
        plan = make_plan(task, self.lane_bits(task.n_bits, angles))
        if is_tracked(angles, start):
            start = unit_rows(start) if start is not None and start.requires_grad else start
            return _Adjoint.apply(self, plan, angles, start, zero_only)  # type: ignore[no-any-return, no-untyped-call]
        return _forward(self, plan, angles, start, zero_only, keep=False)[0]


class _Adjoint(torch.autograd.Function):
    """Gradients by the adjoint method: one reverse run, whatever the depth or the number of outputs."""

    @staticmethod
    def forward(
        ctx: Any, runner: Runner, plan: Plan, angles: Tensor, start: Tensor | None, zero_only: bool
    ) -> Tensor:
        output, kept = _forward(runner, plan, angles, start, zero_only, keep=True)
        ctx.runner, ctx.plan, ctx.zero_only = runner, plan, zero_only
        ctx.save_for_backward(angles, start, kept)
        return output

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        plan, (angles, start, kept) = ctx.plan, ctx.saved_tensors
        circuit, observables = plan.task.circuit, plan.task.observables
        if needs_plain_torch(cotangent):
            reference = partial(_portable, circuit, observables, ctx.zero_only)
            return None, None, *plain_gradients(reference, (angles, start), cotangent), None
        if not observables:
            whole = cotangent.new_zeros(len(cotangent), 1 << plan.task.n_bits)
            cotangent = _real(whole.index_copy_(1, _addresses(plan, angles, ctx.zero_only), cotangent))
        by_angles, by_start = ctx.runner.reverse(
            plan, angles, None if start is None else _real(start), kept, cotangent, ctx.needs_input_grad[3]
        )
        if by_start is not None and start.is_complex():
            by_start = _complex(by_start)
        return None, None, by_angles, by_start, None


def _forward(
    runner: Runner, plan: Plan, angles: Tensor, start: Tensor | None, zero_only: bool, *, keep: bool
) -> Pair:
    output, kept = runner.forward(plan, angles, None if start is None else _real(start), keep)
    return output if plan.task.observables else _complex(output)[:, _addresses(plan, angles, zero_only)], kept


def is_transformed(tensor: Tensor) -> bool:
    """Say whether `torch.func` or forward-mode differentiation follows this tensor."""
    return in_func_transform() or unpack_dual(tensor).tangent is not None


def _portable(
    circuit: Circuit, observables: Sequence[str], zero_only: bool, angles: Tensor, start: Tensor | None
) -> Tensor:
    if observables:
        return portable.expectations(circuit, angles, observables, start)
    return portable.states(circuit, angles, start, zero_only)


def needs_plain_torch(cotangent: Tensor) -> bool:
    """Say whether a backward pass must have a graph of its own, or takes many cotangents at once."""
    return torch.is_grad_enabled() or is_batched_cotangent(cotangent)


def plain_gradients(
    reference: Callable[..., Tensor], inputs: Sequence[Tensor | None], cotangent: Tensor
) -> list[Tensor | None]:
    """Return a kernel's gradients by way of its `reference` in plain torch."""
    with torch.enable_grad():
        # Views stop the gradient at these inputs, even where one was computed from another.
        views = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        output = reference(*views)
    options = {"create_graph": torch.is_grad_enabled(), "retain_graph": True, "allow_unused": True}
    return [
        torch.autograd.grad(output, tensor, cotangent, **options)[0]
        if tensor is not None and tensor.requires_grad and output.requires_grad
        else None
        for tensor in views
    ]


def _addresses(plan: Plan, like: Tensor, zero_only: bool) -> Tensor:
    """Return where the plan leaves the amplitude of each logical basis state, or of the first."""
    frame, layout = plan.task.frame, plan.layout
    addresses = torch.tensor([layout.stored(layout.flip(frame.origin()))], device=like.device)
    for flip in () if zero_only else reversed(frame.flips):
        addresses = torch.cat([addresses, addresses ^ layout.stored(layout.flip(flip))])
    return addresses


def _real(states: Tensor) -> Tensor:
    return torch.view_as_real(states.resolve_conj()).flatten(1) if states.is_complex() else states


def _complex(matrix: Tensor) -> Tensor:
    return torch.view_as_complex(matrix.unflatten(1, (-1, 2)))
