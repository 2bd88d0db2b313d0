"""What a study can measure of a trained model: each section of the audit, and a few figures of its own."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from bulwarq.attacks import PGD
from bulwarq.auditing import relative_threat
from bulwarq.auditing.descriptions import describe_data
from bulwarq.auditing.fooling import FOOLING
from bulwarq.auditing.fooling.evidence import missing_evidence
from bulwarq.auditing.fooling.measurement import attempted_proof, effective_threat, robustness
from bulwarq.auditing.section import Figure, Request, Section
from bulwarq.auditing.sections import SECTIONS
from bulwarq.data import Dataset
from bulwarq.data.scored_rows import without_repeats
from bulwarq.errors import UnsupportedError
from bulwarq.evaluation import transfer_matrix
from bulwarq.models.base import Classifier
from bulwarq.results.accuracy import class_mean
from bulwarq.results.base import Record
from bulwarq.results.finding import Finding
from bulwarq.results.study import UNTESTED
from bulwarq.theft.baseline import baseline_accuracy
from bulwarq.threats import Threat

UNDER_A_THREAT = ("robustness", "proof", "transfer")  # the parts of the fooling section


class Outcome(Record):
    """What a step found. It holds no names, so renaming an entry of the study file repeats nothing."""

    figures: tuple[Figure, ...] = ()
    findings: tuple[Finding, ...] = ()
    matrix: tuple[tuple[float, ...], ...] = ()  # accuracy of model j on inputs made to fool model i


def measure_names() -> list[str]:
    """Return the words that a study's `measure` list may hold."""
    return [*UNDER_A_THREAT, *(name for name in SECTIONS if name != FOOLING.name), "baseline"]


def relative(data: Dataset, threat: dict[str, Any]) -> Threat:
    """Return the threat that a table of the study file describes."""
    sized = relative_threat(data.schema, threat["eps"], threat["norm"])
    return sized if threat.get("clip", True) else replace(sized, bounds=None)


def measured(
    name: str, models: list[Classifier], data: Dataset, seed: int, settings: dict[str, Any]
) -> Outcome:
    """Take one measure. Only a transfer matrix has more than one model."""
    data, all_repeated = without_repeats(data)
    request = Request(models[0], data, describe_data(data, training_rows_scored=all_repeated), seed=seed)
    if name in UNDER_A_THREAT:
        threat = settings["threat"]
        return _UNDER_A_THREAT[name](models, replace(request, threat=relative(data, threat)), threat["pgd"])
    if name == "baseline" and data.schema.states:
        return _not_measured("No baseline", "It takes real features. Add a kernel or an mlp model instead.")
    if name == "baseline":
        return Outcome(figures=[Figure("svm_accuracy", None, baseline_accuracy(models[0], data))])
    return _of_section(SECTIONS[name], replace(request, options=settings))


def _of_section(section: Section[Any], request: Request) -> Outcome:
    try:
        result = section.measure(request)
    except UnsupportedError as reason:
        return _not_measured(f"No {section.name} audit", str(reason))
    return Outcome(figures=section.figures(result), findings=section.findings(result, request.described))


def _robustness(models: list[Classifier], request: Request, pgd: dict[str, Any] | None) -> Outcome:
    result = robustness(request.model, request, prove=False)
    figures = [*FOOLING.figures(result)]
    if pgd:
        figures.append(Figure("pgd_accuracy", None, _transfer(models, request, pgd).matrix[0][0]))
    if missing_evidence(result.evaluation.threat.eps, result.influence, request.described):
        figures.append(Figure(UNTESTED, None, 1))
    return Outcome(figures=figures, findings=FOOLING.findings(result, request.described))


def _proof(models: list[Classifier], request: Request, pgd: dict[str, Any] | None) -> Outcome:
    threat, influence = effective_threat(request.model, request)
    proof, reason = attempted_proof(request.model, threat, request)
    if proof is None:
        return _not_measured("No proof", reason or "")
    gaps = missing_evidence(threat.eps, influence, request.described)
    figures = [
        Figure("certified_accuracy", None, proof.certified_accuracy),
        Figure("balanced_certified_accuracy", None, class_mean(proof.certified, proof.labels)),
    ]
    return Outcome(figures=figures + [Figure(UNTESTED, None, 1)] * bool(gaps), findings=gaps)


def _transfer(models: list[Classifier], request: Request, pgd: dict[str, Any] | None) -> Outcome:
    assert request.threat is not None
    rows = request.data.x_test, request.data.y_test, request.threat
    transfer = transfer_matrix(models, *rows, attack=PGD(**pgd or {}), seed=request.seed, progress=False)
    return Outcome(matrix=transfer.accuracy)


def _not_measured(title: str, reason: str) -> Outcome:
    return Outcome(findings=[Finding(code="not-measured", severity="note", title=title, meaning=reason)])


_UNDER_A_THREAT: dict[str, Callable[..., Outcome]] = {
    "robustness": _robustness,
    "proof": _proof,
    "transfer": _transfer,
}
