"""A function's weights, which may be nested in dicts, lists and tuples."""

import inspect
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bulwarq.arguments.tensors import as_tensor, check_finite
from bulwarq.errors import InputError


def mapped(weights: Any, convert: Callable[[str, Any], Any], path: str = "") -> Any:
    """Return the same nest with `convert(name, array)` for each array. Names read as in "w.layers.0"."""
    if not (keys := _keys(weights)) and path:
        return convert(path, weights)
    items = [mapped(weights[key], convert, f"{path}.{key}" if path else str(key)) for key in keys]
    if isinstance(weights, Mapping):
        return dict(zip(keys, items, strict=True))
    return type(weights)(*items) if hasattr(weights, "_fields") else type(weights)(items)


def _keys(thing: Any) -> list[Any]:
    """List a container's keys. A list of plain numbers counts as an array."""
    if isinstance(thing, Mapping):
        return list(thing)
    return list(range(len(thing))) if isinstance(thing, list | tuple) and not _plain(thing) else []


def _plain(thing: Any) -> bool:
    if isinstance(thing, list | tuple):
        return all(map(_plain, thing)) and len({np.shape(item) for item in thing}) <= 1
    return isinstance(thing, Number)


def named_tensors(weights: Any) -> dict[str, Tensor]:
    """Return a float64 copy of each array, by name."""
    if not isinstance(weights, Mapping):
        raise InputError(f"weights is a {type(weights).__name__}, but must map argument names to values.")
    tensors = {}

    def add(name: str, array: Any) -> None:
        plain = np.array(array) if hasattr(array, "__array__") and not isinstance(array, Tensor) else array
        tensor = as_tensor(plain, f"The weight {name!r}").detach()
        if tensor.is_complex():
            raise InputError(f"The weight {name!r} is complex. Give real numbers.")
        check_finite(tensor.flatten(), f"The weight {name!r}")
        if name in tensors:
            raise InputError(f"Two weights would be named {name!r}. Rename the key that has a full stop.")
        tensors[name] = tensor.double().clone(memory_format=torch.contiguous_format)

    mapped(weights, add)
    return tensors


def store(weights: MutableMapping[str, Any], new: Mapping[str, Tensor]) -> None:
    """Put new values into a nest: in place where an array allows it, and otherwise by replacing it."""

    def put(name: str, old: Any) -> Any:
        if name not in new:  # a count or a setting among an estimator's weights
            return old
        if isinstance(old, Tensor):
            with torch.no_grad():
                return old.copy_(new[name])
        values = new[name].cpu().numpy()
        if np.array_equal(values, old):  # so that a whole number, such as a count of layers, stays one
            return old
        if isinstance(old, np.ndarray) and old.flags.writeable and old.dtype.kind == "f":
            old[...] = values
            return old
        if hasattr(old, "__array_namespace__"):
            return old.__array_namespace__().asarray(values)
        return values.tolist()

    _update(weights, mapped(weights, put))


def _update(old: Any, new: Any) -> Any:
    """Keep every dict and list, since the user may hold it under another name."""
    if not isinstance(old, MutableMapping | MutableSequence):
        return new
    for key in list(old) if isinstance(old, Mapping) else range(len(old)):
        old[key] = _update(old[key], new[key])
    return old


def input_first(function: Any, weights: Mapping[str, Any]) -> Callable[[Any, Mapping[str, Any]], Any]:
    """Return `call(x, weights)`. The input goes to the one argument that `weights` leaves over."""
    try:
        arguments = inspect.signature(function).parameters.values()
    except ValueError as error:
        raise InputError(
            f"{function!r:.60} is built in, so it calls no QNode. Give a function that does."
        ) from error
    named = [
        a for a in arguments if a.name not in weights and a.kind not in (a.VAR_POSITIONAL, a.VAR_KEYWORD)
    ]
    required = [argument.name for argument in named if argument.default is argument.empty]
    if len(required) > 1 or (weights and not named):
        raise InputError(
            f"The function takes {[argument.name for argument in arguments]}, and weights= gives "
            f"{list(weights)}. Give every argument but the input, as in weights={{'name': array}}."
        )
    if not weights:
        return lambda x, _: function(x)
    name = required[0] if required else named[0].name
    return lambda x, values: function(**{name: x}, **values)
