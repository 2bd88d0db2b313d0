"""One perturbation for all rows (Moosavi-Dezfooli et al., arXiv:1610.08401; on states, arXiv:2102.07788)."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from bulwarq.arguments.states import as_states, real_rows, shaped_like
from bulwarq.arguments.tensors import ArrayLike, as_labels, as_tensor, check_finite, unit_rows
from bulwarq.attacks.base import Attack
from bulwarq.attacks.problem import Problem, margin_loss
from bulwarq.attacks.shared_changes import Shift, Unitary
from bulwarq.attacks.victim import examined
from bulwarq.attacks.weighting import weighting_of
from bulwarq.errors import InputError, UnsupportedError
from bulwarq.results.base import Interval, Record, ThreatRecord
from bulwarq.threats import Threat
from bulwarq.threats.fidelity_ball import FidelityBall

_SAME_STATE = 1e-12  # the infidelity that rounding to single precision stays under


class HeldOutScore(Record):
    """What a universal perturbation does to rows that it was not fitted on. The interval is at 95%."""

    threat: ThreatRecord
    n_samples: int
    n_left_out: int  # rows that repeat one that it was fitted on
    clean_accuracy: float
    attacked_accuracy: float
    attacked_interval: Interval


@dataclass(frozen=True, eq=False)
class Perturbation:
    """What `Universal.fit` returns. Call it on a batch to perturb every row in the same way."""

    threat: Threat = field(repr=False)  # with the model's bounds
    _change: Shift | Unitary = field(repr=False)
    _fitted: Tensor = field(repr=False)  # the inputs, in the model's precision

    @property
    def shift(self) -> Tensor:
        """The change that is added to each row, shaped like a row."""
        if not isinstance(self._change, Shift):
            raise UnsupportedError("States are changed by a unitary, not by a shift. Read .unitary.")
        return self._change.vector.view(self._fitted.shape[1:])

    @property
    def unitary(self) -> Tensor:
        """The matrix that is applied to each state."""
        if not isinstance(self._change, Unitary):
            raise UnsupportedError("Real features are changed by a shift, not by a unitary. Read .shift.")
        return self._change.matrix

    def __call__(self, x: ArrayLike) -> Tensor:
        x = self._checked(x)
        return shaped_like(self._change(real_rows(x)), x)

    def score(
        self, model: Any, x: ArrayLike, y: ArrayLike, *, seed: int = 0, batch_size: int | None = None
    ) -> HeldOutScore:
        """Return any model's accuracy before and after, leaving out rows that this was fitted on."""
        x = self._checked(x)
        as_labels(y, len(x))
        new = ~self._seen(x).cpu()
        if not new.any():
            raise InputError(
                "x has no row that the perturbation was not fitted on, so a score would say nothing about "
                "new inputs. Give other rows."
            )
        with examined(model, x[new], seed=seed, batch_size=batch_size) as victim:
            labels = as_labels(y, len(x), victim.n_classes)[new].to(victim.rows.device)
            victim.check_threshold(labels)
            clean, attacked = (
                torch.stack([victim.predict(rows) == labels for _ in range(victim.repeats)]).double().mean(0)
                for rows in (victim.rows, self._change(victim.rows))
            )
        weighting = weighting_of(victim.rows)
        return HeldOutScore(
            threat=ThreatRecord.of(self.threat),
            n_samples=len(labels),
            n_left_out=len(x) - len(labels),
            clean_accuracy=weighting.mean(clean),
            attacked_accuracy=weighting.mean(attacked),
            attacked_interval=weighting.interval(attacked),
        )

    def _checked(self, given: ArrayLike) -> Tensor:
        fitted = self._fitted
        x = (as_states if fitted.is_complex() else as_tensor)(given, "x").detach()
        if x.ndim < 2 or x.shape[1:].numel() != fitted.shape[1:].numel():
            raise InputError(
                f"x has shape {tuple(x.shape)}, but the perturbation is for rows of shape "
                f"{tuple(fitted.shape[1:])}. Give a batch of those."
            )
        check_finite(x, "x")
        self.threat.for_model(None, x if x.is_complex() else x.to(fitted))
        return x if x.is_complex() or x.is_floating_point() else x.to(fitted.dtype)

    def _seen(self, x: Tensor) -> Tensor:
        """Mark the rows that it was fitted on. A state is the same under any global phase."""
        if x.is_complex():
            states, fitted = (unit_rows(each.to("cpu", torch.complex128)) for each in (x, self._fitted))
            overlaps = [(chunk @ fitted.mH).abs().amax(1) for chunk in states.split(256)]
            return torch.cat(overlaps).square() > 1 - _SAME_STATE
        both = torch.cat([each.flatten(1).cpu().float() for each in (x, self._fitted)])
        groups = both.unique(dim=0, return_inverse=True)[1]
        return torch.isin(groups[: len(x)], groups[len(x) :])


