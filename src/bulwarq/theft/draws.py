"""The rows that thieves and controls all get."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from bulwarq.data import Dataset

POOL_ROWS = 1000
TEST_ROWS = 1500


@dataclass(frozen=True)
class Draws:
    """A shuffled pool of training rows and then shuffled test rows. A provider sees them all, unlabelled.

    A run is one draw of labelled pool rows at one budget, and arrays over runs are budget-major.
    """

    x: Tensor
    y: Tensor
    n_pool: int
    n_classes: int
    budgets: tuple[int, ...]  # labels per class; a rarer class gives all that it has
    labelled: tuple[Tensor, ...]  # for each budget, row numbers [draws, labelled rows]

    @classmethod
    def of(cls, data: Dataset, budgets: Sequence[int], n_draws: int, most_rows: int | None = None) -> Self:
        """Draw from torch's generator. Budgets that no class can fill are left out.

        `most_rows` limits the pool and the test rows to half as many each, unless the labels need more.
        """
        n_pool, n_test = (min(usual, (most_rows or 2 * usual) // 2) for usual in (POOL_ROWS, TEST_ROWS))
        order = torch.randperm(len(data.x_train))
        labels, n_classes = data.y_train.cpu()[order], data.schema.n_classes
        counts = labels.bincount()
        kept = tuple(budget for budget in sorted(set(budgets)) if budget <= counts.max())
        wanted = torch.arange(len(order)) < n_pool
        for label in range(n_classes):
            wanted[(labels == label).nonzero()[: max(kept, default=0), 0]] = True
        pool, test = order[wanted], torch.randperm(len(data.x_test))[:n_test]
        members = [(labels[wanted] == label).nonzero()[:, 0] for label in range(n_classes)]
        shuffled = [rows[torch.rand(n_draws, len(rows)).argsort(1)] for rows in members]
        return cls(
            x=torch.cat([data.x_train[pool], data.x_test[test]]).flatten(1).cpu(),
            y=torch.cat([labels[wanted], data.y_test[test].cpu()]),
            n_pool=len(pool),
            n_classes=n_classes,
            budgets=kept,
            labelled=tuple(torch.cat([rows[:, :budget] for rows in shuffled], 1) for budget in kept),
        )

    @property
    def n_draws(self) -> int:
        return len(self.labelled[0])

    @property
    def y_test(self) -> Tensor:
        return self.y[self.n_pool :]

    @cached_property
    def targets(self) -> Tensor:
        """One-hot labels of the pool, [pool, classes]. No learner can reach those of the test rows here."""
        return F.one_hot(self.y[: self.n_pool], self.n_classes).float()

    @cached_property
    def known(self) -> Tensor:
        """[runs, classes, rows]: 1 where a run has been told that the row is of that class."""
        known = torch.zeros(len(self.budgets), self.n_draws, self.n_classes, len(self.y))
        for table, rows in zip(known, self.labelled, strict=True):
            table[torch.arange(self.n_draws)[:, None], self.y[rows], rows] = 1
        return known.flatten(0, 1)
