"""Running a NumPy function on tensors.

NumPy hands most calls to the array itself. It does not for constructors or lists, so those calls are patched.
"""

import dis
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import lru_cache, partial
from types import CodeType
from typing import Any

import numpy as np

from bulwarq.interop.numpy.arrays import (
    TracedArray,
    TracedList,
    holds_traced,
    stacked,
    tensor_of,
    unwrapped,
    wrapped,
)
from bulwarq.interop.patches import patched

_LIBRARIES = {"numpy", "scipy", "sklearn", "autograd", "autoray", "pennylane", "torch", "jax", "bulwarq"}
_running = ContextVar("running", default=False)


def run_numpy(function: Callable[..., Any], *tensors: Any) -> Any:
    """Call a function written for NumPy or `pennylane.numpy` on tensors, and return tensors.

    Arguments and results may be nested in lists, tuples and dicts. The function computes in float64.
    """
    token = _running.set(True)
    try:
        with _patched_constructors():
            return unwrapped(function(*wrapped(tensors)))
    finally:
        _running.reset(token)


def for_caller(tensors: Any) -> Any:
    """Return a library's results as the calling code expects them: as arrays inside `run_numpy`."""
    if not _running.get():
        return tensors
    return TracedList(wrapped(tensors)) if isinstance(tensors, list | tuple) else wrapped(tensors)


@contextmanager
def _patched_constructors() -> Iterator[None]:
    with ExitStack() as stack:
        for name in ("array", "asarray", "asanyarray", "ascontiguousarray"):
            stack.enter_context(patched(np, name, partial(_array, name == "array")))
        for module in filter(None, map(sys.modules.get, ("numpy", "autograd.numpy", "pennylane.numpy"))):
            for name in ("zeros", "ones", "empty", "full"):
                stack.enter_context(patched(module, name, _buffer))
            for name in ("sum", "mean", "prod", "max", "min", "dot", "reshape"):
                stack.enter_context(patched(module, name, _taking_lists))
        stack.enter_context(patched(type(np.c_).__base__, "__getitem__", _joined))
        if "pennylane" in sys.modules:
            stack.enter_context(patched(sys.modules["pennylane.numpy"].tensor, "__array_ufunc__", _deferring))
        yield


def _array(copies: bool, original: Any, *args: Any, **options: Any) -> Any:
    if not holds_traced(args[:1]):
        return original(*args, **options)
    array = TracedArray(tensor_of(args[0]))
    dtype = args[1] if args[1:] else options.get("dtype")
    array = array.astype(array.dtype if dtype is None else dtype, copy=copies)
    return array[(None,) * (options.get("ndmin", 0) - array.ndim)]


def _joined(original: Any, joiner: Any, parts: Any) -> Any:
    """Serve `np.c_` and `np.r_`, which would make plain arrays of their parts."""
    if not holds_traced(parts):
        return original(joiner, parts)
    parts = [TracedArray(tensor_of(part)) for part in (parts if isinstance(parts, tuple) else [parts])]
    return np.column_stack(parts) if joiner is np.c_ else np.concatenate([*map(np.atleast_1d, parts)])


def _taking_lists(original: Any, *args: Any, **options: Any) -> Any:
    return original(*map(stacked, args), **options)


def _buffer(original: Any, *args: Any, **options: Any) -> Any:
    """Give the user's code, and no library, a real-valued array that traced values can be put into."""
    array = original(*args, **options)
    frame = sys._getframe(2)
    caller = frame.f_globals.get("__name__", "").partition(".")[0]
    if caller in _LIBRARIES or not _running.get() or array.dtype.kind != "f":
        return array
    # Compiled code, such as np.random's, has no frame of its own, and would write into our object's memory.
    if frame.f_lasti not in _calls_of(frame.f_code, original.__name__):
        return array
    return wrapped(tensor_of(np.zeros_like(array) if original.__name__ == "empty" else array))


@lru_cache
def _calls_of(code: CodeType, name: str) -> frozenset[int]:
    """Return the offsets of the expressions in `code` that begin with an attribute of this name."""
    loads = (step for step in dis.get_instructions(code) if step.opname in ("LOAD_ATTR", "LOAD_METHOD"))
    starts = [(line, column) for line, _, column, _ in code.co_positions()]  # one for every two bytes
    wanted = {starts[step.offset // 2] for step in loads if step.argval == name}
    return frozenset(2 * place for place, start in enumerate(starts) if start in wanted)


def _deferring(original: Any, array: Any, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
    """PennyLane's own arrays would wrap NumPy's `NotImplemented` as if it were the result."""
    return NotImplemented if holds_traced(inputs) else original(array, ufunc, method, *inputs, **options)
