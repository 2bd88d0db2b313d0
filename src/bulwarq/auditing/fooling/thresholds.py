"""Pass or fail, for a build."""

import math
from statistics import fmean
from typing import Annotated, Self

from pydantic import Field

from bulwarq.arguments.settings import Settings, validated
from bulwarq.auditing.fooling.evidence import effective_rows, has_learnt_nothing, missing_evidence
from bulwarq.errors import InputError
from bulwarq.output.text import shortened
from bulwarq.results.accuracy import class_accuracies
from bulwarq.results.audit import DataRecord, Robustness
from bulwarq.results.base import binomial_interval

Fraction = Annotated[float, Field(ge=0, le=1)] | None

_ROUNDING = 1e-7  # the figures are float32 means


class Accuracy(Settings):
    """One figure, over all rows and for each of the model's classes. A class with no test row counts as 0."""

    overall: float
    by_class: dict[str, float]

    @classmethod
    def clean(cls, result: Robustness) -> Self:
        own = {row.name: row.clean_accuracy for row in result.evaluation.per_class}
        return cls._of(result, result.evaluation.clean_accuracy, own)

    @classmethod
    def robust(cls, result: Robustness) -> Self:
        own = {row.name: row.robust_accuracy for row in result.evaluation.per_class}
        return cls._of(result, result.evaluation.robust_accuracy, own)

    @classmethod
    def certified(cls, result: Robustness) -> Self:
        """No proof counts as 0, and so does a row that an attack broke in spite of its proof."""
        evaluation = result.evaluation
        if result.proof is None:
            return cls._of(result, 0, {})
        proved = result.proof.certified & evaluation.robust.cpu()
        by_label = class_accuracies(proved, evaluation.labels)
        own = {row.name: by_label[row.label] for row in evaluation.per_class}
        return cls._of(result, evaluation.weighting.mean(proved), own)

    @classmethod
    def _of(cls, result: Robustness, overall: float, own: dict[str, float]) -> Self:
        return cls(overall=overall, by_class=dict.fromkeys(result.evaluation.class_names, 0.0) | own)

    @property
    def class_mean(self) -> float:
        return fmean(self.by_class.values())

    @property
    def judged(self) -> float:
        """What a threshold is compared with."""
        return min(self.overall, self.class_mean)


class Thresholds(Settings):
    """The least accuracy that is wanted under attack, and the least that must be proved."""

    min_robust_accuracy: Fraction
    min_certified_accuracy: Fraction

    @classmethod
    def of(cls, robust: float | None, certified: float | None) -> Self:
        if robust is None and certified is None:
            raise InputError("No threshold was given. Give min_robust_accuracy or min_certified_accuracy.")
        return validated(cls, min_robust_accuracy=robust, min_certified_accuracy=certified)

    def failures(self, result: Robustness, data: DataRecord) -> list[str]:
        """Return a few sentences for each reason why the audit does not pass."""
        failures = [
            f"No threshold can pass. {gap}"
            for gap in missing_evidence(result.evaluation.threat.eps, result.influence, data)
        ]
        if has_learnt_nothing(result.evaluation):
            failures.append("The model is no better than a fixed answer, so it meets no threshold.")
        asked = (
            ("Robust", Accuracy.robust(result), self.min_robust_accuracy, "adversarial"),
            ("Certified", Accuracy.certified(result), self.min_certified_accuracy, "certified"),
        )
        return failures + [
            f"{name} accuracy is {_stated(accuracy, result)}, below the {least:g} asked for. "
            + _remedy(result, least, defense)
            for name, accuracy, least, defense in asked
            if least is not None and accuracy.judged < least - _ROUNDING and result.evaluation.threat.eps
        ]


def safe_threshold(result: Robustness, data: DataRecord) -> float:
    """Return a threshold for proofs that further rows from the same source are very likely to meet."""
    assert result.proof is not None
    n_rows = round(effective_rows(data))
    by_class = binomial_interval(round(Accuracy.certified(result).class_mean * n_rows), n_rows)
    return math.floor(100 * min(result.proof.certified_interval.low, by_class.low)) / 100


def _stated(accuracy: Accuracy, result: Robustness) -> str:
    if accuracy.overall <= accuracy.class_mean + _ROUNDING:
        return f"{accuracy.overall:.4g}"
    worst = min(accuracy.by_class, key=accuracy.by_class.__getitem__)
    tested = any(row.name == worst for row in result.evaluation.per_class)
    own = f"{accuracy.by_class[worst]:.4g}" if tested else "no test row, which counts as 0"
    return f"{accuracy.class_mean:.4g} as a mean over classes (“{shortened(worst)}” has {own})"


def _remedy(result: Robustness, least: float, defense: str) -> str:
    if len(result.evaluation.per_class) < len(result.evaluation.class_names):
        return "Give test rows of every class."
    if (clean := Accuracy.clean(result).judged) < least - _ROUNDING:
        return (
            f"Even with no attack it is {clean:.4g}, so train a more accurate model first, "
            f"with a smaller eps or no defence."
        )
    cause = f"{result.no_proof} " if defense == "certified" and result.no_proof else ""
    return f"{cause}Train with the {defense} defence at the same eps. If you have, lower eps."
