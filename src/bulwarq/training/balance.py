"""Giving a rare class its say in training, which would otherwise do best by ignoring it."""

import torch
from torch import Tensor

# If nearly balanced, the largest class has at most so many times the rows of the smallest, and of the rest.
_TIMES_SMALLEST, _TIMES_REST = 2.5, 2
_ENOUGH_ROWS = 10  # a smaller class counts in proportion, or one mislabelled row would rival a whole class


def row_weights(labels: Tensor) -> Tensor | None:
    """Return weights with a mean of 1 that make classes count alike, or None if they nearly do already."""
    _, classes, counts = labels.unique(return_inverse=True, return_counts=True)
    largest, smallest = int(counts.max()), int(counts.min())
    nearly_balanced = largest <= min(_TIMES_SMALLEST * smallest, _TIMES_REST * (len(labels) - largest))
    if nearly_balanced or largest <= _ENOUGH_ROWS or len(counts) == 1:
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
