"""A torch tensor with the attributes and protocols of a NumPy array."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bulwarq.interop.numpy.functions import FUNCTIONS, MOVES, UFUNCS
from bulwarq.program.tracer import LIBRARY_FOLDERS, read_out

_METHODS = {*FUNCTIONS, *MOVES, "conj", "argmax", "argmin", "any", "all"} & {*dir(np.ndarray)}
_COPYING_PADS = ("constant", "edge", "wrap", "reflect", "symmetric")


class TracedArray(np.lib.mixins.NDArrayOperatorsMixin):
    """What has no counterpart in torch runs in NumPy, which a tracer allows only for constants."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    shape = property(lambda self: tuple(self.tensor.shape))
    ndim = property(lambda self: self.tensor.ndim)
    size = property(lambda self: self.tensor.numel())
    dtype = property(lambda self: np.dtype(str(self.tensor.dtype).removeprefix("torch.")))
    real = property(lambda self: TracedArray(self.tensor.real))
    T = property(lambda self: self.transpose())

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Let the user's `isinstance` take the branch that a real array would. Libraries get the truth."""
        if sys._getframe(1).f_code.co_filename.startswith((*LIBRARY_FOLDERS, "<frozen")):
            return TracedArray
        return np.ndarray if self.ndim else self.dtype.type

    def __getattr__(self, name: str) -> Any:
        if name not in _METHODS:
            raise AttributeError(f"A traced NumPy array has no attribute {name!r}")
        return partial(getattr(np, name), self)

    def reshape(self, *shape: Any, order: Any = "C") -> Any:
        shape = shape[0] if len(shape) == 1 else shape
        if order != "C":
            return np.reshape(self, shape, order)
        return TracedArray(self.tensor.reshape(np.ravel(shape).tolist()))  # a view, which may be written to

    def transpose(self, *axes: Any) -> "TracedArray":
        return TracedArray(self.tensor.permute(np.ravel(axes).tolist() or [*range(self.ndim)][::-1]))

    def flatten(self, order: Any = "C") -> Any:
        return np.ravel(self, order)

    def astype(self, dtype: Any, copy: bool = True) -> "TracedArray":
        return TracedArray(self.tensor.to(_torch_type(dtype), copy=copy))

    def view(self, kind: Any) -> Any:
        return self if kind is np.ndarray else read_out(self.tensor, "view").view(kind)

    def item(self) -> "TracedArray":
        return TracedArray(self.tensor.reshape(()).clone())

    def tolist(self) -> Any:
        return [part.tolist() for part in self] if self.ndim else self

    def __len__(self) -> int:
        return len(self.tensor)

    def __iter__(self) -> Iterator["TracedArray"]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, key: Any) -> "TracedArray":
        if not _is_view(key):
            return TracedArray(self.tensor.flatten()[self._places(key)])
        part = self.tensor[key]
        return TracedArray(part if part.ndim else part.clone())  # in NumPy, one element is a copy

    def __setitem__(self, key: Any, value: Any) -> None:
        value = tensor_of(value).to(self.tensor, copy=True)
        if _is_view(key):
            self.tensor[key] = value
        else:
            flat = self.tensor.flatten().clone()
            flat[self._places(key)] = value
            self.tensor.copy_(flat.reshape(self.shape))

    def _places(self, key: Any) -> Tensor:
        key = _nested(key, TracedArray, lambda array: read_out(array.tensor, "an index"))
        return torch.tensor(np.array(np.arange(self.size).reshape(self.shape)[key]))

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(read_out(self.tensor, "a conversion to a plain NumPy array"), dtype)

    def __bool__(self) -> bool:
        return bool(self.tensor)

    def __float__(self) -> float:
        return float(self.tensor)

    def __int__(self) -> int:
        return int(self.tensor)

    def __index__(self) -> int:
        return self.tensor.__index__()

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, out: Any = None, **options: Any) -> Any:
        if not all(isinstance(x, _NUMERIC) for x in inputs):  # as in angle * qml.X(0)
            return _reflected(ufunc, *inputs)
        if method != "__call__" or options or ufunc.__name__ not in UFUNCS:
            result = _in_numpy(getattr(ufunc, method), ufunc.__name__, inputs, options)
        else:
            tensors = [tensor_of(x) for x in inputs]
            types = ufunc.resolve_dtypes((*(TracedArray(x).dtype for x in tensors), None))
            tensors = [x.to(_torch_type(kind)) for x, kind in zip(tensors, types, strict=False)]
            result = TracedArray(UFUNCS[ufunc.__name__](*tensors))
        # `a += b` rebinds a, which is all that can be done for a number or a plain array.
        if out is None or (out[0] is inputs[0] and not (isinstance(out[0], TracedArray) and out[0].ndim)):
            return result
        out[0][...] = result
        return out[0]

    def __array_function__(self, function: Any, types: Any, args: Any, options: dict[str, Any]) -> Any:
        name = function.__name__
        if name in ("shape", "ndim", "size", "iscomplexobj", "zeros_like", "ones_like", "empty_like"):
            result = function(np.zeros(self.shape, self.dtype), *args[1:], **options)
            return TracedArray(tensor_of(result)) if name.endswith("_like") else result
        if name == "full_like" and len(args) == 2 and not options:
            return TracedArray(tensor_of(args[1]).to(self.tensor).expand(self.shape).clone())
        if name == "append" and len(args) == 2:
            return np.concatenate(args, axis=options.get("axis"))
        if name == "einsum":
            return TracedArray(torch.einsum(args[0], *_of_one_type(args[1:])))
        options = {key: value for key, value in options.items() if value is not None or key == "axis"}
        if name in MOVES and not holds_traced([args[1:], options]) and _only_moves(name, args, options):
            several = name.endswith(("stack", "concatenate"))
            return _moved(lambda places: function(places, *args[1:], **options), args[0], several=several)
        if name in FUNCTIONS and len(args) >= FUNCTIONS[name][0]:
            n_arrays, compute = FUNCTIONS[name]
            rest, options = _nested((args[n_arrays:], options), TracedArray | np.ndarray, tensor_of)
            with suppress(TypeError):  # an option that only NumPy has
                return TracedArray(compute(*_of_one_type(args[:n_arrays]), *rest, **options))
        return _in_numpy(function, name, args, options)


