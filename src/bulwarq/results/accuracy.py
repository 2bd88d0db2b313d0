"""Accuracy over rows that differ in class, in weight, or in how much they tell."""

import math
from statistics import fmean

from torch import Tensor

from bulwarq.results.base import Interval, Reals, Record, binomial_interval


class Weighting(Record):
    """How much each row counts in a total. By default all count alike, and each is evidence of its own."""

    weights: Reals | None = None  # with a mean of 1
    effective_rows: float | None = None  # as many different rows of equal weight would tell as much

    def mean(self, right: Tensor) -> float:
        right = right.cpu().double()
        return float((right if self.weights is None else right * self.weights).mean().clamp(max=1))

    def interval(self, right: Tensor) -> Interval:
        """Return 95% limits for the mean, rounded outwards if it is no whole number of rows.

        Means of runs vary no more than single runs do, so the limits for a count hold for them too.
        """
        n_rows = len(right) if self.effective_rows is None else math.floor(self.effective_rows + 1e-9)
        total = round(self.mean(right) * n_rows, 9)
        low, high = (binomial_interval(count, n_rows) for count in (math.floor(total), math.ceil(total)))
        return Interval(low.low, high.high)


def class_accuracies(right: Tensor, labels: Tensor) -> dict[int, float]:
    """Return the fraction of rows that are `right` in each class that has rows."""
    right, labels = right.cpu().double(), labels.cpu()
    return {label: right[labels == label].mean().item() for label in labels.unique().tolist()}


def class_mean(right: Tensor, labels: Tensor) -> float:
    """Return the mean of those, which is also called balanced accuracy."""
    return fmean(class_accuracies(right, labels).values())
