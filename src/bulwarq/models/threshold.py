"""Checking the threshold that we assume for a lone score against labelled rows."""

from torch import Tensor

from bulwarq.errors import InputError
from bulwarq.output.text import percent
from bulwarq.results.accuracy import class_mean

_GOOD, _MUCH_BETTER = 0.75, 0.15  # in mean accuracy over the two classes


def check_assumed_threshold(scores: Tensor, labels: Tensor, how_to_say: str) -> None:
    """Refuse to assume a threshold of 0 for scores that the labels show to be meant for 0.5."""
    scores, labels = scores.cpu(), labels.cpu()
    if len(labels.unique()) < 2:
        return
    at_zero, at_half = (class_mean((scores > cut) == labels, labels) for cut in (0, 0.5))
    if at_half >= max(_GOOD, at_zero + _MUCH_BETTER):
        raise InputError(
            f"The model gives one score. It is right on {percent(at_half)} of rows if class 1 lies above "
            f"0.5, and on {percent(at_zero)} if above 0, which is the default. Say which threshold you mean, "
            f"{how_to_say}."
        )
