"""The one-against-one vote of a support vector machine, as continuous scores."""

from itertools import combinations

import torch
from torch import Tensor


def vote_margins(decisions: Tensor, n_classes: int, *, break_ties: bool) -> Tensor:
    """Map decision values [B, pairs] to [B, classes], which is positive for the vote's winner alone.

    A pair (i, j) with i < j votes for i if its value is positive. A tie goes to the first class, or with
    `break_ties` to the one whose values have the largest sum.

    Counting votes would leave attacks no gradient. So the condition for winning is written with signed
    numbers in place of truth values, with the minimum for "and" and the maximum for "or".
    """
    classes, pairs = range(n_classes), list(combinations(range(n_classes), 2))
    rivals = torch.tensor([[j for j in classes if j != i] for i in classes])
    places = [[pairs.index((min(i, j), max(i, j))) for j in rivals[i].tolist()] for i in classes]
    is_earlier = rivals < torch.arange(n_classes)[:, None]
    leads = decisions[:, torch.tensor(places)] * (1 - 2 * is_earlier).to(decisions)  # [B, class, rival]
    more_than = _descending(leads)  # entry n is positive for the classes with more than n votes
    margins = more_than[-1]  # it beats every rival
    for n in range(n_classes // 2, n_classes - 1):  # or it has n votes, which is at least the mean
        rival_has_fewer, rival_has_no_more = -more_than[n - 1][:, rivals], -more_than[n][:, rivals]
        if break_ties:
            sums = leads.sum(-1)
            wins_tie = torch.minimum(rival_has_no_more, sums[..., None] - sums[:, rivals])
            ahead = torch.maximum(rival_has_fewer, wins_tie)
        else:
            ahead = torch.where(is_earlier, rival_has_fewer, rival_has_no_more)
        margins = torch.maximum(margins, torch.minimum(more_than[n - 1], ahead.amin(-1)))
    return margins


def _descending(values: Tensor) -> list[Tensor]:
    """Sort along the last axis by odd-even transposition, since a model file cannot hold `sort`."""
    columns = list(values.unbind(-1))
    for step in range(len(columns)):
        for i in range(step % 2, len(columns) - 1, 2):
            left, right = columns[i : i + 2]
            columns[i : i + 2] = torch.maximum(left, right), torch.minimum(left, right)
    return columns
