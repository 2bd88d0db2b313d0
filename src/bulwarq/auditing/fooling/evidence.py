"""When an audit's figures are too weak to support a good verdict, or to pass any threshold."""

from collections.abc import Iterator
from statistics import fmean

from bulwarq.output.text import counted, percent, shortened
from bulwarq.results.audit import DataRecord
from bulwarq.results.evaluation import Evaluation
from bulwarq.results.finding import TRAINING_ROWS_SCORED, Finding

FEWEST_ROWS = 20  # a perfect score on fewer leaves its 95% interval more than 17 points wide
LEAST_INFLUENCE = 0.2


def has_learnt_nothing(evaluation: Evaluation) -> bool:
    """Such a model is hard to fool, which must not pass for robustness."""
    constant = any(finding.code in ("constant", "one-class") for finding in evaluation.findings)
    chance = 1 / len(evaluation.class_names) if len(evaluation.per_class) > 1 else 0
    return constant or fmean(row.clean_accuracy for row in evaluation.per_class) <= chance + 1e-9


def effective_rows(data: DataRecord) -> float:
    """Return the number of rows, equally many in each class, whose mean over classes would be as certain."""
    return len(data.class_rows) ** 2 / sum(1 / count for count in data.class_rows.values())


def missing_evidence(eps: float, influence: float, data: DataRecord) -> list[Finding]:
    """Return a warning for each reason why high figures would mean nothing here."""
    return [*_weak_threat(eps, influence), *_weak_rows(data)]


def _weak_threat(eps: float, influence: float) -> Iterator[Finding]:
    flags = "Categories, flags and fixed columns are beyond a small change."
    if not eps:
        yield _warning(
            "no-change",
            "Nothing could be changed",
            f"Either eps is 0, or no input can move that little. {flags}",
            "Give an eps above 0, and data with a measured column that is not fixed.",
        )
    elif influence < LEAST_INFLUENCE:
        yield _warning(
            "no-influence",
            "The threat cannot move the inputs that matter",
            f"Those that it can move account for {percent(influence)} of the model's lead over chance. "
            + flags,
            "Free the fixed columns if an attacker could change them. Changes of category are not tested.",
        )


def _weak_rows(data: DataRecord) -> Iterator[Finding]:
    rarest = min(data.class_rows, key=data.class_rows.__getitem__)
    if data.training_rows_scored:
        yield TRAINING_ROWS_SCORED
    elif len(data.class_rows) == 1:
        yield _warning(
            "single-class",
            "The test rows hold a single class",
            f"All are “{shortened(rarest)}”, so a fixed answer would do as well as any model.",
            "Give test rows of every class.",
        )
    elif effective_rows(data) < FEWEST_ROWS - 1e-9:
        yield _warning(
            "few-rows",
            "There are too few test rows",
            f"With {counted(sum(data.class_rows.values()), 'different row')}, of which the class "
            f"“{shortened(rarest)}” has {data.class_rows[rarest]:,}, the mean over classes is less certain "
            f"than {FEWEST_ROWS} rows would make it.",
            "Give more test rows, above all of that class.",
        )


def _warning(code: str, title: str, meaning: str, action: str) -> Finding:
    return Finding(code=code, severity="warning", title=title, meaning=meaning, action=action)