class Universal(Attack):
    """One shift for all real inputs, or one unitary for all states, that fools as many rows as it can.

    `fit` returns the perturbation, whose `score` is the figure for new rows. The plain call returns the
    very rows that it was fitted on, perturbed.

    Unlike the papers', it climbs a smoothed count of the rows that are fooled. Each of `restarts` heads off
    against one class. The unitary acts on at most `rank` dimensions, and keeps every state within the threat.
    """

    steps: PositiveInt = 40
    restarts: NonNegativeInt = 3
    rank: PositiveInt = 64

    def fit(
        self,
        model: Any,
        x: ArrayLike,
        y: ArrayLike,
        threat: Threat,
        *,
        target: ArrayLike = None,
        seed: int = 0,
        batch_size: int | None = None,
    ) -> Perturbation:
        """Return the perturbation that did most harm to these rows. The arguments are those of any attack."""
        with self._posed(model, x, y, threat, target, seed, batch_size) as problem:
            return self._perturbation(problem, threat)

    def _inputs(self, problem: Problem, threat: Threat) -> Tensor:
        """Other attacks take the rows in blocks, and here each block would get a change of its own."""
        x = problem.victim.x
        return self._perturbation(problem, threat)(x) if len(x) else super()._inputs(problem, threat)

    def _perturbation(self, problem: Problem, threat: Threat) -> Perturbation:
        victim = problem.victim
        victim.check_not_empty()
        return Perturbation(victim.facing(threat), self._search(problem), shaped_like(victim.rows, victim.x))

    def propose(self, problem: Problem) -> Tensor:
        return self._search(problem)(problem.ball.centre)

    def _search(self, problem: Problem) -> Shift | Unitary:
        ball, rows = problem.ball, problem.ball.centre
        logits, first = problem.slope(rows, margin_loss)
        margin, predicted = problem.goal.margin(logits), logits.argmax(1)
        start = Unitary.none(ball, first, self.rank) if isinstance(ball, FidelityBall) else Shift.none(ball)
        typical = margin.abs().median().clamp(min=problem.victim.tolerance + 1e-30)
        best, lowest = start, _standing(margin, typical)

        # What harms one class often helps another, so the gradients of all rows together may cancel.
        classes = predicted.unique()
        classes = classes[problem.uniform(len(classes)).argsort()][: self.restarts]
        for change in (start, *(start.stepped(rows, first * (predicted == c)[:, None], 1) for c in classes)):
            for step in range(self.steps):
                logits, gradient = problem.slope(change(rows), margin_loss)
                margin = problem.goal.margin(logits)
                if (standing := _standing(margin, typical)) < lowest:
                    best, lowest = change, standing
                remaining = (1 + math.cos(math.pi * step / self.steps)) / 2
                unbroken = (margin / (typical * (0.1 + 0.4 * remaining))).sigmoid()[:, None]
                change = change.stepped(rows, gradient * unbroken * (1 - unbroken), 0.5 * remaining)
        return best


def _standing(margin: Tensor, typical: Tensor) -> float:
    """Count the rows that are not fooled, and let their margins break a tie."""
    return int((margin >= 0).sum()) + float((margin / typical).sigmoid().mean())
