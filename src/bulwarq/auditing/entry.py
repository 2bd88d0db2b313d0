"""`audit` and its result."""

from dataclasses import replace
from pathlib import Path

from torch import Tensor, nn

from bulwarq.arguments import as_path
from bulwarq.auditing.describing import choose_examples, describe_data, describe_model, describe_moves
from bulwarq.auditing.spans import relative_threat
from bulwarq.certification import certify
from bulwarq.data import Dataset
from bulwarq.data.dataset import check_dataset
from bulwarq.data.schema import check_alike
from bulwarq.errors import InputError, LimitError, UnsupportedError
from bulwarq.evaluation import evaluate
from bulwarq.files import PathLike, write_atomically
from bulwarq.models.base import Classifier
from bulwarq.models.borrowing import check_module
from bulwarq.report import PAGE, RECORD
from bulwarq.report.verdict import plain_verdict
from bulwarq.results.audit import AuditRecord, Robustness, Theft
from bulwarq.results.certification import Certification
from bulwarq.results.evaluation import Finding
from bulwarq.theft import audit_theft
from bulwarq.threats import Threat, check_threat

_UNCALIBRATED = Finding(
    code="uncalibrated",
    severity="warning",
    title="The model is not calibrated to its noisy backend",
    meaning="Noise shrinks what its head reads, which can cost much of its accuracy.",
    action="It was audited as it is. Correct it with model.calibrate(data), or with bulwarq calibrate.",
)


class Audit(AuditRecord):
    """The result of `audit`. It prints as its verdict, and a notebook shows the whole report."""

    def save(self, folder: PathLike) -> Path:
        """Write `report.html` and `report.json` in `folder`, and return the page's path."""
        from bulwarq.report.html import audit_page  # it loads matplotlib

        if as_path(folder, "folder").suffix in (".html", ".json"):
            raise InputError(f"save takes a folder, not {folder!r:.60}. It writes {PAGE} and {RECORD} there.")
        files = {RECORD: self.model_dump_json(), PAGE: audit_page(self)}
        for name, text in files.items():
            write_atomically(Path(folder, name), text.encode())
        return Path(folder, PAGE)

    def __repr__(self) -> str:
        return plain_verdict(self)

    __str__ = __repr__


def audit(
    model: nn.Module,
    data: Dataset,
    threat: Threat | None = None,
    *,
    before: nn.Module | None = None,
    theft: bool = True,
    seed: int = 0,
    progress: bool = True,
) -> Audit:
    """Find out whether `model`, any torch module, can be fooled on the test rows of `data`, or stolen.

    By default the threat moves each feature by a tenth of its bounds, or of its range where it has none.
    `before` is an earlier model to set beside this one. Where a model admits no proof or no theft audit,
    the rest still runs and the result says why.
    """
    check_dataset(data)
    default_threat = threat is None
    threat = relative_threat(data.schema) if threat is None else threat
    check_threat(threat)
    models = [model] if before is None else [model, before]
    for each in models:
        _check_fits(each, data)
    threat = _for_data(threat, models, data)
    now, *earlier = (_robustness(each, data, threat, seed, progress) for each in models)
    stolen = _theft(model, data, seed, progress) if theft else "The theft audit was switched off."
    return Audit(
        seed=seed,
        data=describe_data(data),
        default_threat=default_threat,
        robustness=now,
        before=next(iter(earlier), None),
        theft=stolen if isinstance(stolen, Theft) else None,
        no_theft=stolen if isinstance(stolen, str) else None,
    )


def _check_fits(model: nn.Module, data: Dataset) -> None:
    check_module(model)
    if isinstance(model, Classifier):
        model.check_held_out(data)
        if model.schema.ranges is not None:  # else it was built from no data set, and its names are made up
            check_alike(model.schema, data.schema, exact=True)


def _for_data(threat: Threat, models: list[nn.Module], data: Dataset) -> Threat:
    """Return one threat for all models. The data supplies the bounds and fixed features that they lack."""
    if isinstance(threat.bounds, str):
        threat = replace(threat, bounds=getattr(models[0], "bounds", None) or data.bounds)
    for owner in (data.schema, *models):
        threat = threat.for_model(owner, data.x_test)
    if not threat.stretch.any():
        raise InputError(
            "Every feature is fixed, so no attack can move. Free one, or give it a scale above 0."
        )
    return threat


def _robustness(model: nn.Module, data: Dataset, threat: Threat, seed: int, progress: bool) -> Robustness:
    x, y, calibrated = data.x_test, data.y_test, getattr(model, "calibrated", True)
    proof, no_proof = None, None
    try:
        proof = certify(model, x, y, threat, seed=seed, progress=progress)
    except UnsupportedError as error:
        no_proof = str(error)
    except LimitError as error:
        no_proof = f"No proof was tried. {error}"
    proved, candidates = (None, None) if proof is None else (proof.certified, _counterexamples(proof, x))
    evaluation = evaluate(
        model, x, y, threat, proved=proved, candidates=candidates, seed=seed, progress=progress
    )
    if len(evaluation.class_names) == len(names := data.class_names):  # a plain module knows no names
        per_class = tuple(row.model_copy(update={"name": names[row.label]}) for row in evaluation.per_class)
        evaluation = evaluation.model_copy(update={"class_names": names, "per_class": per_class})
    if not calibrated:
        evaluation = evaluation.model_copy(update={"findings": (_UNCALIBRATED, *evaluation.findings)})
    return Robustness(
        model=describe_model(model),
        evaluation=evaluation,
        proof=proof,
        no_proof=no_proof,
        examples=choose_examples(evaluation, x),
        moves=describe_moves(evaluation, data),
    )


def _counterexamples(proof: Certification, x: Tensor) -> Tensor:
    """Return `x` with the verifier's counterexamples in place, since attacks may miss some of them."""
    rows = x.to(proof.counterexamples, copy=True)
    rows[proof.broken] = proof.counterexamples.reshape(-1, *x.shape[1:])
    return rows


def _theft(model: nn.Module, data: Dataset, seed: int, progress: bool) -> Theft | str:
    """Return the theft audit, or the reason why there is none."""
    if not len(data.x_train):
        return "A theft audit needs the training rows. Audit the model on the data that it was trained on."
    try:
        stolen = audit_theft(model, data, seed=seed, progress=progress)
    except (UnsupportedError, InputError, LimitError) as error:
        return str(error)
    return Theft(data=describe_data(data), audits=(stolen,))
