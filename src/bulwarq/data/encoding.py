"""From a table's columns to a model's features. All that is fitted comes from the training rows."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from bulwarq.data.labels import NONE, recoded
from bulwarq.data.limits import check_shape
from bulwarq.data.names import Lookup, listed, quoted
from bulwarq.data.samples import Mask, Samples
from bulwarq.data.schema import Column
from bulwarq.errors import InputError
from bulwarq.text import counted


def fit_columns(samples: Samples, train: Mask) -> tuple[Column, ...]:
    """Find each column's categories, and what will stand in for its empty cells."""
    columns = []
    for name, cells in zip(samples.names, samples.x.T, strict=True):
        values = cells[train & ~np.isnan(cells)]
        if not len(values):
            raise InputError(f"Column {quoted(name)} is empty in every training row. Pass it to --ignore.")
        if levels := samples.levels.get(name):
            counts = np.bincount(values.astype(np.int64))
            seen = tuple(levels[code] for code in np.flatnonzero(counts))
            columns.append(Column(name=name, fill=levels[counts.argmax()], categories=seen))
        else:
            columns.append(Column(name=name, fill=float(np.median(values))))
    return tuple(columns)


class Encoder:
    """Turns tables into features, and keeps count of what it had to fill or did not know."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self.columns = columns
        self._starts = np.cumsum([0, *(len(column.feature_names) for column in columns)])
        self._empty, self._unseen = np.zeros((2, len(columns)), np.int64)

    def __call__(self, samples: Samples) -> NDArray[np.float32]:
        shape = (len(samples.x), int(self._starts[-1]))
        check_shape(shape, "With a feature for each category, the table")
        features = np.zeros(shape, np.float32)
        for place, (column, cells) in enumerate(zip(self.columns, samples.x.T, strict=True)):
            empty, start = np.isnan(cells), self._starts[place]
            self._empty[place] += empty.sum()
            if not column.categories:
                features[:, start] = np.where(empty, column.fill, cells)
                continue
            lookup, levels = Lookup(column.categories), (*samples.levels[column.name], str(column.fill))
            known = [NONE if code is None else code for code in map(lookup, levels)]
            codes = recoded(np.where(empty, len(levels) - 1, cells).astype(np.int64), known)
            rows = np.flatnonzero(codes != NONE)
            features[rows, start + codes[rows]] = 1
            self._unseen[place] += len(codes) - len(rows)
        return features

    def notes(self) -> list[str]:
        """Report the counts so far."""
        notes = []
        if self._empty.any():
            notes.append(
                f"Filled {counted(self._empty.sum(), 'empty cell')} with the training rows' median or "
                f"commonest category, in {self._where(self._empty)}."
            )
        if self._unseen.any():
            notes.append(
                f"{counted(self._unseen.sum(), 'cell')} named a category that no training row has, and set "
                f"none of the known ones, in {self._where(self._unseen)}."
            )
        return notes

    def _where(self, counts: NDArray[np.int64]) -> str:
        return listed([self.columns[place].name for place in np.flatnonzero(counts).tolist()])
