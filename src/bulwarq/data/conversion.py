"""Bringing any source into the form that a trained model expects."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from bulwarq.data.labels import NONE
from bulwarq.data.names import listed
from bulwarq.data.options import ReadOptions
from bulwarq.data.pixels import channels_first, resized, unit_pixels
from bulwarq.data.readers.images import Images
from bulwarq.data.samples import PIXELS, Samples
from bulwarq.data.schema import Schema, check_schema
from bulwarq.data.sources import Opened, Source, open_source, source_name
from bulwarq.errors import InputError
from bulwarq.output.text import counted


def rows_like(
    opened: Opened, schema: Schema, options: ReadOptions, name: str, step: int | None
) -> Iterator[Samples]:
    """Yield rows in the model's form: whole and with labels, or with a `step`, in pieces and without."""
    if isinstance(opened, Samples):
        yield _shaped(opened, schema, name)
    elif isinstance(opened, Images) and step:
        for x in opened.pixels(opened.files, schema.input_shape, step):
            yield _shaped(Samples(x), schema, name)
    elif isinstance(opened, Images):
        yield _shaped(opened.labelled(schema.input_shape, None), schema, name)
    else:
        from bulwarq.data.tables.model_columns import model_rows

        for table in model_rows(opened, schema, options, labelled=not step):
            yield table if len(schema.input_shape) == 1 else _shaped(_as_images(table, schema), schema, name)


def labelled_like(source: Source, schema: Schema, options: ReadOptions, *, for_training: bool) -> Samples:
    """Read the rows that have one of the model's classes, with the model's columns and class numbers."""
    check_schema(schema)
    opened, name = open_source(source, replace(options, expected=schema.column_names)), source_name(source)
    if isinstance(opened, Samples | Images):
        options.refuse_columns(name)
    (samples,) = rows_like(opened, schema, options, name, None)
    own = samples.require_labels(name)
    labels = own.matched(schema)
    if len(others := own.codes[(labels.codes == NONE) & (own.codes != NONE)]):
        unknown = listed([own.names[code] for code in np.unique(others)], 30)
        if for_training and not schema.class_subset:
            raise InputError(
                f"The model's classes are {listed(schema.class_names)}, but the data also has {unknown}. "
                "Remove those rows, or train a new model."
            )
        samples = replace(samples, n_unknown=0 if schema.class_subset else len(others)).noting(
            f"Left out {counted(len(others), 'row')} of classes that the model was not trained on: {unknown}."
        )
    return replace(samples, labels=labels).take(labels.codes != NONE)


def _as_images(table: Samples, schema: Schema) -> Samples:
    x = unit_pixels(table.x) if schema.bounds == PIXELS else table.x
    shape = schema.source_shape if schema.columns else None
    return replace(table, x=channels_first(x.reshape(len(x), *shape)) if shape else x)


def _shaped(samples: Samples, schema: Schema, name: str) -> Samples:
    """Take arrays to be the model's features already, or else images to resize as its training ones were."""
    if schema.states:
        samples = samples.as_states(name)
    elif samples.holds_states:
        raise InputError(
            f"{name} holds complex numbers, but the model takes real features. Give data like its own, "
            "or train a new model on the states."
        )
    if (source := schema.source_shape) and samples.x.shape[1:] in (source, (source[-1], *source[:-1])):
        samples = resized(samples, schema.input_shape[-2:], name)
    shape, wanted = samples.x.shape[1:], schema.input_shape
    sides = [[side for side in each if side > 1] for each in (shape, wanted)]
    if math.prod(shape) != schema.n_features or (sides[0] != sides[1] and min(map(len, sides)) > 1):
        raise InputError(
            f"{name} has rows of shape {shape}, but the model takes {wanted}. Give data like its own."
        )
    return replace(samples.as_floats(pixels=schema.bounds == PIXELS), names=())
