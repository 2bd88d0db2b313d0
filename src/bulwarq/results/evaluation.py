"""The records of an evaluation and of a transfer matrix."""

from pydantic import Field

from bulwarq.output.text import counted, percent
from bulwarq.results.accuracy import Weighting
from bulwarq.results.base import Inputs, Interval, Record, Result, ThreatRecord, Values
from bulwarq.results.finding import Finding


class ClassResult(Record):
    """The figures for the samples of one class."""

    label: int
    name: str
    n_samples: int
    clean_accuracy: float
    robust_accuracy: float
    robust_interval: Interval


class CurvePoint(Record):
    """The accuracy left by attacks of size up to `eps`."""

    eps: float
    accuracy: float
    interval: Interval


class Stage(Record):
    """One attack of the protocol: how many samples it was given, and how many of them it broke."""

    attack: str
    attacked: int
    broken: int


class Evaluation(Result):
    """What the attacks achieved. Robust accuracy is an upper bound, and intervals are at 95%.

    For a random model, accuracies are means over `draws` fresh runs, and each prediction is the
    most frequent one.
    """

    protocol: str
    threat: ThreatRecord
    weighting: Weighting = Field(default_factory=Weighting)
    clean_accuracy: float
    clean_interval: Interval
    robust_accuracy: float
    robust_interval: Interval
    findings: tuple[Finding, ...]
    draws: int
    class_names: tuple[str, ...]
    per_class: tuple[ClassResult, ...]  # the classes that have samples
    curve: tuple[CurvePoint, ...]  # from 0 to twice eps, and never rising
    stages: tuple[Stage, ...]

    # One entry per sample.
    labels: Values
    predictions: Values
    adversarial: Inputs  # the worst input found, shaped like x
    adversarial_predictions: Values
    robust: Values
    broken_by: tuple[str | None, ...]  # "clean": wrong unattacked; None: robust
    breaking_eps: tuple[float | None, ...]  # the smallest found, up to twice eps
    fidelity: Values | None = None  # clean to attacked state, if amplitude-encoded

    @property
    def n_samples(self) -> int:
        return len(self.labels)

    @property
    def fooled_rows(self) -> list[int]:
        """The rows that the model had right until they were attacked."""
        return [row for row, attack in enumerate(self.broken_by) if attack not in (None, "clean")]

    @property
    def warnings(self) -> list[Finding]:
        """The findings that mean that the figures may flatter the model."""
        return [finding for finding in self.findings if finding.severity == "warning"]

    def __repr__(self) -> str:
        figures = (
            f"<Evaluation at {self.threat.norm} eps {self.threat.eps:g} on {counted(self.n_samples, 'row')}: "
            f"{percent(self.clean_accuracy)} clean, {percent(self.robust_accuracy)} under attack"
        )
        return figures + "".join(f". Warning: {finding.title}" for finding in self.warnings) + ">"

    __str__ = __repr__


class Transfer(Result):
    """`accuracy[i][j]` is the accuracy of model j on inputs made to fool model i."""

    threat: ThreatRecord = Field(repr=False)
    attack: str
    names: tuple[str, ...]
    n_samples: int
    clean_accuracy: tuple[float, ...]
    accuracy: tuple[tuple[float, ...], ...]
