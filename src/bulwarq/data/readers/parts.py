"""Telling inputs from labels, and training rows from test rows, by the names of arrays."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bulwarq.data.labels import Labels
from bulwarq.data.limits import check_shape
from bulwarq.data.names import listed, quoted
from bulwarq.data.pixels import channels_first
from bulwarq.data.samples import Samples
from bulwarq.errors import InputError

Arrays = dict[str, NDArray[Any]]

_PARTS = {
    "validation": {"val", "valid", "validation"},
    "test": {"test", "testing", "t10k"},
    "train": {"train", "training"},
}
_ROLES = {  # labels first, since "image_labels" are labels
    "labels": {"y", "label", "labels", "target", "targets", "gnd"},
    "inputs": {"x", "img", "imgs", "image", "images", "data", "features", "inputs", "fea"},
}


def part_of(name: str) -> str | None:
    """Return "train", "test" or "validation" if a word of `name` says so."""
    return _meaning(name, _PARTS)


def role_of(name: str) -> str | None:
    """Return "inputs" or "labels" if a word of `name` says so."""
    return None if "names" in name.lower() else _meaning(name, _ROLES)


def from_named_arrays(arrays: Arrays, what: str) -> Samples:
    """Join arrays named like x_train, train-labels-idx1-ubyte or images."""
    used = _roles(arrays, what)
    parts = [part for part in ("train", "test") if (part, "inputs") in used]
    if "test" not in parts and ("validation", "inputs") in used:
        parts.append("validation")
    chosen: list[str | None] = [*parts] or [None]
    if (chosen[0], "inputs") not in used:
        raise InputError(
            f"{what} holds {listed(list(arrays)) or 'no arrays'}. Name the arrays x and y, "
            "or x_train, y_train, x_test and y_test."
        )
    x_names = [used[part, "inputs"] for part in chosen]
    y_names = [used[part, "labels"] for part in chosen if (part, "labels") in used]
    inputs = [_inputs(arrays[name], f"{quoted(name)} in {what}") for name in x_names]
    if inputs[0].shape[1:] != inputs[-1].shape[1:] or (inputs[0].dtype == "u1") != (inputs[-1].dtype == "u1"):
        raise InputError(
            f"{listed(x_names)} in {what} differ in the shape or type of a row. Save them alike."
        )
    x = inputs[0] if len(inputs) == 1 else np.concatenate(inputs)
    check_shape(x.shape, what)
    labels = _labels(arrays, x_names, y_names, what) if len(y_names) == len(x_names) else None
    unused = [name for name in arrays if name not in x_names + y_names]
    if labels and "class_names" in unused:
        unused.remove("class_names")
        labels = labels.named(arrays["class_names"].astype(str).ravel().tolist())
    return Samples(
        x,
        labels,
        test=np.arange(len(x)) >= len(inputs[0]) if len(inputs) == 2 else None,
        notes=(f"Did not use {listed(unused)}.",) if unused else (),
    )


def _roles(arrays: Arrays, what: str) -> dict[tuple[str | None, str], str]:
    if len(arrays) == 1:
        return {(None, "inputs"): next(iter(arrays))}
    if list(arrays) == ["arr_0", "arr_1"]:
        return {(None, "inputs"): "arr_0", (None, "labels"): "arr_1"}
    used: dict[tuple[str | None, str], str] = {}
    for name in arrays:
        role = role_of(name)
        if role and (other := used.setdefault((part_of(name), role), name)) != name:
            raise InputError(f"{listed([other, name])} in {what} could both be the {role}. Remove one.")
    return used


def _meaning(name: str, vocabulary: dict[str, set[str]]) -> str | None:
    words = re.split("[^a-z0-9]+", re.sub("(?<=[a-z])(?=[A-Z])|(?<=^[xyXY])(?=[tT])", " ", name).lower())
    return next((meaning for meaning, known in vocabulary.items() if known.intersection(words)), None)


def _inputs(x: NDArray[Any], what: str) -> NDArray[Any]:
    """Check an array of inputs, and lay images out as [N, H, W] or [N, C, H, W]."""
    if x.dtype.kind not in "biufc" or x.ndim < 2 or not x.size:
        raise InputError(f"{what} has shape {x.shape} and type {x.dtype}, but must hold rows of numbers.")
    return channels_first(x)


def _labels(arrays: Arrays, x_names: list[str], y_names: list[str], what: str) -> Labels:
    for x_name, y_name in zip(x_names, y_names, strict=True):
        if arrays[y_name].shape[:1] != arrays[x_name].shape[:1]:
            raise InputError(
                f"{quoted(y_name)} in {what} has shape {arrays[y_name].shape}, but must hold a label for "
                f"each of the {len(arrays[x_name]):,} rows of {quoted(x_name)}."
            )
    try:
        return Labels.of(np.concatenate([arrays[name] for name in y_names]), f"{listed(y_names)} in {what}")
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(f"{listed(y_names)} in {what} must hold labels of one type: {error}") from error
