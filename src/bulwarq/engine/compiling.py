"""How the kernels are compiled, and kept on disk."""

import sys
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from numba import njit
from numba.core import event

from bulwarq.engine.numba_internals import keep_on_disk

# Nothing allocates, so Numba's reference counting is switched off.
_OPTIONS: Any = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
compiled = njit(no_cpython_wrapper=True, **_OPTIONS)
inlined = njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)

# Numba's disk cache watches only a kernel's own file and its closure, which therefore holds this.
CHECKSUM = zlib.crc32(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))

_entry_points: list[Any] = []


def entry_point(function: Any) -> Any:
    """Compile `function` on its first call from Python."""
    kernel = njit(nogil=True, **_OPTIONS)(function)
    keep_on_disk(kernel)
    _entry_points.append(kernel)
    return kernel


class _Announcer(event.Listener):  # type: ignore[misc]
    """Explains the pause when a kernel is not in Numba's cache."""

    def on_start(self, compilation: Any) -> None:
        kernel = compilation.data["dispatcher"]
        if kernel in _entry_points:
            once = "This happens once." if kernel.stats.cache_path else "Set NUMBA_CACHE_DIR to keep it."
            with suppress(OSError):  # standard error may be a file on a full disk
                print(f"Bulwarq is compiling its engine for this machine. {once}", file=sys.stderr)

    def on_end(self, compilation: Any) -> None:
        pass


event.register("numba:compile", _Announcer())
