"""From a source to a `Dataset`: for a new model, or as a trained one expects it."""

from dataclasses import replace
from numbers import Integral

import numpy as np
import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from bulwarq.data.conforming import features, labelled_like, refuse_table_options
from bulwarq.data.dataset import Dataset
from bulwarq.data.encoding import Encoder, fit_columns
from bulwarq.data.holdout import held_out_rows, unseen_rows
from bulwarq.data.labels import NONE, Labels
from bulwarq.data.names import Key, Keys, listed, numbered, places
from bulwarq.data.readers.images import Images
from bulwarq.data.samples import PIXELS, Mask, Samples
from bulwarq.data.schema import Schema
from bulwarq.data.sources import Source, open_source, source_name
from bulwarq.errors import InputError
from bulwarq.settings import Settings, validated


class _Options(Settings):
    seed: NonNegativeInt
    stratify: bool
    image_size: tuple[PositiveInt, PositiveInt] | None


def load_data(
    source: Source,
    *,
    label: Key | None = None,
    ignore: Keys = (),
    keep: Keys = (),
    classes: Keys | None = None,
    fixed: Keys = (),
    seed: int = 0,
    stratify: bool = True,
    decimal: str | None = None,
    encoding: str | None = None,
    image_size: int | tuple[int, int] | None = None,
    like: Schema | None = None,
) -> Dataset:
    """Read a data set for training. Its `notes` say what was decided or changed on the way.

    `source` is a path, a name such as "iris" or "mnist", a DataFrame, arrays (x, y) or a torch `Dataset`.
    Unless it has a test part of its own, `seed` picks a fifth of each class to hold out. With
    `stratify=False` it picks a fifth of all rows and reads no label, as a sealed model's guarantee needs.

    `label`, `ignore` and `fixed` take a table's columns by name, or by position from 0. Fixed ones are
    beyond an attacker's reach. `classes` keeps only those classes, in that order. `decimal` is "." or
    ",", for a table that does not show which it uses. `image_size` is (height, width) for image files.

    To train a model further, pass its schema as `like`. No row that it was trained on is then held out.
    """
    size = (image_size, image_size) if isinstance(image_size, Integral) else image_size
    options, name = validated(_Options, seed=seed, stratify=stratify, image_size=size), source_name(source)
    if like is None:
        samples = _new_samples(source, label, ignore, classes, decimal, options.image_size)
    elif classes is None and image_size is None:
        samples = labelled_like(source, like, label, ignore, decimal)
    else:
        raise InputError("A trained model keeps its classes and its image size. Leave those options out.")
    labels, pixels = samples.require_labels(name), samples.holds_pixels
    samples = samples.as_floats(pixels=pixels)
    test, splits, note = held_out_rows(
        samples, labels, like.splits if like else (), options.seed, options.stratify, name
    )
    schema = like or _fitted(samples, labels, ~test, pixels, class_subset=classes is not None)
    encoder = Encoder(schema.columns)
    x = features(samples, schema, encoder, name)
    notes = (*samples.notes, *encoder.notes(), note, *_rare_classes(labels, test))
    del samples  # as large as x, which is about to be copied
    data = _dataset(x, labels, test, schema, name, notes)
    ranges = [side.flatten().tolist() for side in data.ranges]
    changes = {
        "ranges": schema.ranges or ranges,
        "splits": splits,
        "fixed_features": _fixed_features(schema, fixed),
    }
    return replace(data, schema=validated(Schema, **dict(schema) | changes))


def load_audit_data(
    source: Source,
    schema: Schema,
    *,
    label: Key | None = None,
    ignore: Keys = (),
    decimal: str | None = None,
    encoding: str | None = None,
) -> Dataset:
    """Read the rows on which to audit a model with `schema`, as the test rows of a `Dataset`.

    They are a source's own test part, or else all its rows, less any that the model may have been trained
    on. A note says which. A file that is scored whole leaves no training rows.
    """
    samples, name = labelled_like(source, schema, label, ignore, decimal), source_name(source)
    labels = samples.require_labels(name)
    test, note = unseen_rows(samples, labels, schema.splits, name)
    if not test.any():
        raise InputError(f"{name} holds only rows that the model may have been trained on. Give other rows.")
    encoder = Encoder(schema.columns)
    x = features(samples, schema, encoder, name)
    return _dataset(x, labels, test, schema, name, (*samples.notes, *encoder.notes(), note))


def _new_samples(
    source: Source,
    label: Key | None,
    ignore: Keys,
    classes: Keys | None,
    decimal: str | None,
    size: tuple[int, int] | None,
) -> Samples:
    known = [label] if isinstance(label, str) and not label.lstrip("-").isdecimal() else []
    opened, name = open_source(source, known, decimal), source_name(source)
    if size and not isinstance(opened, Images):
        raise InputError(f"--image-size resizes image files, and {name} has none. Leave it out.")
    if isinstance(opened, Samples | Images):
        refuse_table_options(label, ignore, name)
        samples = opened.labelled(None, size) if isinstance(opened, Images) else opened
    else:
        from bulwarq.data.tables.selection import select

        samples = select(opened, label, ignore)
    labels = samples.require_labels(name)
    if classes is not None:
        n_labelled, labels = (labels.codes != NONE).sum(), labels.picked(classes)
        samples = samples.noting(
            f"Kept the {(labels.codes != NONE).sum():,} of {n_labelled:,} rows in the chosen classes."
        )
    if len(labels.names) < 2:
        raise InputError(
            f"Every row of {name} has the class {listed(labels.names)}. Give rows of two classes or more."
        )
    return replace(samples, labels=labels).take(labels.codes != NONE)


def _fitted(samples: Samples, labels: Labels, train: Mask, pixels: bool, *, class_subset: bool) -> Schema:
    columns = fit_columns(samples, train) if samples.names else ()
    names = [name for column in columns for name in column.feature_names]
    return validated(
        Schema,
        input_shape=(len(names),) if columns else samples.x.shape[1:],
        class_names=labels.names,
        class_numbers=labels.numbers,
        class_subset=class_subset,
        bounds=PIXELS if pixels else None,
        feature_names=names or None,
        columns=columns,
        header=samples.header,
        label=samples.label,
    )


def _fixed_features(schema: Schema, fixed: Keys) -> list[int]:
    """Add the features that the user marks, and every category, to those already fixed."""
    if not schema.columns:
        names = schema.feature_names or numbered(schema.n_features)
        return sorted({*schema.fixed_features, *places(fixed, names, "feature")})
    marked = {schema.header[place] for place in places(fixed, schema.header, "column")}
    owners = [column for column in schema.columns for _ in column.feature_names]
    added = [feature for feature, column in enumerate(owners) if column.categories or column.name in marked]
    return sorted({*schema.fixed_features, *added})


def _rare_classes(labels: Labels, test: Mask) -> list[str]:
    notes = []
    for part, rows in {"training": ~test, "test": test}.items():
        counts = np.bincount(labels.codes[rows], minlength=len(labels.names))
        if absent := [labels.names[code] for code in np.flatnonzero(counts == 0)]:
            notes.append(f"No {part} row has the class {listed(absent)}.")
    return notes


def _dataset(
    x: Tensor, labels: Labels, test: Mask, schema: Schema, name: str, notes: tuple[str, ...]
) -> Dataset:
    y, held = torch.from_numpy(labels.codes), torch.from_numpy(test)
    return Dataset(x[~held], y[~held], x[held], y[held], schema, name, notes)
