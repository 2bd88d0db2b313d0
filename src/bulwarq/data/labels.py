"""Labels as files give them, and their way to 0..K-1."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from bulwarq.arguments.tensors import is_one_hot
from bulwarq.data.limits import MAX_CLASSES
from bulwarq.data.names import Keys, Lookup, as_keys, folded, listed, numbered, places, tidy
from bulwarq.data.schema import Schema
from bulwarq.errors import InputError, LimitError

NONE = -1  # the code of a row that has no class


@dataclass(frozen=True)
class Labels:
    """Each row's class, as an index into `names`."""

    codes: NDArray[np.int64]
    names: tuple[str, ...]
    numbers: tuple[int, ...] | None = None  # the file's own labels, where `names` replace them

    @classmethod
    def of(cls, values: NDArray[Any], what: str) -> Self:
        """Read an array of whole numbers, text or one-hot rows."""
        values = as_column(values)
        if values.ndim != 1:
            raise InputError(f"{what} has shape {values.shape}, but must hold one label per row.")
        if values.dtype.kind == "f" and len(
            odd := np.flatnonzero(~np.isfinite(values) | (values != values.round()))
        ):
            raise InputError(f"{what} is {values[odd[0]]} in row {odd[0]}. Labels are whole numbers or text.")
        distinct = np.unique(values)
        levels = [spelt(value) for value in distinct[: MAX_CLASSES + 1].tolist()]
        return cls.from_levels(distinct.searchsorted(values), levels, what)

    @classmethod
    def from_levels(cls, codes: NDArray[Any], levels: Sequence[str], what: str) -> Self:
        """Sort the classes as a person would, with 2 before 10."""
        if len(levels) > MAX_CLASSES:
            raise LimitError(
                f"{what} has more than {MAX_CLASSES:,} different values, the limit on classes. "
                "Check that these are the labels."
            )
        names = tuple(sorted(set(levels), key=natural_order))
        return cls(recoded(codes, [names.index(level) for level in levels]), names)

    def named(self, names: Sequence[str], first: int = 0) -> Self:
        """Give numbered classes their names, where `names[0]` is the class numbered `first`."""
        known = {str(number): name for number, name in enumerate(names, first)}
        if not known.keys() >= set(self.names):
            raise InputError(f"The labels are {listed(self.names)}, but should be {listed(list(known))}.")
        return replace(
            self, names=tuple(known[name] for name in self.names), numbers=tuple(map(int, self.names))
        )

    def picked(self, classes: Keys) -> Self:
        """Keep `classes`, in the order given. Rows of the others get no class."""
        lookup, chosen = _class_lookup(self.names, self.numbers), []
        has_numbers = self.numbers is not None or any(name.isdecimal() for name in self.names)
        for key in as_keys(classes):
            if (place := lookup(str(key))) is None and has_numbers:
                raise InputError(f"There is no class {key!r}. The classes are {listed(self.names, 30)}.")
            chosen.append(places(key, self.names, "class")[0] if place is None else place % len(self.names))
        if len(set(chosen)) < max(len(chosen), 2):
            raise InputError(f"classes is {classes!r}, but must name two or more classes, each once.")
        codes = [chosen.index(old) if old in chosen else NONE for old in range(len(self.names))]
        return type(self)(
            recoded(self.codes, codes),
            tuple(self.names[place] for place in chosen),
            self.numbers and tuple(self.numbers[place] for place in chosen),
        )

    def matched(self, schema: Schema) -> Self:
        """Number the classes as a model does. Rows of classes that it does not know get no class."""
        lookup = _class_lookup(schema.class_names, schema.class_numbers, schema.simplify_name)
        found = [lookup(name) for name in self.names]
        if self.numbers is not None and all(place is None for place in found):
            found = list(map(Lookup(schema.class_names), map(str, self.numbers)))
        # Labels from 1, or -1 and 1, would partly match a model's that run from 0, and match wrongly.
        renumbered = (
            self.names in (numbered(schema.n_classes + 1)[1:], ("-1", "1")) and lookup("0") is not None
        )
        if set(found) == {None} or (None in found and renumbered and not schema.class_subset):
            raise InputError(
                f"The model's classes are {listed(schema.class_names)}, but the data's are "
                f"{listed(self.names)}. Label its rows as the model does."
            )
        codes = [NONE if place is None else place % schema.n_classes for place in found]
        return type(self)(recoded(self.codes, codes), schema.class_names, schema.class_numbers)


def recoded(codes: NDArray[Any], new: Sequence[int]) -> NDArray[np.int64]:
    """Replace code i with `new[i]`, leaving NONE as it is."""
    return np.array([*new, NONE], np.int64).take(codes)


def natural_order(name: str) -> tuple[list[tuple[float, str]], str]:
    """A sort key that reads the numbers in a name as numbers."""
    pieces = re.split(r"(^-?\d+\.?\d*|\d+)", name.casefold())
    return [(float(piece), "") if i % 2 else (0, piece) for i, piece in enumerate(pieces)], name


def _class_lookup(
    names: Sequence[str], numbers: Sequence[int] | None, simplify: Callable[[str], str] = folded
) -> Lookup:
    """Find a class by name, or by number where no name is one. Take the place modulo the classes."""
    if numbers is None or any(name.isdecimal() for name in names):
        return Lookup(names, simplify)
    return Lookup([*names, *map(str, numbers)], simplify)


def as_column(labels: NDArray[Any]) -> NDArray[Any]:
    """Flatten labels that come as one column, or as one-hot rows."""
    if labels.ndim == 2 and labels.shape[1] == 1:
        return labels[:, 0]
    numeric = labels.ndim == 2 and labels.dtype.kind in "biuf"
    return labels.argmax(1) if numeric and is_one_hot(labels) else labels


def spelt(value: object) -> str:
    if isinstance(value, bytes):
        return tidy(value.decode(errors="backslashreplace"))
    return tidy(str(int(value) if isinstance(value, float) else value))
