"""Keeping slow and silent clients from using up the server's connections.

uvicorn puts no time limit on a request's headers, and its `limit_concurrency` turns away the newcomer
while the silent connections stay. This is the only module that relies on uvicorn's internals.
"""

import asyncio
import os
import socket
import sys
from typing import Any

import psutil
import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

_MAX_CONNECTIONS = 2048  # each may hold a body in memory


def connection_limit() -> int:
    """Return how many connections to keep: half of the free descriptors, since backends need some too."""
    if sys.platform == "win32" or (n_descriptors := os.sysconf("SC_OPEN_MAX")) < 0:
        return _MAX_CONNECTIONS
    n_free: int = n_descriptors - psutil.Process().num_fds()
    return max(1, min(_MAX_CONNECTIONS, n_free // 2))


class BoundedServer(uvicorn.Server):
    """Keeps at most `max_connections`, and closes any that sends no request's headers within `seconds`."""

    def __init__(self, app: Any, max_connections: int, seconds: float, **options: Any) -> None:
        class Connection(_Connection):
            queue, limit, patience = {}, max_connections, seconds

        # asyncio accepts `backlog` connections per pass of its loop, and those that they displace close a
        # few passes later. A small batch keeps that excess within the descriptors.
        backlog = max(1, max_connections // 16)
        super().__init__(
            uvicorn.Config(app, loop="asyncio", http=Connection, ws="none", backlog=backlog, **options)
        )

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():
            listener.listen(socket.SOMAXCONN)  # `backlog` also shortened the system's own queue


class _Connection(H11Protocol):
    """When there are too many, the one that has kept the server waiting longest is closed."""

    # A server's open connections with their timers, in the order in which they began to wait for a request.
    queue: dict["_Connection", asyncio.TimerHandle]
    limit: int
    patience: float

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._join_queue()
        if len(self.queue) > self.limit:
            next(each for each in self.queue if not each._is_owed_an_answer())._drop()

    def connection_lost(self, exc: Exception | None) -> None:
        self._leave_queue()
        super().connection_lost(exc)

    def on_response_complete(self) -> None:
        if self in self.queue:
            self._join_queue()
        super().on_response_complete()

    def send_400_response(self, msg: str) -> None:
        """Refuse a malformed request. uvicorn would give one that has begun two responses, and log that."""
        if self._is_in_a_request() or (self.cycle is not None and self.cycle.more_body):
            self._drop()
        else:
            super().send_400_response(msg)

    def shutdown(self) -> None:
        """Do not wait for a late body, which uvicorn would cancel with a traceback."""
        if self._is_in_a_request() and not self._is_owed_an_answer():
            self._drop()
        else:
            super().shutdown()

    def _is_in_a_request(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _is_owed_an_answer(self) -> bool:
        """Say whether the client has sent a whole request, and is reading what it is sent."""
        return self._is_in_a_request() and not self.cycle.more_body and not self.flow.write_paused

    def _join_queue(self) -> None:
        self._leave_queue()
        self.queue[self] = self.loop.call_later(self.patience, self._expire)

    def _leave_queue(self) -> None:
        if timer := self.queue.pop(self, None):
            timer.cancel()

    def _expire(self) -> None:
        if not self._is_in_a_request() or self.flow.write_paused:  # a late body gets the application's 408
            self._drop()

    def _drop(self) -> None:
        self._leave_queue()
        if self._is_in_a_request():
            self.cycle.disconnected = True  # at once, or the application might still try to answer
        self.transport.abort()  # `close` would wait for the client to read
