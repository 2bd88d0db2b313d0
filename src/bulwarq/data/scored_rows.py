"""Choosing the test rows that a figure is measured on."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bulwarq.data.dataset import Dataset
from bulwarq.data.hashes import row_hashes
from bulwarq.output.text import counted

ROWS_PER_CLASS = 20  # that a sample keeps of a rare class, where there is room


def repeated_rows(data: Dataset) -> Tensor:
    """Return the mask of test rows whose inputs are those of a training row."""
    train, test = (
        row_hashes(x.detach().flatten(1).cpu().float().numpy()) for x in (data.x_train, data.x_test)
    )
    return torch.from_numpy(np.isin(test, train))


def without_repeats(data: Dataset) -> tuple[Dataset, bool]:
    """Leave out the test rows that repeat a training row, unless all do. Say too whether all do."""
    repeated = repeated_rows(data)
    if not repeated.any():
        return data, False
    if repeated.all():
        note = "Every test row repeats a training row, so training rows were scored."
        return data if note in data.notes else replace(data, notes=(*data.notes, note)), True
    note = f"Left out {counted(int(repeated.sum()), 'test row')} that the training rows also hold."
    return _with_test_rows(data, ~repeated, note), False


def sample_of_test_rows(data: Dataset, n_rows: int, seed: int) -> Dataset:
    """Keep a random `n_rows` of the test rows, with enough of each class among them."""
    if n_rows >= len(data.x_test):
        return data
    order = torch.randperm(len(data.x_test), generator=torch.Generator().manual_seed(seed)).numpy()
    rows = np.sort(first_with_each_class(order, data.y_test, n_rows))
    note = f"Scored a random {n_rows:,} of those {len(order):,} rows"
    if set(rows) != set(order[:n_rows]):
        note += ", with more of the rarer classes than chance would give"
    return _with_test_rows(data, torch.from_numpy(rows), f"{note}.")


def first_with_each_class(order: NDArray[np.int64], labels: Tensor, n_rows: int) -> NDArray[np.int64]:
    """Return the first `n_rows` of `order`, but make room for later ones where a class would have too few."""
    classes = labels.cpu().numpy()[order]
    present, needed = np.unique(classes), np.zeros(len(order), bool)
    for label in present:
        needed[np.flatnonzero(classes == label)[: min(ROWS_PER_CLASS, n_rows // len(present))]] = True
    return order[np.sort(np.argsort(~needed, kind="stable")[:n_rows])]


def _with_test_rows(data: Dataset, rows: Tensor, note: str) -> Dataset:
    return replace(data, x_test=data.x_test[rows], y_test=data.y_test[rows], notes=(*data.notes, note))
