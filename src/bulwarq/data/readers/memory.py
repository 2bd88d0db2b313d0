"""Data that is already in memory: arrays, and torch data sets."""

from collections.abc import Iterable, Mapping, Sized
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from bulwarq.arguments.tensors import as_tensor
from bulwarq.data.limits import check_shape
from bulwarq.data.names import check_same_columns
from bulwarq.data.readers.parts import from_named_arrays, role_of
from bulwarq.data.samples import Samples
from bulwarq.errors import InputError

_TUPLES = {2: ("x", "y"), 4: ("x_train", "y_train", "x_test", "y_test")}


def from_memory(source: object) -> Samples:
    """Read a torch `Dataset`, arrays by name, (x, y), (x_train, y_train, x_test, y_test), or x alone."""
    if isinstance(source, torch.utils.data.Dataset):
        return _from_torch(source)
    if isinstance(source, tuple) and len(source) in _TUPLES:
        source = dict(zip(_TUPLES[len(source)], source, strict=True))
    elif isinstance(source, np.ndarray | torch.Tensor | list):
        source = {"x": source}
    if not isinstance(source, Mapping):
        raise InputError(
            f"Cannot read data from a {type(source).__name__}. Give a path, a name, a DataFrame, "
            "a pair of arrays (x, y) or a torch Dataset."
        )
    for first, second in pairwise(
        values for name, values in source.items() if role_of(str(name)) == "inputs"
    ):
        check_same_columns(first, second)
    arrays = {str(name): as_array(values, str(name)) for name, values in source.items()}
    return from_named_arrays(arrays, "the arrays")


def _from_torch(dataset: Any) -> Samples:
    indexed = isinstance(dataset, Sized) and not isinstance(dataset, torch.utils.data.IterableDataset)
    items: Iterable[Any] = map(dataset.__getitem__, range(len(dataset))) if indexed else dataset
    inputs, labels = list[NDArray[Any]](), list[NDArray[Any]]()
    for item in items:
        x, *rest = item if isinstance(item, tuple | list) else (item,)
        inputs.append(as_array(x, "An item"))
        labels.extend(as_array(label, "A label") for label in rest[:1])
        check_shape((len(dataset) if indexed else len(inputs), *inputs[0].shape), "The data set")
    samples = from_memory({"x": inputs} | ({"y": labels} if labels else {}))
    names = getattr(dataset, "classes", None)  # as torchvision's data sets have
    return (
        replace(samples, labels=samples.labels.named(list(map(str, names))))
        if samples.labels and names
        else samples
    )


def as_array(values: Any, name: str) -> NDArray[Any]:
    if isinstance(values, torch.Tensor):
        values = as_tensor(values, name).detach().cpu()
        values = (values.float() if values.is_floating_point() else values).numpy(force=True)
    try:
        array = np.asarray(values)
        if array.dtype == object and any(value is None or value != value for value in array.flat):
            raise ValueError("some of its values are missing")
        return np.array(array.tolist()) if array.dtype == object else array
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a rectangular array: {error}") from error
