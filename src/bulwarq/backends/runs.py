"""Telling a resumed run from a new one, so that paid results are reused by the first and never the second.

A backend holds the journal entries whose values it has returned. Nobody else gets those values, unless the
holder was interrupted and the other came later. When the program ends normally, they are deleted.
"""

import atexit
import itertools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

import psutil

Process = tuple[int, float]  # its id, and its start time, since ids are used again

_clock = itertools.count()
_runs: list["Run"] = []
_holders: dict[Path, "Run"] = {}
_taken_together: ContextVar[list[Path]] = ContextVar("taken_together")


class Run:
    """The calls of one backend object."""

    def __init__(self) -> None:
        self.made = self.used = next(_clock)
        self.n_running, self.failed = 0, False  # calls in progress; whether the latest one raised
        self.marked, self.pid = False, os.getpid()  # whether `mark_interrupted` followed the latest call
        _runs.append(self)
        _mark_uncaught_errors()

    @contextmanager
    def call(self) -> Iterator[None]:
        self.used, self.failed, self.marked = next(_clock), False, False
        self.n_running += 1
        try:
            yield
        except BaseException:
            self.failed = True
            raise
        finally:
            self.n_running -= 1

    def may_take(self, entry: Path) -> bool:
        holder = _holders.get(entry)
        return holder is None or (holder.used < self.made and holder.interrupted)

    def take(self, entry: Path) -> None:
        _holders[entry] = self
        _taken_together.get([]).append(entry)

    def give_up(self, entry: Path) -> None:
        _holders.pop(entry, None)

    @property
    def interrupted(self) -> bool:
        """Whether it was marked so, or its own latest call or that of a backend used beside it failed."""
        beside = (run for run in _runs if run.made < self.used and self.made < run.used)
        return self.marked or any(run.failed for run in beside)

    def finish(self) -> list[Path]:
        """Delete the entries that it holds, and return them."""
        held = [entry for entry, holder in _holders.copy().items() if holder is self and not self.n_running]
        for entry in held:
            entry.unlink(missing_ok=True)
            self.give_up(entry)
        return held


def mark_interrupted() -> None:
    """Declare that the work so far ended in an error, so that the next run resumes from its paid results."""
    for run in _runs:
        run.marked = True


@contextmanager
def all_or_nothing() -> Iterator[None]:
    """If the block raises, nobody has seen the values of its paid jobs, so repeating it reuses them all.

    It covers threads that run in a copy of its context.
    """
    taken: list[Path] = []
    token = _taken_together.set(taken)
    try:
        yield
    except BaseException:
        for entry in taken:
            _holders.pop(entry, None)
        raise
    finally:
        _taken_together.reset(token)


def this_process() -> Process:
    return os.getpid(), psutil.Process().create_time()


def lives_elsewhere(process: Process | None) -> bool:
    """Whether `process` is another one, and is still running."""
    if process is not None and process[0] != os.getpid():
        with suppress(psutil.Error):
            other = psutil.Process(process[0])
            return bool(other.create_time() == process[1] and other.status() != psutil.STATUS_ZOMBIE)
    return False


@cache
def _mark_uncaught_errors() -> None:
    """Call `mark_interrupted` when an error reaches the top of a script, a prompt or a notebook's cell."""

    def marking(report: Callable[..., None]) -> Callable[..., None]:
        def mark_and_report(*args: Any, **options: Any) -> None:
            mark_interrupted()
            report(*args, **options)

        return mark_and_report

    sys.excepthook = marking(sys.excepthook)
    # A library may replace that hook later, but the interpreter still raises this event.
    sys.addaudithook(lambda event, _: mark_interrupted() if event == "sys.excepthook" else None)
    if "IPython" in sys.modules and (shell := sys.modules["IPython"].get_ipython()):
        shell.showtraceback = marking(shell.showtraceback)  # its events do not see an error under %run


@atexit.register
def _finish_all() -> None:
    for run in _runs:
        run.failed |= run.n_running > 0
    for run in _runs:
        if run.pid == os.getpid() and not run.interrupted:  # a forked child does not end its parent's runs
            run.finish()
