"""All that the engine uses of `numba.core`, which may change in any release of Numba."""

import pickle
import zlib
from contextlib import suppress
from typing import Any

from numba.core import caching, serialize


class _CheckedFiles(caching.IndexDataCacheFile):  # type: ignore[misc]
    """Numba's index and data files, where a damaged one counts as missing.

    The data is machine code, so damage that still unpickles could crash the process or change its results.
    A failed write can also leave the index pointing at another kernel. So data has a checksum and its key.
    """

    def save(self, key: Any, data: Any) -> None:
        content = serialize.dumps((key, data))
        super().save(key, (zlib.crc32(content), content))

    def load(self, key: Any) -> Any:
        with suppress(Exception):  # unpickling damaged bytes can raise anything
            checksum, content = super().load(key)
            if checksum == zlib.crc32(content):
                stored_key, data = pickle.loads(content)
                return data if stored_key == key else None
        return None

    def _load_index(self) -> Any:
        with suppress(Exception):
            return dict(super()._load_index())
        return {}


class _OptionalCache(caching.FunctionCache):  # type: ignore[misc]
    """A cache that only saves time: no fault of the disk stops a kernel from running."""

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        source_stamp = self._impl.locator.get_source_stamp()
        self._cache_file = _CheckedFiles(self.cache_path, self._impl.filename_base, source_stamp)

    def save_overload(self, signature: Any, result: Any) -> None:
        with suppress(OSError):
            super().save_overload(signature, result)


def keep_on_disk(kernel: Any) -> None:
    """Cache a Numba dispatcher's machine code, if there is a folder for it."""
    with suppress(RuntimeError):  # no folder is writable, as in many containers
        kernel._cache = _OptionalCache(kernel.py_func)
