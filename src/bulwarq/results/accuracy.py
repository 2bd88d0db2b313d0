"""Accuracy in a form that a rare class can move."""

from statistics import fmean

from torch import Tensor


def class_accuracies(right: Tensor, labels: Tensor) -> dict[int, float]:
    """Return the fraction of rows that are `right` in each class that has rows."""
    right, labels = right.cpu().double(), labels.cpu()
    return {label: right[labels == label].mean().item() for label in labels.unique().tolist()}


def class_mean(right: Tensor, labels: Tensor) -> float:
    """Return the mean of those, which is also called balanced accuracy."""
    return fmean(class_accuracies(right, labels).values())
