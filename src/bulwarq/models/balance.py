"""Giving a rare class its say in training, which would otherwise do best by ignoring it."""

import torch
from torch import Tensor

_NEARLY_BALANCED = 2  # the largest class may have this many times the rows of the smallest
_ENOUGH_ROWS = 10  # a smaller class counts in proportion, or one mislabelled row would rival a whole class


def row_weights(labels: Tensor) -> Tensor | None:
    """Return weights with a mean of 1 that make classes count alike, or None if they nearly do already."""
    _, classes, counts = labels.unique(return_inverse=True, return_counts=True)
    if counts.max() <= max(_NEARLY_BALANCED * int(counts.min()), _ENOUGH_ROWS):
        return None
    weights: Tensor = 1 / counts.clamp(min=_ENOUGH_ROWS).double()[classes]
    return weights / weights.mean()


def draw_epoch(n_rows: int, weights: Tensor | None) -> Tensor:
    """Return `n_rows` row numbers in random order, so that an epoch costs the same with any weights.

    This is systematic sampling: a row of weight 2.3 comes two or three times, and never more or less.
    """
    order = torch.randperm(n_rows, device="cpu")
    if weights is None:
        return order
    edges = weights.cpu()[order].cumsum(0)[:-1]
    points = torch.randperm(n_rows, device="cpu") + torch.rand(1, dtype=edges.dtype, device="cpu")
    return order[torch.searchsorted(edges, points, right=True)]
