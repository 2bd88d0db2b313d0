"""Matching an estimator's labels to the classes of a data set."""

from collections.abc import Sequence

from bulwarq.data import Schema
from bulwarq.data.labels import spelt
from bulwarq.data.names import listed, numbered
from bulwarq.errors import InputError


def class_order(labels: Sequence[object], schema: Schema) -> list[int]:
    """Return the place among `labels` of each class of the data.

    An estimator may have been fitted to the classes' names, to their numbers in the file, to their places
    from 0, or to -1 and +1 for two. Where these readings differ, the user must say.
    """
    own = label_names(labels)
    readings = [schema.class_names, tuple(map(str, schema.class_numbers or ())), numbered(schema.n_classes)]
    orders = {tuple(map(own.index, names)) for names in readings if sorted(names) == sorted(own)}
    if not orders and schema.n_classes == 2 and sorted(own) == ["-1", "1"]:
        orders = {(own.index("-1"), own.index("1"))}
    if len(orders) != 1:
        fault = "can be matched to them in two ways" if orders else "do not match them"
        raise InputError(
            f"The data's classes are {listed(schema.class_names)}, and the model's labels, {listed(own)}, "
            f"{fault}. Give data with the labels that the model was fitted to, in sorted order."
        )
    return list(orders.pop())


def label_names(labels: Sequence[object]) -> list[str]:
    """Spell labels as a data set would, so that 1.0 is "1"."""
    plain = [label.item() if hasattr(label, "item") else label for label in labels]
    return [str(label) if isinstance(label, float) and label % 1 else spelt(label) for label in plain]
