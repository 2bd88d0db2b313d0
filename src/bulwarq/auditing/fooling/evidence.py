"""When an audit's figures are too weak to support a good verdict, or to pass any threshold."""

from collections.abc import Iterator
from statistics import fmean

from bulwarq.output.text import counted, percent, shortened
from bulwarq.results.audit import DataRecord, Robustness
from bulwarq.results.evaluation import Evaluation
from bulwarq.results.finding import TRAINING_ROWS_SCORED, Finding

FEWEST_ROWS = 20  # a perfect score on fewer leaves its 95% interval more than 17 points wide
LEAST_INFLUENCE = 0.2


def has_learnt_nothing(evaluation: Evaluation) -> bool:
    """Such a model is hard to fool, which must not pass for robustness."""
    constant = any(finding.code in ("constant", "one-class") for finding in evaluation.findings)
    chance = 1 / len(evaluation.class_names) if len(evaluation.per_class) > 1 else 0
    return constant or fmean(row.clean_accuracy for row in evaluation.per_class) <= chance + 1e-9


def effective_rows(evaluation: Evaluation) -> float:
    """Return the number of rows, equally many in each class, whose mean over classes would be as certain."""
    counts = [row.n_samples for row in evaluation.per_class]
    return len(counts) ** 2 / sum(1 / count for count in counts)


def missing_evidence(result: Robustness, data: DataRecord) -> list[Finding]:
    """Return a warning for each reason why high figures would mean nothing here."""
    return [*untested(result.evaluation.threat.eps, result.influence, data), *_thin_rows(result.evaluation)]


def untested(eps: float, influence: float, data: DataRecord) -> Iterator[Finding]:
    """Yield those reasons that no number of test rows would mend."""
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
    if data.training_rows_scored:
        yield TRAINING_ROWS_SCORED


def _thin_rows(evaluation: Evaluation) -> Iterator[Finding]:
    rarest = min(evaluation.per_class, key=lambda row: row.n_samples)
    if len(evaluation.per_class) == 1:
        yield _warning(
            "single-class",
            "The test rows hold a single class",
            f"All are “{shortened(rarest.name)}”, so a fixed answer would do as well as any model.",
            "Give test rows of every class.",
        )
    elif effective_rows(evaluation) < FEWEST_ROWS - 1e-9:
        yield _warning(
            "few-rows",
            "There are too few test rows",
            f"With {counted(evaluation.n_samples, 'row')}, of which the class “{shortened(rarest.name)}” has "
            f"{rarest.n_samples:,}, the mean over classes is less certain than {FEWEST_ROWS} rows would "
            "make it.",
            "Give more test rows, above all of that class.",
        )


def _warning(code: str, title: str, meaning: str, action: str) -> Finding:
    return Finding(code=code, severity="warning", title=title, meaning=meaning, action=action)