class TracedList(list[Any]):
    """Several results, which NumPy would make into a plain array before any of them was asked."""

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        return getattr(ufunc, method)(*map(stacked, inputs), **options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: dict[str, Any]) -> Any:
        return TracedArray(tensor_of(self)).__array_function__(function, types, args, options)


_NUMERIC = TracedArray, Tensor, np.ndarray, np.generic, int, float, complex, list, tuple


def wrapped(thing: Any) -> Any:
    """Return the same lists, tuples and dicts with each tensor as an array, in NumPy's double precision."""
    return _nested(thing, Tensor, lambda x: TracedArray(x.double() if x.is_floating_point() else x))


def unwrapped(thing: Any) -> Any:
    """Return the same lists, tuples and dicts with each traced array as its tensor."""
    return _nested(thing, TracedArray, lambda array: array.tensor)


def holds_traced(thing: Any, kind: Any = TracedArray) -> bool:
    """Say whether `thing` is of this kind, or is a list, tuple or dict that holds one."""
    if isinstance(thing, list | tuple | dict):
        return any(holds_traced(x, kind) for x in (thing.values() if isinstance(thing, dict) else thing))
    return isinstance(thing, kind)


def tensor_of(thing: Any) -> Tensor:
    """Do what `np.asarray` does, for anything that may hold traced arrays or tensors."""
    if isinstance(thing, TracedArray | Tensor):
        return thing if isinstance(thing, Tensor) else thing.tensor
    if holds_traced(thing, TracedArray | Tensor):
        return torch.stack(_of_one_type(thing))
    return torch.tensor(np.array(thing))


def stacked(thing: Any) -> Any:
    """Make one array of a list that holds traced arrays. Anything else stays as it is."""
    return TracedArray(tensor_of(thing)) if holds_traced(thing) else thing


def _nested(thing: Any, kind: Any, convert: Callable[[Any], Any]) -> Any:
    if isinstance(thing, kind):
        return convert(thing)
    if not holds_traced(thing, kind):
        return thing
    if isinstance(thing, dict):
        return {key: _nested(value, kind, convert) for key, value in thing.items()}
    items = [_nested(item, kind, convert) for item in thing]
    if isinstance(thing, list):
        return items
    return type(thing)(*items) if hasattr(thing, "_fields") else type(thing)(items)


def _of_one_type(things: Any) -> list[Tensor]:
    tensors = [tensor_of(thing) for thing in things]
    dtype = reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
    return [tensor.to(dtype) for tensor in tensors]


def _torch_type(dtype: Any) -> torch.dtype:
    dtype = np.dtype(dtype)
    return torch.float64 if dtype.kind == "f" else getattr(torch, dtype.name)


def _is_view(key: Any) -> bool:
    """Say whether torch reads this index as NumPy does."""
    if isinstance(key, tuple):
        return all(map(_is_view, key))
    if isinstance(key, slice):
        return key.step is None or key.step > 0
    return key is None or key is ... or type(key) is int or isinstance(key, np.integer)


def _only_moves(name: str, args: Any, options: dict[str, Any]) -> bool:
    mode = args[2] if args[2:] else options.get("mode", "constant")
    others = [value for key, value in options.items() if key not in ("mode", "pad_width")]
    return name != "pad" or (mode in _COPYING_PADS and all(np.all(value == 0) for value in others))


def _moved(move: Callable[[Any], Any], data: Any, *, several: bool) -> Any:
    """Apply `move` to the places of the elements, counted from 1 so that a zero that it adds stays one."""
    tensors = _of_one_type(data if several else [data])
    flat = torch.cat([tensors[0].new_zeros(1), *(tensor.flatten() for tensor in tensors)])
    ends = np.cumsum([1, *(math.prod(tensor.shape) for tensor in tensors)])
    places = [np.arange(ends[i], ends[i + 1]).reshape(tensor.shape) for i, tensor in enumerate(tensors)]
    moved = move(places if several else places[0])
    return _nested(moved, np.ndarray | np.generic, lambda found: TracedArray(flat[tensor_of(found).long()]))


def _in_numpy(function: Any, name: str, args: Any, options: Any) -> Any:
    args, options = _nested((args, options), TracedArray, lambda x: read_out(x.tensor, f"numpy.{name}"))
    return function(*args, **options)


def _reflected(ufunc: Any, left: Any, right: Any = None) -> Any:
    """Let an object of another library scale itself by a tensor."""
    return unwrapped(left) * unwrapped(right) if ufunc is np.multiply else NotImplemented
