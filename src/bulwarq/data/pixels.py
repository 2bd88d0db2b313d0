"""Images that come as arrays, or as the rows of a table."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bulwarq.data.limits import check_shape
from bulwarq.data.samples import Samples
from bulwarq.errors import InputError, option
from bulwarq.output.text import counted

Shape = tuple[int, ...]

_SMALLEST_SIDE = 8
_CLEAR_LEAD = 0.15  # in correlation. Chance gives about 0.04 with ten rows of the smallest images


def channels_first(x: NDArray[Any]) -> NDArray[Any]:
    """Lay images out as [N, H, W] or [N, C, H, W]. Leave other arrays as they are."""
    if x.ndim == 4 and x.shape[3] in (1, 3, 4) and x.shape[1] not in (1, 3):
        x = x.transpose(0, 3, 1, 2)
    return x[:, 0] if x.ndim == 4 and x.shape[1] == 1 else x


def image_shape(x: NDArray[Any]) -> Shape | None:
    """Return the shape of the square images that flat rows hold, if their values prove them to be such.

    In an image, a pixel resembles the one a whole line later, just below it, far more than the one half a
    line later. Spectra, fingerprints and questionnaires of the same width do not.
    """
    grey, colour = math.isqrt(x.shape[1]), math.isqrt(x.shape[1] // 3)
    strides: dict[Shape, tuple[int, int]] = {  # the side, and the columns from one pixel to the next
        (grey, grey): (grey, 1),
        (3, colour, colour): (colour, 1),
        (colour, colour, 3): (colour, 3),
    }
    shapes = [shape for shape in strides if math.prod(shape) == x.shape[1] and shape[1] >= _SMALLEST_SIDE]
    if not shapes or not (0 <= x.min() < x.max() <= 1 or _are_bytes(x)):
        return None
    sample = x[:: len(x) // 500 + 1].astype(np.float32)
    sample -= sample.mean(0)

    def correlation(shape: Shape, n_pixels: int) -> float:
        lag = n_pixels * strides[shape][1]
        return float(np.vdot(sample[:, lag:], sample[:, :-lag]) / (np.vdot(sample, sample) or 1))

    best = max(shapes, key=lambda shape: correlation(shape, shape[1]))
    beside, far, below = (correlation(best, n_pixels) for n_pixels in (1, best[1] // 2, best[1]))
    return best if min(beside, below) > max(far, 0) + _CLEAR_LEAD else None


def table_images(table: Samples, size: tuple[int, int] | None) -> Samples:
    """Return a table's rows as images if their values, their names or a `size` say so. Else return it."""
    x, side = table.x, math.isqrt(len(table.names))
    if table.levels:
        return table
    told = size or all(name.lower().startswith("pixel") for name in table.names)
    shape = size if size and math.prod(size) == len(table.names) else image_shape(x)
    if not shape and told and side**2 == len(table.names) and side >= _SMALLEST_SIDE:
        shape = (side, side)
    if not shape or not np.isfinite(x.sum()):
        return table
    x = x.astype(np.uint8, order="C") if x.max() > 127 and _are_bytes(x) else x
    return replace(table, x=channels_first(x.reshape(-1, *shape)), source_shape=shape).noting(
        f"Read the {len(table.names):,} columns as images of shape {shape}. "
        f"To train on them as columns, pass {option('keep', table.names[0])}."
    )


def unit_pixels(x: NDArray[np.float32]) -> NDArray[Any]:
    """Bring a table's pixels to a form that means 0 to 1. Most decide the scale, so a stray value cannot."""
    if 2 * np.count_nonzero(x > 1) <= np.count_nonzero(x > 0):
        return x
    return x.astype(np.uint8) if _are_bytes(x) else x / 255


def resized(samples: Samples, size: Shape, name: str) -> Samples:
    """Resize arrays of images as image files are. Pillow gives every machine the same values to hash."""
    from PIL import Image

    x = samples.x
    if x.ndim not in (3, 4):
        raise InputError(
            f"{option('image_size')} resizes images, but {name} has rows of shape {x.shape[1:]}. Leave it "
            "out, or give arrays of shape (rows, height, width), or a table of pixels and their exact size."
        )
    if x.shape[-2:] == size:
        return samples
    check_shape(shape := (*x.shape[:-2], *size), f"{name}, resized,")
    result = np.empty(shape, np.uint8 if x.dtype == np.uint8 and x.max() > 1 else np.float32)
    for index in np.ndindex(x.shape[:-2]):
        plane = Image.fromarray(x[index].astype(result.dtype))
        result[index] = plane.resize((size[1], size[0]), Image.Resampling.BILINEAR)
    note = f"Resized {counted(len(x), 'image')} to {size[1]} x {size[0]} pixels."
    return replace(samples, x=result, source_shape=samples.source_shape or x.shape[1:]).noting(note)


def _are_bytes(x: NDArray[Any]) -> bool:
    return bool(0 <= x.min() <= x.max() <= 255 and (x.astype(np.uint8) == x).all())
