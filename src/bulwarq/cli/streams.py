"""Standard output and standard error that may be full or closed.

Left alone, typer and rich each turn a broken pipe into exit code 1, which means a missed threshold, and
Python discards whatever is printed to a stream that was closed from the start.
"""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, BinaryIO, TextIO, cast

from bulwarq.errors import FileError


@contextmanager
def guarded_streams() -> Iterator[None]:
    """Make a result that cannot be printed a `FileError`. A message that cannot be printed stops no work."""
    with redirect_stdout(_guarded(sys.stdout, _Results)), redirect_stderr(_guarded(sys.stderr, _Messages)):
        yield


class _Messages(io.RawIOBase):
    """Passes bytes straight on, so that a failure shows at the write and not when Python exits."""

    def __init__(self, stream: io.TextIOWrapper | None) -> None:
        self._stream, self._fault = stream, "it is closed"

    def write(self, content: Any) -> int:
        rest = bytes(content)
        while rest and self._stream:
            try:
                self._stream.flush()
                n_taken = cast(BinaryIO, self._stream.buffer).write(rest)  # under python -u, perhaps not all
                rest = rest[n_taken:]
                self._stream.flush()
            except OSError as error:
                with suppress(OSError):
                    self._stream.close()  # or Python tries what is buffered again, and exits with 120
                self._stream, self._fault = None, str(error.strerror)
        if content and not self._stream:
            self._lost()
        return len(content)

    def _lost(self) -> None:
        """There is nowhere left to say so."""

    def writable(self) -> bool:
        return True

    def isatty(self) -> bool:
        return self._stream is not None and self._stream.isatty()

    def fileno(self) -> int:
        return self._stream.fileno() if self._stream else super().fileno()


class _Results(_Messages):
    def _lost(self) -> None:
        raise FileError(f"Cannot write to standard output: {self._fault}. Send it somewhere else.")


def _guarded(stream: TextIO | None, guard: type[_Messages]) -> TextIO:
    if not isinstance(stream, io.TextIOWrapper | None):  # a caller's own, such as a StringIO
        return stream
    encoding = stream.encoding if stream else "utf-8"  # a pipe's may lack a letter of a name
    return io.TextIOWrapper(guard(stream), encoding, "backslashreplace", write_through=True)  # type: ignore[type-var]
