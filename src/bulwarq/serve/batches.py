"""Running concurrent queries as one batch."""

import asyncio
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from threading import Thread
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from starlette.exceptions import HTTPException

from bulwarq.errors import RowError

Rows = NDArray[Any]
_Jobs = SimpleQueue[tuple[Rows, Future[Rows]] | None]


class _Query(NamedTuple):
    rows: Rows
    reply: asyncio.Future[Rows]


class Batcher:
    """Runs one batch at a time, made of whatever arrived during the last. A lone query never waits."""

    def __init__(self, predict: Callable[[Rows], Rows], max_waiting_rows: int) -> None:
        self._predict, self._max_waiting_rows = predict, max_waiting_rows
        self._waiting: deque[_Query] = deque()
        self._n_waiting_rows = 0
        self._worker: asyncio.Task[None] | None = None
        self._jobs: _Jobs | None = None

    async def __call__(self, rows: Rows) -> Rows:
        if self._n_waiting_rows + len(rows) > self._max_waiting_rows:
            raise HTTPException(503, "Too many rows are waiting. Try again later.", {"Retry-After": "1"})
        loop = asyncio.get_running_loop()
        self._waiting.append(query := _Query(rows, loop.create_future()))
        self._n_waiting_rows += len(rows)
        if self._worker is None or self._worker.done():
            self._worker = loop.create_task(self._work())
        return await query.reply

    async def _work(self) -> None:
        while self._waiting:
            batch = list(self._waiting)
            self._waiting.clear()
            self._n_waiting_rows = 0
            await self._answer(batch)

    async def _answer(self, batch: list[_Query]) -> None:
        try:
            values = await self._in_thread(np.concatenate([query.rows for query in batch]))
            outcomes: list[Any] = np.split(
                values, np.cumsum([len(query.rows) for query in batch[:-1]], dtype=int)
            )
        except Exception as error:
            if isinstance(error, RowError) and len(batch) > 1:  # one query's fault must not fail the rest
                await self._answer(batch[: len(batch) // 2])
                await self._answer(batch[len(batch) // 2 :])
                return
            outcomes = [error] * len(batch)
        for (_, reply), outcome in zip(batch, outcomes, strict=True):
            if not reply.cancelled():
                (reply.set_exception if isinstance(outcome, Exception) else reply.set_result)(outcome)

    def _in_thread(self, rows: Rows) -> asyncio.Future[Rows]:
        """Predict off the event loop. A daemon, unlike a pool's worker, lets the server stop mid-job."""
        if self._jobs is None:  # one thread serves for good, since a new one must set up torch's own again
            self._jobs = SimpleQueue()
            Thread(target=_predict_each, args=(self._predict, self._jobs), daemon=True).start()
            weakref.finalize(self, self._jobs.put, None).atexit = False
        future: Future[Rows] = Future()
        future.set_running_or_notify_cancel()
        self._jobs.put((rows, future))
        return asyncio.wrap_future(future)


def _predict_each(predict: Callable[[Rows], Rows], jobs: _Jobs) -> None:
    while job := jobs.get():
        rows, future = job
        try:
            future.set_result(predict(rows))
        except Exception as error:
            future.set_exception(error)
        del job, rows, future  # an error's traceback would keep the batcher, and so this thread, alive
