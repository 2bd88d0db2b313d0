"""Dealing a job's tiles out to the threads, or the parts of each state if it is large."""

import numpy as np

from bulwarq.engine.kernel import BAD_NORM, FIRST_STAGE, NORM, Job, run_steps
from bulwarq.engine.lanes import VECTOR_BYTES
from bulwarq.engine.plan import Plan
from bulwarq.engine.workers import count_threads, launch
from bulwarq.engine.workspace import borrow, lay_out

_WORTH_A_TICKET = 4_000  # rows swept
_SHARED_BITS = 18  # from here on, a state for each thread would overflow the cache that they have in common
_PARTS = 64  # of a shared state. It does not depend on the threads, so neither do the sums.


def count_tiles(plan: Plan, n_rows: int, itemsize: int) -> int:
    """Return the number of tiles that hold a batch."""
    return n_rows if plan.tables.lane_bits else -(-n_rows * itemsize // VECTOR_BYTES)


def run(plan: Plan, job: Job) -> bool:
    """Run all of `job`. Say whether its start could be normalised; if not, the results are of no use."""
    n_rows, itemsize, reverse = len(job.angles), job.angles.itemsize, len(job.cotangents) > 0
    turn_around = FIRST_STAGE + len(plan.tables.stages)
    first = turn_around if reverse and len(job.kept) else NORM
    last = 2 * turn_around if reverse else turn_around + 1
    effort = plan.effort * ((first == NORM) + 2 * reverse)
    if plan.tables.lane_bits and plan.task.n_bits >= _SHARED_BITS - 2 * (n_rows == 1):
        return _run_shared(plan, job, range(first, last), effort // (last - first))
    n_tiles = count_tiles(plan, n_rows, itemsize)
    n_threads = count_threads(n_tiles, n_tiles * effort)
    size, places = lay_out(plan, itemsize, n_threads, 1)
    share, places = (first, last, 1, n_tiles, 1 + _WORTH_A_TICKET // effort), places.copy()
    arguments = plan.arguments, tuple(job), share, borrow(size, job.angles.dtype), places
    launch(run_steps, arguments, n_threads, n_tiles * effort)
    return not places[-1, BAD_NORM]


def _run_shared(plan: Plan, job: Job, steps: range, effort: int) -> bool:
    """Take one sample at a time, with all threads in each step."""
    n_threads = count_threads(_PARTS, effort)
    size, blank = lay_out(plan, job.angles.itemsize, n_threads, _PARTS)
    memory = borrow(size, job.angles.dtype)
    for row in range(len(job.angles)):
        sums = np.zeros((_PARTS, job.sums.shape[1]), job.sums.dtype)
        sample = tuple(Job(*(matrix[row : row + 1] for matrix in job))._replace(sums=sums))
        for step in steps:
            share, places = (step, step + 1, _PARTS, _PARTS, 1), blank.copy()
            launch(run_steps, (plan.arguments, sample, share, memory, places), n_threads, effort)
            if places[-1, BAD_NORM]:
                return False
        job.sums[row : row + 1] = sums.sum(0, np.float64)
    return True
