"""The fast engine, for CPU tensors: it picks a layout, and hands the kernel its matrices."""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bulwarq.engine.adjoint import Pair, Runner
from bulwarq.engine.dealing import count_tiles, run
from bulwarq.engine.kernel import Job
from bulwarq.engine.lanes import VECTOR_BYTES
from bulwarq.engine.plan import Plan
from bulwarq.tensors import unit_rows

_NEVER_SPREAD = 8  # bits up to which a lane is a sample, however small the batch
_ALWAYS_SPREAD = 13  # and from which it never is
_KEPT_BYTES = 2**24  # final states larger than this and than the angles are computed again, not kept


def _lane_bits(n_bits: int, angles: Tensor) -> int:
    """Return how many of a sample's address bits go across the lanes: all that fit, or none."""
    width = VECTOR_BYTES // angles.element_size()
    if n_bits <= _NEVER_SPREAD or (n_bits < _ALWAYS_SPREAD and 2 * angles.shape[0] >= width):
        return 0
    return width.bit_length() - 1


def _forward(plan: Plan, angles: Tensor, start: Tensor | None, keep: bool) -> Pair:
    matrix = _matrix(angles)
    n_rows, dtype, tables = len(matrix), matrix.dtype, plan.tables
    kept = values = states = nothing = _nothing(dtype)
    if keep:
        shape = (
            count_tiles(plan, n_rows, matrix.itemsize),
            2 * VECTOR_BYTES // matrix.itemsize << tables.row_bits,
        )
        if n_rows == 1 or shape[0] * shape[1] * matrix.itemsize < max(_KEPT_BYTES, matrix.nbytes):
            kept = np.empty(shape, dtype)
    if tables.n_observables:
        values = _new_sums(plan, (n_rows, tables.n_observables), dtype)
    else:
        states = np.empty((n_rows, 2 << plan.task.n_bits), dtype)
    _run(plan, Job(matrix, nothing if start is None else _matrix(start), kept, nothing, values, states))
    return torch.from_numpy(values if tables.n_observables else states), torch.from_numpy(kept) if len(
        kept
    ) else None


def _reverse(
    plan: Plan, angles: Tensor, start: Tensor | None, kept: Tensor | None, cotangent: Tensor, for_start: bool
) -> Pair:
    matrix = _matrix(angles)
    nothing = _nothing(matrix.dtype)
    source = nothing if start is None else _matrix(start)
    gradients = _new_sums(plan, matrix.shape, matrix.dtype)
    by_start = np.empty_like(source) if for_start else nothing
    _run(
        plan,
        Job(
            matrix, source, nothing if kept is None else kept.numpy(), _matrix(cotangent), gradients, by_start
        ),
    )
    return torch.from_numpy(gradients), torch.from_numpy(by_start) if for_start else None


def _run(plan: Plan, job: Job) -> None:
    if len(job.angles) and not run(
        plan, job
    ):  # the careful way either copes with the start or names its fault
        job.sums.fill(0)
        run(plan, job._replace(start=unit_rows(torch.from_numpy(job.start)).numpy()))


def _matrix(tensor: Tensor) -> Any:
    """NumPy makes any copy: torch would wake its threads, which stall on a busy machine."""
    return np.ascontiguousarray(tensor.numpy(force=True))


def _new_sums(plan: Plan, shape: tuple[int, ...], dtype: Any) -> Any:
    """The kernel adds to the sums of a sample that is spread out, and overwrites the others."""
    return np.zeros(shape, dtype) if plan.tables.lane_bits else np.empty(shape, dtype)


@cache
def _nothing(dtype: Any) -> Any:
    return np.empty((0, 0), dtype)


_RUNNER = Runner(_lane_bits, _forward, _reverse)
expectations, states = _RUNNER.expectations, _RUNNER.states
