"""What a provider holds after running a share, and the same from a share that was never trained."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from bulwarq.models.model_state import replaced_backends
from bulwarq.models.quantum import QuantumClassifier
from bulwarq.results.theft import FEW_CIRCUITS
from bulwarq.theft.submissions import Provider, Submission


@dataclass(frozen=True)
class StolenCircuit:
    """Every circuit that one provider is sent, with its angles for every row.

    The thief simulates them, so shots and noise do not hinder.
    """

    submissions: tuple[Submission, ...]
    head: Callable[[Tensor], Tensor] | None  # it stays at home, unless the access audited includes it
    learned_encoding: bool  # whether training may have shaped the numbers that vary with the input
    imported: bool

    @classmethod
    def of(
        cls, share: QuantumClassifier, rows: Tensor, change: Callable[[Submission], Submission] | None = None
    ) -> Self:
        provider, imported = Provider(len(rows), change), share.declaration().source is not None
        with replaced_backends(share, lambda _: provider):
            (share if imported else share.expectations)(rows)  # a sealed share has no logits
        return cls(tuple(provider.submissions), share.standalone_head(), not share.fixed_encoding, imported)

    @classmethod
    def untrained(cls, share: QuantumClassifier, rows: Tensor) -> Self:
        """Keep the share's structure and its label-free front, and redraw all that may have been learned."""
        blank = copy.deepcopy(share)
        for weight in blank.parameters():
            weight.copy_(torch.randn_like(weight) * weight.square().mean().sqrt())
        return cls.of(blank, rows, Submission.redrawn)

    @property
    def n_circuits(self) -> int:
        """How many circuits one row takes."""
        return sum(sent.angles.shape[1] for sent in self.submissions)

    @property
    def many(self) -> bool:
        """Whether one row takes too many circuits for the thieves that simulate them over and over."""
        return self.n_circuits > FEW_CIRCUITS

    @cached_property
    def slots(self) -> list[int]:
        """How many angles each submission holds for one row."""
        return [sent.angles[0].numel() for sent in self.submissions]

    @cached_property
    def outputs(self) -> Tensor:
        """The values that the owner asked for, in the order sent."""
        return _by_row(sent.results for sent in self.submissions)

    @property
    def fidelities(self) -> Tensor:
        return _by_row(sent.fidelities for sent in self.submissions)

    @cached_property
    def shots(self) -> Tensor:
        return _by_row(sent.shots() for sent in self.submissions)

    @property
    def angles(self) -> Tensor:
        """The angles and start amplitudes of the first circuit, and those that the others add."""
        parts = []
        for numbers in map(Submission.numbers, self.submissions):
            first, later = numbers[:, :1], numbers[:, 1:]
            parts += [first, later[:, (later != first).any(0) & (later != later[0]).any(0)]]
        return _by_row(parts)

    def shifted(self, rows: Tensor, shifts: Tensor) -> Tensor:
        """Return outputs [runs, rows, values], each run adding its own `shifts` to the angles.

        A circuit that follows another keeps the angles that were seen, since the layers between are at home.
        """
        n_rows = len(self.outputs)  # a run with few labels draws the same rows many times over
        pairs, places = (rows + n_rows * torch.arange(len(rows))[:, None]).unique(return_inverse=True)
        values = []
        for sent, own in zip(self.submissions, shifts.split(self.slots, 1), strict=True):
            some = sent.picked(pairs % n_rows)
            angles = own.index_select(0, pairs // n_rows).view_as(some.angles) + some.angles
            values.append(replace(some, angles=angles).simulate())
        return _by_row(values).index_select(0, places.flatten()).reshape(*rows.shape, -1)


def _by_row(parts: Iterable[Tensor]) -> Tensor:
    flat = [part.flatten(1) for part in parts]
    return flat[0] if len(flat) == 1 else torch.cat(flat, 1)
