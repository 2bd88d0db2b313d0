"""Running a kernel on as many threads as torch is set to use.

Numba's own threading layers are not used: one aborts in a forked child, another when two callers enter.
"""

import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import torch

from bulwarq.engine.openmp import PARALLEL

_MIN_THREAD_COST = 10_000  # rows swept

_IMPORTED_BY = os.getpid()


class _Stalls:
    """When another program holds a core, a short run waits whole time slices for the thread that lost it.

    So after two such waits close together, short runs keep to one thread for a while.
    """

    SHORT, SLICE, CLOSE, PAUSE = 5e-3, 1e-3, 0.05, 0.5  # seconds

    def __init__(self) -> None:
        self.quickest: dict[int, float] = {}  # by kind of run
        self.last = self.alone_until = 0.0

    def note(self, kind: int, seconds: float, absent: bool = False) -> None:
        """Record a run's duration. If a thread was `absent`, it does not show how quick its kind can be."""
        if len(self.quickest) > 4096:
            self.quickest.clear()
        if not absent:
            self.quickest[kind] = min(seconds, self.quickest.get(kind, seconds))
        if seconds > 3 * self.quickest.get(kind, 0) + self.SLICE:
            now = time.monotonic()
            if now - seconds < max(self.last, self.alone_until) + self.CLOSE:
                self.alone_until = now + self.PAUSE
            self.last = now

    def advises_one_thread(self, kind: int) -> bool:
        return time.monotonic() < self.alone_until and self.quickest.get(kind, 0) < self.SHORT


_stalls = _Stalls()


def count_threads(n_items: int, cost: int, kind: int) -> int:
    """Return how many threads pay off for `n_items` that sweep `cost` rows in all.

    Runs of one `kind` should take equally long, so that one which does not has stalled.
    """
    n_threads = max(1, min(torch.get_num_threads(), n_items, cost // _MIN_THREAD_COST))
    return 1 if n_threads > 1 and _stalls.advises_one_thread(kind) else n_threads


def launch(
    kernel: Callable[..., None], arguments: tuple[Any, ...], n_threads: int, kind: int, done: Any = ()
) -> None:
    """Call `kernel(*arguments, n_threads, parallel)` on `n_threads` threads.

    If the kernel counts each thread's items, `done` is where.
    """
    if n_threads == 1:
        kernel(*arguments, 1, 0)
    elif PARALLEL and os.getpid() == _IMPORTED_BY and multiprocessing.parent_process() is None:
        _guard_forks()
        began = time.monotonic()
        kernel(*arguments, n_threads, PARALLEL)
        _stalls.note(kind, time.monotonic() - began, absent=not all(done))
    else:  # OpenMP threads are not to be had, or may have been lost in a fork
        with ThreadPoolExecutor(n_threads) as pool:
            list(pool.map(lambda _: kernel(*arguments, 1, 0), range(n_threads)))


@cache
def _guard_forks() -> None:
    """Once OpenMP threads exist, a forked child that asked for them would wait for ever, even in torch."""
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
