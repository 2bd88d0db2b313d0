"""Rows to predict. Each gets an answer, so that the output lines up with the input."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bulwarq.arguments.settings import checked
from bulwarq.data.conversion import rows_like
from bulwarq.data.features import Encoder
from bulwarq.data.names import Key, Keys, as_keys, listed
from bulwarq.data.options import DecimalMark, ReadOptions
from bulwarq.data.readers.images import Images
from bulwarq.data.schema import Schema, check_schema
from bulwarq.data.sources import Source, open_source, source_name
from bulwarq.output.text import counted

_CHUNK_VALUES = 2**20


@checked
def read_inputs(
    source: Source,
    schema: Schema,
    *,
    label: Key | None = None,
    ignore: Keys = (),
    decimal: DecimalMark | None = None,
    encoding: str | None = None,
) -> "Inputs":
    """Open `source` for a model with `schema` to predict: one row for each of its rows, labelled or not.

    Columns are matched by name. `label` and `ignore` set columns aside where a file has no header.
    """
    check_schema(schema)
    return Inputs(
        source, schema, ReadOptions(label, as_keys(ignore), (), decimal, encoding, schema.column_names)
    )


class Inputs:
    """Rows to predict. Iterate once, for tensors of bounded size in order; `notes` is then complete."""

    def __init__(self, source: Source, schema: Schema, options: ReadOptions) -> None:
        self._opened = open_source(source, options)
        self._schema, self._encoder, self._range = schema, Encoder(schema), _TrainingRange(schema)
        step = max(1, _CHUNK_VALUES // schema.n_features)
        chunks = (
            torch.from_numpy(
                self._range.inspected(self._encoder(replace(rows, x=rows.x[start : start + step])))
            )
            for rows in rows_like(self._opened, schema, options, source_name(source), step)
            for start in range(0, len(rows.x), step)  # categories can make a chunk of cells many times wider
        )
        self._chunks = chain(list(islice(chunks, 1)), chunks)  # a wrong file fails before any output

    def __iter__(self) -> Iterator[Tensor]:
        return self._chunks

    @property
    def files(self) -> tuple[str, ...]:
        """The name of each row, if the source is a set of image files."""
        return self._opened.files if isinstance(self._opened, Images) else ()

    @property
    def notes(self) -> tuple[str, ...]:
        opened = self._opened
        own = opened.notes(self._schema.input_shape) if isinstance(opened, Images) else opened.notes
        return (*own, *self._encoder.notes(), *self._range.notes())


class _TrainingRange:
    """Counts the rows with a value outside the bounds, or outside the training range by over its width."""

    def __init__(self, schema: Schema) -> None:
        lower, upper = (np.full(schema.n_features, side) for side in schema.bounds or (-np.inf, np.inf))
        lowest, highest = np.array(schema.ranges) if schema.ranges else (lower, upper)
        with np.errstate(over="ignore", invalid="ignore"):
            self._middle = np.nan_to_num((lowest + highest) / 2, posinf=0, neginf=0).clip(lower, upper)
            if len(schema.input_shape) > 1:  # pixels share one range
                lowest, highest = lowest.min(), highest.max()
            self._lower = np.maximum(lower, 2 * lowest - highest).astype(np.float32)
            self._upper = np.minimum(upper, 2 * highest - lowest).astype(np.float32)
        self._names, self._far_features = schema.feature_names, np.zeros(schema.n_features, bool)
        self._n_rows = self._n_filled = self._n_far = self._first_far = 0

    def inspected(self, x: NDArray[np.float32]) -> NDArray[np.float32]:
        """Count the far rows of a chunk. Fill the gaps for which the model has no rule of its own."""
        if x.dtype.kind == "c":  # states have been checked, and have no units to get wrong
            return x
        rows = x.reshape(len(x), -1)
        if (gaps := ~np.isfinite(rows)).any():
            rows = np.where(gaps, self._middle.astype(np.float32), rows)
            self._n_filled += int(gaps.sum())
        if (far := (rows < self._lower) | (rows > self._upper)).any():
            self._first_far = self._first_far or self._n_rows + int(far.any(1).argmax()) + 1
            self._n_far += int(far.any(1).sum())
            self._far_features |= far.any(0)
        self._n_rows += len(rows)
        return rows.reshape(x.shape)

    def notes(self) -> Iterator[str]:
        if self._n_filled:
            values = counted(self._n_filled, "empty or infinite value")
            yield f"Filled {values} with the middle of the training range, or with 0 if that is unknown."
        if self._n_far:
            names = [name for name, far in zip(self._names or (), self._far_features, strict=False) if far]
            yield (
                f"Found {counted(self._n_far, 'row')} far outside the training range"
                f"{f' of {listed(names)}' if names else ''} (first: row {self._first_far:,}, counting from "
                "1). The model's answers there mean little. Check the units."
            )
