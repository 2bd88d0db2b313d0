"""The fused CUDA engine. It runs on torch's current stream, in torch's own memory, with no host copies."""

import warnings
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from bulwarq.arguments.extras import needs_extra
from bulwarq.arguments.tensors import unit_states
from bulwarq.circuits import Circuit
from bulwarq.engine import portable
from bulwarq.engine.adjoint import Pair, Runner
from bulwarq.engine.cuda_plan import WARP, for_warps, sample_bits, shared_size
from bulwarq.engine.plan import Plan

with needs_extra("cuda"):
    import numba_cuda  # noqa: F401  # without it, `numba.cuda` is Numba's own deprecated target
    from numba import cuda

    from bulwarq.engine import cuda_kernel

_SHARED_BYTES = 48 * 2**10  # what every card gives a block without being asked for more


def fits(n_qubits: int, angles: Tensor) -> bool:
    """Say whether the kernel holds such a state. Larger ones go to the portable engine."""
    return shared_size(n_qubits) * angles.element_size() <= _SHARED_BYTES


def expectations(
    circuit: Circuit, angles: Tensor, observables: Sequence[str], start: Tensor | None
) -> Tensor:
    """Return the expectation of each Pauli string, [B, observables]."""
    if not fits(circuit.n_qubits, angles):
        return portable.expectations(circuit, angles, observables, start)
    return _RUNNER.expectations(circuit, angles, observables, _unit(start, angles))


def states(circuit: Circuit, angles: Tensor, start: Tensor | None, zero_only: bool = False) -> Tensor:
    """Return the final amplitudes, [B, 2^n], or only that of |0>, [B, 1]."""
    if not fits(circuit.n_qubits, angles):
        return portable.states(circuit, angles, start, zero_only)
    return _RUNNER.states(circuit, angles, _unit(start, angles), zero_only)


def _unit(start: Tensor | None, angles: Tensor) -> Tensor | None:
    """The kernel takes only complex amplitudes of norm 1."""
    return None if start is None else unit_states(start, angles)


def _forward(plan: Plan, angles: Tensor, start: Tensor | None, keep: bool) -> Pair:
    n_rows, n_values = len(angles), len(plan.task.observables)
    values = angles.new_zeros(n_rows, n_values)
    final = angles.new_empty(n_rows, 2 << plan.task.n_bits) if keep or not n_values else None
    _launch(plan, False, angles, start, values, None, final, values)
    return values if final is None or n_values else final, final


def _reverse(
    plan: Plan, angles: Tensor, start: Tensor | None, final: Tensor | None, cotangent: Tensor, for_start: bool
) -> Pair:
    gradients, seeds = angles.new_zeros(angles.shape), None if plan.task.observables else cotangent
    by_start = start.new_empty(start.shape) if for_start and start is not None else None
    _launch(plan, True, angles, final, cotangent, seeds, by_start, gradients)
    return gradients, by_start


def _launch(plan: Plan, reverse: bool, angles: Tensor, *matrices: Tensor | None) -> None:
    if not len(angles):
        return
    n_bits, itemsize, nothing = plan.task.n_bits, angles.element_size(), angles.new_empty(0, 0)
    shift, shared = sample_bits(n_bits), shared_size(n_bits) * itemsize
    tensors = [nothing if matrix is None else matrix.contiguous() for matrix in (angles, *matrices)]
    with cuda.gpus[angles.device.index or 0], warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Grid size")  # a small batch is no mistake
        launch = cuda_kernel.build(itemsize, reverse)[
            -(-len(angles) >> shift), WARP, _stream(angles.device), shared
        ]
        launch(*_tables(plan, angles.device), n_bits, shift, *map(_as_cuda_array, tensors))


def _as_cuda_array(matrix: Tensor) -> Any:
    return cuda.as_cuda_array(matrix.detach(), sync=False)


def _stream(device: torch.device) -> Any:
    return cuda.external_stream(torch.cuda.current_stream(device).cuda_stream)


@lru_cache(maxsize=256)
def _tables(plan: Plan, device: torch.device) -> tuple[Any, ...]:
    """Copy a plan to the current card, once. `device` is part of the cache's key."""
    tables = tuple(map(cuda.to_device, for_warps(plan)))
    cuda.synchronize()  # torch's side streams do not wait for the default one
    return tables


_RUNNER = Runner(lambda *_: 0, _forward, _reverse)
