"""Moving numbers between the callers' matrices, with one row per sample, and the kernel's rows of lanes."""

from typing import Any

from bulwarq.engine.compilation import compiled, inlined
from bulwarq.engine.lanes import lane_count, load, pointer, splat, store
from bulwarq.engine.shuffles import interleave, load_part, store_part, transpose
from bulwarq.engine.stages import scattered
from bulwarq.engine.sweeps import at

_stored = inlined(scattered)


@compiled
def clear(rows: Any, first: int, last: int) -> None:
    """Fill rows `first` to `last` with zeros."""
    for row in range(first, last):
        store(rows, row, 0.0)


@compiled
def copy(source: Any, sink: Any, first: int, last: int) -> None:
    """Copy rows `first` to `last`."""
    for row in range(first, last):
        store(sink, row, load(source, row))


@compiled
def samples_to_lanes(matrix: Any, first: int, rows: Any, stride: int) -> None:
    """Put column c of the samples from `first` on into row `stride * c`. Spare lanes and rows get zeros."""
    width, n_columns = lane_count(rows), matrix.shape[1]
    for column in range(0, n_columns, width):
        for lane in range(width):
            count = min(width, n_columns - column) * (first + lane < len(matrix))
            numbers = load_part(pointer(matrix, (first + lane) * n_columns + column), count)
            store(rows, stride * (column + lane), numbers)
        transpose(rows, stride * column, (stride, 2 * stride, 4 * stride, 8 * stride))


@compiled
def lanes_to_samples(matrix: Any, first: int, rows: Any, stride: int) -> None:
    """The reverse of `samples_to_lanes`. It leaves `rows` in disorder."""
    width, n_columns = lane_count(rows), matrix.shape[1]
    for column in range(0, n_columns, width):
        transpose(rows, stride * column, (stride, 2 * stride, 4 * stride, 8 * stride))
        for lane in range(min(width, len(matrix) - first)):
            numbers = load(rows, stride * (column + lane))
            store_part(
                pointer(matrix, (first + lane) * n_columns + column), min(width, n_columns - column), numbers
            )


@compiled
def spread(sample: Any, real: bool, state: Any, first: int, last: int, scale: float) -> None:
    """Fill amplitude rows `first` to `last` from one sample's real or interleaved numbers, times `scale`."""
    for row in range(first, last):
        if real:
            store(state, 2 * _stored(row), scale * load(sample, row))
            store(state, 2 * _stored(row) + 1, 0.0)
        else:
            store(state, at(_stored(row)), scale * interleave(load(sample, at(row)), True))


@compiled
def collect(sample: Any, real: bool, state: Any, first: int, last: int) -> None:
    """The reverse of `spread`."""
    for row in range(first, last):
        if real:
            store(sample, row, load(state, 2 * _stored(row)))
        else:
            store(sample, at(row), interleave(load(state, at(_stored(row))), False))


@compiled
def squares(rows: Any, first: int, last: int) -> Any:
    """Return the sum of the squares of rows `first` to `last`, lane by lane."""
    outer = splat(rows, 0.0)
    for block in range(first, last, 128):  # short sums keep their digits
        inner = splat(rows, 0.0)
        for row in range(block, min(last, block + 128)):
            inner = inner + load(rows, row) * load(rows, row)
        outer = outer + inner
    return outer
