"""The fast engine, for CPU tensors: it picks a layout, and hands the kernel its matrices."""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bulwarq.arguments.tensors import unit_rows
from bulwarq.engine.adjoint import Pair, Runner
from bulwarq.engine.dispatch import LARGE_BITS, count_tiles, run
from bulwarq.engine.kernel import Batch
from bulwarq.engine.lanes import VECTOR_BYTES
from bulwarq.engine.plan import Plan
from bulwarq.engine.workspace import as_matrix

# What spreading a sample over the lanes costs, against a full tile with one sample per lane. Smaller
# states cannot be spread, and larger ones always are.
_SPREAD_COST = {9: 2.0, 10: 1.5, 11: 1.35, 12: 1.25}
# The reverse run computes the final states again if they are larger than both this and the angles.
_KEPT_BYTES = 2**24
_DEEP, _DEEP_KEPT_BYTES = 48, 2**28  # a circuit with more sweeps than `_DEEP` has the higher limit


def _lane_bits(n_bits: int, angles: Tensor) -> int:
    """Return how many of a sample's address bits go across the lanes: all that fit, or none."""
    if n_bits < min(_SPREAD_COST):
        return 0
    n_rows, width = angles.shape[0], VECTOR_BYTES // angles.element_size()
    # Whole tiles for two threads. Asking how many there are would make the last digits depend on it.
    padded = n_rows + -n_rows % (2 * width)
    return width.bit_length() - 1 if n_rows * _SPREAD_COST.get(n_bits, 0) <= padded else 0


def _room_to_keep(plan: Plan, angles: Any) -> Any:
    """Return one row per tile for the states that a reverse run starts from, or none if too large."""
    n_vectors = 2 << plan.tables.row_bits
    n_tiles, deep = count_tiles(plan, len(angles), angles.itemsize), plan.cost > _DEEP * n_vectors
    limit = _DEEP_KEPT_BYTES if deep and plan.task.n_bits < LARGE_BITS else _KEPT_BYTES
    if len(angles) > 1 and n_tiles * n_vectors * VECTOR_BYTES >= max(limit, angles.nbytes):
        return _nothing(angles.dtype)
    return np.empty((n_tiles, n_vectors * VECTOR_BYTES // angles.itemsize), angles.dtype)


def _forward(plan: Plan, angles: Tensor, start: Tensor | None, keep: bool) -> Pair:
    matrix = as_matrix(angles)
    n_rows, dtype, tables = len(matrix), matrix.dtype, plan.tables
    values = states = nothing = _nothing(dtype)
    kept = _room_to_keep(plan, matrix) if keep else nothing
    if tables.n_observables:
        values = _new_sums(plan, (n_rows, tables.n_observables), dtype)
    else:
        states = np.empty((n_rows, 2 << plan.task.n_bits), dtype)
    _run(plan, Batch(matrix, nothing if start is None else as_matrix(start), kept, nothing, values, states))
    output = values if tables.n_observables else states
    return torch.from_numpy(output), torch.from_numpy(kept) if len(kept) else None


def _reverse(
    plan: Plan, angles: Tensor, start: Tensor | None, kept: Tensor | None, cotangent: Tensor, for_start: bool
) -> Pair:
    matrix = as_matrix(angles)
    nothing = _nothing(matrix.dtype)
    source = nothing if start is None else as_matrix(start)
    gradients = _new_sums(plan, matrix.shape, matrix.dtype)
    by_start = np.empty_like(source) if for_start else nothing
    finals = nothing if kept is None else kept.numpy()
    _run(plan, Batch(matrix, source, finals, as_matrix(cotangent), gradients, by_start))
    return torch.from_numpy(gradients), torch.from_numpy(by_start) if for_start else None


def _run(plan: Plan, batch: Batch) -> None:
    if len(batch.angles) and not run(plan, batch):
        # `unit_rows` either normalises such a start or says what is wrong with it.
        batch.sums.fill(0)
        run(plan, batch._replace(start=unit_rows(torch.from_numpy(batch.start)).numpy()))


def _new_sums(plan: Plan, shape: tuple[int, ...], dtype: Any) -> Any:
    """The kernel adds to the sums of a sample that is spread out, and overwrites the others."""
    return np.zeros(shape, dtype) if plan.tables.lane_bits else np.empty(shape, dtype)


@cache
def _nothing(dtype: Any) -> Any:
    return np.empty((0, 0), dtype)


_RUNNER = Runner(_lane_bits, _forward, _reverse)
expectations, states = _RUNNER.expectations, _RUNNER.states
