"""Bringing any source into the form that a trained model expects."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice

import numpy as np
import torch
from torch import Tensor

from bulwarq.data.dataset import check_bounds
from bulwarq.data.encoding import Encoder
from bulwarq.data.labels import NONE
from bulwarq.data.names import Key, Keys, as_keys
from bulwarq.data.readers.images import Images
from bulwarq.data.samples import PIXELS, Samples
from bulwarq.data.schema import Schema, check_schema
from bulwarq.data.sources import Source, open_source, source_name
from bulwarq.errors import InputError
from bulwarq.tensors import check_finite
from bulwarq.text import counted

_CHUNK_VALUES = 2**20


class Inputs:
    """Rows to predict. Iterate once, for tensors of bounded size in order; `notes` is then complete."""

    def __init__(
        self, source: Source, schema: Schema, label: Key | None, ignore: Keys, decimal: str | None
    ) -> None:
        self._opened = open_source(source, schema.column_names, decimal)
        self._schema, self._name, self._encoder = schema, source_name(source), Encoder(schema.columns)
        pieces = self._read(label, ignore, max(1, _CHUNK_VALUES // schema.n_features))
        chunks = (features(samples, schema, self._encoder, self._name) for samples in pieces)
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
        return (*own, *self._encoder.notes())

    def _read(self, label: Key | None, ignore: Keys, step: int) -> Iterator[Samples]:
        opened, schema = self._opened, self._schema
        if isinstance(opened, Images):
            for x in opened.pixels(opened.files, schema.input_shape, step):
                yield _shaped(Samples(x), schema, self._name)
            return
        if isinstance(opened, Samples):
            pieces: Iterable[Samples] = [_shaped(opened, schema, self._name)]
        else:
            from bulwarq.data.tables.matching import unlabelled

            pieces = unlabelled(opened, schema, label, ignore)
        for samples in pieces:  # categories can make a chunk of cells many times wider
            for start in range(0, len(samples.x), step):
                yield replace(samples, x=samples.x[start : start + step])


def read_inputs(
    source: Source,
    schema: Schema,
    *,
    label: Key | None = None,
    ignore: Keys = (),
    decimal: str | None = None,
    encoding: str | None = None,
) -> Inputs:
    """Open `source` for a model with `schema` to predict: a row for each of its rows, labelled or not.

    Columns are matched by name. `label` and `ignore` set columns aside where a file has no header.
    """
    check_schema(schema)
    return Inputs(source, schema, label, ignore, decimal)


def labelled_like(
    source: Source, schema: Schema, label: Key | None, ignore: Keys, decimal: str | None
) -> Samples:
    """Read the rows that have one of the model's classes, with the model's columns and class numbers."""
    check_schema(schema)
    opened, name = open_source(source, schema.column_names, decimal), source_name(source)
    if isinstance(opened, Samples | Images):
        refuse_table_options(label, ignore, name)
        samples = opened.labelled(schema.input_shape, None) if isinstance(opened, Images) else opened
        samples = _shaped(samples, schema, name)
    else:
        from bulwarq.data.tables.matching import labelled

        samples = labelled(opened, schema, label, ignore)
    own = samples.require_labels(name)
    labels = own.matched(schema)
    if n_others := int((labels.codes == NONE).sum() - (own.codes == NONE).sum()):
        samples = samples.noting(
            f"Left out {counted(n_others, 'row')} of classes that the model was not trained on."
        )
    return replace(samples, labels=labels).take(labels.codes != NONE)


def features(samples: Samples, schema: Schema, encoder: Encoder, name: str) -> Tensor:
    """Return checked inputs for the model. Arrays are taken to be its features already."""
    x = (
        encoder(samples)
        if schema.columns and samples.names
        else np.require(samples.x, requirements=["C", "W"])
    )
    inputs = torch.from_numpy(x).reshape(len(x), *schema.input_shape)
    check_finite(inputs, name)
    check_bounds(inputs, schema, name)
    return inputs


def refuse_table_options(label: Key | None, ignore: Keys, name: str) -> None:
    """Refuse options that would otherwise have no effect."""
    if label is not None or as_keys(ignore):
        raise InputError(
            f"--label and --ignore choose among a file's columns, and {name} has its own labels. Drop them."
        )


def _shaped(samples: Samples, schema: Schema, name: str) -> Samples:
    shape, wanted = samples.x.shape[1:], schema.input_shape
    sides = [[side for side in each if side > 1] for each in (shape, wanted)]
    if math.prod(shape) != schema.n_features or (sides[0] != sides[1] and min(map(len, sides)) > 1):
        raise InputError(
            f"{name} has rows of shape {shape}, but the model takes {wanted}. Give data like its own."
        )
    return replace(samples.as_floats(pixels=schema.bounds == PIXELS), names=())
