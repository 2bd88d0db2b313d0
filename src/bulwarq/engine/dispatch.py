"""Dividing a batch among the threads: by tiles, or by the parts of each state if states are large."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from bulwarq.engine.kernel import BAD_NORM, DONE, FIRST_STAGE, NORM, Batch, run_steps
from bulwarq.engine.memory import can_spare
from bulwarq.engine.plan import Plan
from bulwarq.engine.workers import count_threads, launch
from bulwarq.engine.workspace import lay_out, scratch_memory, tiles_for

_MIN_CHUNK_COST = 4_000  # vectors swept; a thread claims at least so much work at once
LARGE_BITS = 20  # from here on, threads may share a state. With one sample, they start two bits earlier.
_PARTS = 64  # of a large state. It does not depend on the threads, so neither do the sums.


def count_tiles(plan: Plan, n_rows: int, itemsize: int) -> int:
    """Return the number of tiles that hold a batch."""
    return n_rows if plan.tables.lane_bits else tiles_for(n_rows, itemsize)


def run(plan: Plan, batch: Batch) -> bool:
    """Run all of `batch`. Say whether its start could be normalised; if not, the results are of no use."""
    n_rows, itemsize, reverse = len(batch.angles), batch.angles.itemsize, len(batch.cotangents) > 0
    midpoint = FIRST_STAGE + len(plan.tables.stages)
    first = midpoint if reverse and len(batch.kept) else NORM
    last = 2 * midpoint if reverse else midpoint + 1
    cost = plan.cost * ((first == NORM) + 2 * reverse)
    if plan.tables.lane_bits and plan.task.n_bits >= LARGE_BITS - 2 * (n_rows == 1):
        return _run_large(plan, batch, range(first, last), cost)
    n_tiles = count_tiles(plan, n_rows, itemsize)
    kind = hash((plan, n_tiles, cost, itemsize, len(batch.kept)))
    n_threads = count_threads(n_tiles, n_tiles * cost, kind)
    size, places = lay_out(plan, itemsize, n_threads, 1)
    work, places = (first, last, 1, n_tiles, 1 + _MIN_CHUNK_COST // cost), places.copy()
    arguments = plan.arguments, tuple(batch), work, scratch_memory(size, batch.angles.dtype), places
    launch(run_steps, arguments, n_threads, kind, places[:-1, DONE])
    return not places[-1, BAD_NORM]


def _run_large(plan: Plan, batch: Batch, steps: range, cost: int) -> bool:
    """Give each thread samples of its own if there are enough: passing a state between cores is slow."""
    rows, n_threads, itemsize = range(len(batch.angles)), torch.get_num_threads(), batch.angles.itemsize
    separately = n_threads <= len(rows) and can_spare(4 * n_threads * itemsize << plan.task.n_bits)
    n_groups = n_threads if separately else 1
    size, places = lay_out(plan, itemsize, n_threads // n_groups, _PARTS)
    memory = scratch_memory(n_groups * size, batch.angles.dtype)

    def run_group(group: int) -> bool:
        own = memory[group * size // itemsize :]
        return _run_in_parts(plan, batch, steps, cost, rows[group::n_groups], own, places)

    if n_groups == 1:
        return run_group(0)
    with ThreadPoolExecutor(n_groups) as pool:
        return all(list(pool.map(run_group, range(n_groups))))


def _run_in_parts(
    plan: Plan, batch: Batch, steps: range, cost: int, rows: range, memory: Any, blank: Any
) -> bool:
    """Take one sample at a time, with as many threads in each step as `blank` has places for."""
    for row in rows:
        sums = np.zeros((_PARTS, batch.sums.shape[1]), batch.sums.dtype)
        sample = tuple(Batch(*(matrix[row : row + 1] for matrix in batch))._replace(sums=sums))
        for step in steps:
            work, places = (step, step + 1, _PARTS, _PARTS, 1), blank.copy()
            kind = hash((plan, step, steps, len(batch.kept)))
            n_threads = count_threads(min(len(places) - 1, _PARTS), cost // len(steps), kind)
            launch(run_steps, (plan.arguments, sample, work, memory, places), n_threads, kind)
            if places[-1, BAD_NORM]:
                return False
        batch.sums[row : row + 1] = sums.sum(0, np.float64)
    return True
