"""The gateway on a socket."""

import socket

from bulwarq.errors import InputError
from bulwarq.models.base import Classifier
from bulwarq.serve.connections import BoundedServer, connection_limit
from bulwarq.serve.gateway import create_app
from bulwarq.serve.guards import Limits, is_loopback

_GRACE_SECONDS = 5  # for queries in flight when the server is told to stop


class Server:
    """Listens from the moment it is made, at `url`, and answers during `run`. Port 0 takes a free one."""

    def __init__(
        self,
        model: Classifier,
        *,
        host: str = "127.0.0.1",
        port: int = 8000,
        token: str | None = None,
        class_only: bool = False,
        limits: Limits | None = None,
    ) -> None:
        if not isinstance(host, str):
            raise InputError(f"host is {host!r:.60}, but must be an address, such as '127.0.0.1'.")
        if token is None and not is_loopback(host):
            raise InputError(
                f"The address {host!r} is open to other machines, so the service needs a token. "
                "Set BULWARQ_TOKEN (token= in Python), or serve on 127.0.0.1."
            )
        app = create_app(model, token=token, class_only=class_only, limits=limits)
        family, name = (socket.AF_INET6, f"[{host}]") if ":" in host else (socket.AF_INET, host)
        try:
            self._socket = socket.create_server((host, port), family=family)
        except (OSError, OverflowError, TypeError) as error:
            raise InputError(
                f"Cannot listen on {name}:{port}: {error}. Choose another host or port."
            ) from error
        # uvicorn writes headers and body apart, and Nagle's algorithm would hold the body back.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url = f"http://{name}:{self._socket.getsockname()[1]}"
        self._server = BoundedServer(
            app,
            connection_limit(),
            (limits or Limits()).body_seconds,
            log_level="error",  # any client can draw a warning, with each malformed request
            access_log=False,
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )

    def run(self) -> None:
        """Answer queries until Ctrl-C, SIGTERM or `stop`."""
        with self._socket:
            self._server.run([self._socket])

    def stop(self) -> None:
        """Make `run` return. Any thread may call it."""
        self._server.should_exit = True
