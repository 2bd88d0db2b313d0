"""Bringing any source into the form that a trained model expects."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from bulwarq.arguments.tensors import check_finite
from bulwarq.data.dataset import check_bounds
from bulwarq.data.features import Encoder
from bulwarq.data.labels import NONE
from bulwarq.data.names import listed
from bulwarq.data.options import ReadOptions
from bulwarq.data.pixels import channels_first, resized, unit_pixels
from bulwarq.data.readers.images import Images
from bulwarq.data.samples import PIXELS, Samples
from bulwarq.data.schema import Schema, check_schema
from bulwarq.data.sources import Source, open_source, source_name
from bulwarq.errors import InputError
from bulwarq.output.text import counted


def labelled_like(source: Source, schema: Schema, options: ReadOptions, *, for_training: bool) -> Samples:
    """Read the rows that have one of the model's classes, with the model's columns and class numbers."""
    check_schema(schema)
    opened, name = open_source(source, replace(options, expected=schema.column_names)), source_name(source)
    if isinstance(opened, Samples | Images):
        options.refuse_columns(name)
        samples = opened.labelled(schema.input_shape, None) if isinstance(opened, Images) else opened
        samples = shaped(samples, schema, name)
    else:
        from bulwarq.data.tables.model_columns import labelled

        samples = with_images(labelled(opened, schema, options), schema, name)
    own = samples.require_labels(name)
    labels = own.matched(schema)
    if len(others := own.codes[(labels.codes == NONE) & (own.codes != NONE)]):
        unknown = listed([own.names[code] for code in np.unique(others)], 30)
        if for_training and not schema.class_subset:
            raise InputError(
                f"The model's classes are {listed(schema.class_names)}, but the data also has {unknown}. "
                "Remove those rows, or train a new model."
            )
        samples = samples.noting(
            f"Left out {counted(len(others), 'row')} of classes that the model was not trained on: {unknown}."
        )
    return replace(samples, labels=labels).take(labels.codes != NONE)


def with_images(table: Samples, schema: Schema, name: str) -> Samples:
    """Return a table's rows as images if the model takes images, and otherwise as they are."""
    if len(schema.input_shape) == 1:
        return table
    x = unit_pixels(table.x) if schema.bounds == PIXELS else table.x
    shape = schema.source_shape if schema.columns else None
    x = channels_first(x.reshape(len(x), *shape)) if shape else x
    return shaped(replace(table, x=x), schema, name)


def shaped(samples: Samples, schema: Schema, name: str) -> Samples:
    """Take arrays to be the model's features already, or else images to resize as its training ones were."""
    if (source := schema.source_shape) and samples.x.shape[1:] in (source, (source[-1], *source[:-1])):
        samples = resized(samples, schema.input_shape[-2:], name)
    shape, wanted = samples.x.shape[1:], schema.input_shape
    sides = [[side for side in each if side > 1] for each in (shape, wanted)]
    if math.prod(shape) != schema.n_features or (sides[0] != sides[1] and min(map(len, sides)) > 1):
        raise InputError(
            f"{name} has rows of shape {shape}, but the model takes {wanted}. Give data like its own."
        )
    return replace(samples.as_floats(pixels=schema.bounds == PIXELS), names=())


def checked_inputs(samples: Samples, encoder: Encoder, name: str) -> Tensor:
    """Return the model's inputs, refusing any that are not finite or lie outside its bounds."""
    inputs = torch.from_numpy(encoder(samples))
    check_finite(inputs, name)
    check_bounds(inputs, encoder.schema, name)
    return inputs
