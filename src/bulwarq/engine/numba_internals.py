"""Every use of Numba's private names, any of which a release of Numba may change.

`tests/engine/test_numba_internals.py` fails under the name that has gone. The other modules keep to
`numba.extending` and to llvmlite's public `ir` and `binding`.
"""

import pickle
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from numba.core import caching, cgutils, event, serialize

pack_array, unpack_tuple = cgutils.pack_array, cgutils.unpack_tuple
declare_function, on_stack = cgutils.get_or_insert_function, cgutils.alloca_once_value

# No kernel allocates, so reference counting is off. Wrappers that nothing calls only slow the compiler.
ENTRY_POINT_OPTIONS: Any = {"_nrt": False, "no_cfunc_wrapper": True}
INNER_OPTIONS: Any = ENTRY_POINT_OPTIONS | {"no_cpython_wrapper": True}


def cast(context: Any, builder: Any, value: Any, old_type: Any, new_type: Any) -> Any:
    """Emit the conversion of an LLVM value from one Numba type to another."""
    return context.cast(builder, value, old_type, new_type)


def array_data(context: Any, builder: Any, array_type: Any, array: Any) -> Any:
    """Emit a pointer to an array's first element."""
    return context.make_array(array_type)(context, builder, array).data


def call_emitter(typing: Any, function_type: Any, argument_types: Any) -> Callable[[Any, Any, Any], None]:
    """Compile a jitted function, and return `emit(context, builder, values)`, which calls it."""
    signature = function_type.get_call_type(typing, tuple(argument_types), {})
    compiled = function_type.dispatcher.overloads[signature.args]

    def emit(context: Any, builder: Any, values: Any) -> None:
        context.call_internal_no_propagate(builder, compiled.fndesc, signature, values)
        context.add_linking_libs([compiled.library])

    return emit


def before_compiling(notify: Callable[[Any], None]) -> None:
    """Call `notify(dispatcher)` whenever Numba starts to compile a function."""

    class Listener(event.Listener):  # type: ignore[misc]
        def on_start(self, compilation: Any) -> None:
            notify(compilation.data["dispatcher"])

        def on_end(self, compilation: Any) -> None:
            pass

    event.register("numba:compile", Listener())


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
