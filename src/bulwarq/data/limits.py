"""How much Bulwarq will read. Sizes are checked from headers, before anything is allocated."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bulwarq.errors import InputError, LimitError

MAX_BYTES = 2**31  # of a file, and of what it unpacks to
MAX_VALUES = 2**29  # rows times features: 2 GiB of float32
MAX_FEATURES = 2**18  # a colour image of 256 x 256 fits
MAX_PIXELS = 2**26  # in one image, before it is resized
MAX_CATEGORIES = 1000  # in one column
MAX_CLASSES = 1000


def check_bytes(n_bytes: int, what: str) -> None:
    """Refuse a file, or the contents of an archive, past the size limit."""
    if n_bytes > MAX_BYTES:
        raise LimitError(
            f"{what} is over the limit of {MAX_BYTES / 2**30:g} GiB. Use a sample of it, or split it."
        )


def check_shape(shape: Sequence[int], what: str) -> None:
    """Refuse an array [rows, ...] with too many features or values."""
    n_features = math.prod(shape[1:])
    if n_features > MAX_FEATURES:
        raise LimitError(
            f"{what} has {n_features:,} features per row, and the limit is {MAX_FEATURES:,}. "
            "Shrink the images, or use fewer columns."
        )
    if shape and shape[0] * max(n_features, 1) > MAX_VALUES:
        raise LimitError(
            f"{what} has {shape[0]:,} rows of {n_features:,} features, and the limit is {MAX_VALUES:,} "
            "values in all. Use a sample of the rows."
        )


def check_resolution(values: NDArray[Any], what: str) -> None:
    """Refuse a feature whose values lie so close together, for their size, that float32 would erase it."""
    if values.dtype.itemsize < 4 or values.dtype == np.float32:
        return
    sample = values[:: len(values) // 2000 + 1].astype(float)
    sample = np.sort(sample[np.abs(sample) < np.finfo(np.float32).max])
    rounded, quarter = sample.astype(np.float32), len(sample) // 4
    steps = np.diff(sample) > 1e-14 * np.abs(sample[1:])  # smaller ones are the noise of float64
    if 2 * np.count_nonzero(steps & (np.diff(rounded) == 0)) <= np.count_nonzero(steps):
        return
    if np.abs(rounded - sample).max() > 0.1 * (sample[-1 - quarter] - sample[quarter]):
        middle = sample[len(sample) // 2]
        raise InputError(
            f"{what} has values near {middle:.12g}, where float32 has steps of "
            f"{abs(np.spacing(np.float32(middle))):.3g}, so most of its differences would be lost. Subtract "
            f"a constant such as {middle:.12g} from it, here and in later data, or leave it out."
        )


def check_resolutions(x: NDArray[Any], what: str) -> None:
    """Do as `check_resolution` for each feature of flat rows."""
    for feature in range(x.shape[1] if x.ndim == 2 else 0):
        check_resolution(x[:, feature], f"Feature {feature} of {what}")
