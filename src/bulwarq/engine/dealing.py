"""Dealing a job's tiles out to the threads, or the parts of each state if it is large."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from bulwarq.engine.kernel import BAD_NORM, DONE, FIRST_STAGE, NORM, Job, run_steps
from bulwarq.engine.memory import is_plenty
from bulwarq.engine.plan import Plan
from bulwarq.engine.workers import count_threads, launch
from bulwarq.engine.workspace import borrow, lay_out, tiles_for

_WORTH_A_TICKET = 4_000  # vectors swept
LARGE_BITS = 20  # from here on, threads may share a state; a lone sample's, from two bits fewer
_PARTS = 64  # of a large state. It does not depend on the threads, so neither do the sums.


def count_tiles(plan: Plan, n_rows: int, itemsize: int) -> int:
    """Return the number of tiles that hold a batch."""
    return n_rows if plan.tables.lane_bits else tiles_for(n_rows, itemsize)


def run(plan: Plan, job: Job) -> bool:
    """Run all of `job`. Say whether its start could be normalised; if not, the results are of no use."""
    n_rows, itemsize, reverse = len(job.angles), job.angles.itemsize, len(job.cotangents) > 0
    turn_around = FIRST_STAGE + len(plan.tables.stages)
    first = turn_around if reverse and len(job.kept) else NORM
    last = 2 * turn_around if reverse else turn_around + 1
    effort = plan.effort * ((first == NORM) + 2 * reverse)
    if plan.tables.lane_bits and plan.task.n_bits >= LARGE_BITS - 2 * (n_rows == 1):
        return _run_large(plan, job, range(first, last), effort)
    n_tiles = count_tiles(plan, n_rows, itemsize)
    kind = hash((plan, n_tiles, effort, itemsize, len(job.kept)))
    n_threads = count_threads(n_tiles, n_tiles * effort, kind)
    size, places = lay_out(plan, itemsize, n_threads, 1)
    share, places = (first, last, 1, n_tiles, 1 + _WORTH_A_TICKET // effort), places.copy()
    arguments = plan.arguments, tuple(job), share, borrow(size, job.angles.dtype), places
    launch(run_steps, arguments, n_threads, kind, places[:-1, DONE])
    return not places[-1, BAD_NORM]


def _run_large(plan: Plan, job: Job, steps: range, effort: int) -> bool:
    """Give each thread samples of its own if there are enough: passing a state between cores is slow."""
    rows, n_threads, itemsize = range(len(job.angles)), torch.get_num_threads(), job.angles.itemsize
    apart = n_threads <= len(rows) and is_plenty(4 * n_threads * itemsize << plan.task.n_bits)
    n_teams = n_threads if apart else 1
    size, places = lay_out(plan, itemsize, n_threads // n_teams, _PARTS)
    memory = borrow(n_teams * size, job.angles.dtype)

    def run_team(team: int) -> bool:
        own = memory[team * size // itemsize :]
        return _run_in_parts(plan, job, steps, effort, rows[team::n_teams], own, places)

    if n_teams == 1:
        return run_team(0)
    with ThreadPoolExecutor(n_teams) as pool:
        return all(list(pool.map(run_team, range(n_teams))))


def _run_in_parts(
    plan: Plan, job: Job, steps: range, effort: int, rows: range, memory: Any, blank: Any
) -> bool:
    """Take one sample at a time, with as many threads in each step as `blank` has places for."""
    for row in rows:
        sums = np.zeros((_PARTS, job.sums.shape[1]), job.sums.dtype)
        sample = tuple(Job(*(matrix[row : row + 1] for matrix in job))._replace(sums=sums))
        for step in steps:
            share, places = (step, step + 1, _PARTS, _PARTS, 1), blank.copy()
            kind = hash((plan, step, steps, len(job.kept)))
            n_threads = count_threads(min(len(places) - 1, _PARTS), effort // len(steps), kind)
            launch(run_steps, (plan.arguments, sample, share, memory, places), n_threads, kind)
            if places[-1, BAD_NORM]:
                return False
        job.sums[row : row + 1] = sums.sum(0, np.float64)
    return True
