"""The steps that workers run. Each gets all that it needs as arguments, so no file system is shared."""

import tempfile
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch

from bulwarq import models
from bulwarq.attacks import PGD
from bulwarq.auditing import relative_threat
from bulwarq.auditing.defending import defense_named
from bulwarq.backends import Simulator
from bulwarq.certification import certify
from bulwarq.data import Dataset
from bulwarq.errors import BulwarqError, UnsupportedError
from bulwarq.evaluation import evaluate, transfer_matrix
from bulwarq.models.base import Classifier, Recipe
from bulwarq.models.running import class_accuracies, score
from bulwarq.results.base import Record
from bulwarq.results.study import UNFINISHED
from bulwarq.split import train_split
from bulwarq.storage import load, save
from bulwarq.study.rows import with_training_rows
from bulwarq.study.spec import SPLIT_KINDS
from bulwarq.theft import audit_theft
from bulwarq.theft.baseline import baseline_accuracy
from bulwarq.threats import Threat
from bulwarq.training import check_learned, train
from bulwarq.version import __version__

_ONE_AT_A_TIME = threading.Lock()  # seeded steps use torch's global generator
_REVISION = 1  # raise it when a step's figures change their meaning, so that stored ones are not reused


class Figure(NamedTuple):
    """A figure about model number `member` of a step. A transfer's `at` is the attacked model's number."""

    measure: str
    at: float | None
    value: float
    member: int = 0


class Outcome(Record):
    """What a step found. It holds no names, so renaming an entry of the study file repeats nothing."""

    figures: tuple[Figure, ...]
    warnings: tuple[str, ...] = ()


class Order(NamedTuple):
    """What to do, as plain data. Its hash names the stored outcome."""

    step: str
    settings: dict[str, Any]
    seed: int
    train_rows: int | None
    version: str = __version__
    revision: int = _REVISION


class Reply(NamedTuple):
    """An outcome and the file of any model trained, or the cause of a failure."""

    outcome: Outcome | None = None
    model: bytes = b""
    failure: str = ""


def perform(order: Order, data: Dataset, members: Sequence[tuple[bytes, int | None]]) -> Reply:
    """Run one step on one thread, given each model that it needs as a file's bytes and its shots."""
    if order.version != __version__:
        return Reply(failure=f"A worker has Bulwarq {__version__}, but the study needs {order.version}.")
    with _ONE_AT_A_TIME, tempfile.TemporaryDirectory() as folder:
        # The workers fill the cores, and figures then do not depend on the machine's size.
        torch.set_num_threads(1)
        path = Path(folder, "model.safetensors")
        try:
            data = with_training_rows(data, order.train_rows, order.seed)
            if order.step == "train":
                model, outcome = _train(data, order.seed, **order.settings)
                save(model, path)
                return Reply(outcome, path.read_bytes())
            loaded = []
            for content, shots in members:
                path.write_bytes(content)
                loaded.append(_with_shots(load(path), shots, order.seed))
            return Reply(_MEASURES[order.step](loaded, data, order.seed, **order.settings))
        except Exception as error:  # one cell's fault must not end the others
            cause = str(error) if isinstance(error, BulwarqError) else f"{type(error).__name__}: {error}"
            return Reply(failure=cause)


def _with_shots(model: Any, shots: int | None, seed: int) -> Any:
    return model.on(Simulator(shots=shots, seed=seed)) if shots else model


def _threat(data: Dataset, threat: dict[str, Any]) -> Threat:
    sized = relative_threat(data.schema, threat["eps"], threat["norm"])
    return sized if threat.get("clip", True) else replace(sized, bounds=None)


def _train(
    data: Dataset, seed: int, model: dict[str, Any], defense: dict[str, Any]
) -> tuple[Classifier, Outcome]:
    kind, shots, options = model["kind"], model["shots"], dict(model["options"])
    common: dict[str, Any] = {"seed": seed, "progress": False}
    if defense["kind"] != "none":
        common["defense"] = defense_named(defense["kind"], _threat(data, defense), **defense["options"])
    elif kind == "sealed":  # fitted in one pass; the schedule is for its defended cells
        options = {key: value for key, value in options.items() if key not in Recipe.model_fields}
    figures, epochs = [], options.get("epochs")
    if kind in SPLIT_KINDS:
        backends = [Simulator(shots=shots, seed=seed)] if shots else None
        trained: Any = train_split(data, kind, backends=backends, **common, **options)
    else:
        schedule = {
            key: options.pop(key) for key in (*Recipe.model_fields, "decay", "balance") if key in options
        }
        trained = _with_shots(getattr(models, kind)(data, seed=seed, **options), shots, seed)
        for name, values in train(trained, data, **common, **schedule).tracked.items():
            figures += [Figure(f"{name}_at_epoch", epoch, value) for epoch, value in enumerate(values, 1)]
            figures.append(Figure(name, None, values[-1]))
    warnings = []
    if unfinished := check_learned(trained, data, epochs):
        figures.append(Figure(UNFINISHED, None, 1))
        warnings.append(f"Not ranked: after so few epochs, {unfinished.symptom}. Train for longer.")
    scores = _scores(trained, data)
    for number, share in enumerate(trained.shares if kind == "stiq" else (), 1):
        scores += _scores(share, data, f"share_{number}_")
    return trained, Outcome(figures=(*scores, *figures), warnings=warnings)


def _scores(model: Classifier, data: Dataset, prefix: str = "") -> list[Figure]:
    found = score(model, data)
    return [
        Figure(prefix + name, None, getattr(found, name))
        for name in ("accuracy", "balanced_accuracy", "loss")
    ]


def _robustness(members: list[Classifier], data: Dataset, seed: int, threat: dict[str, Any]) -> Outcome:
    rows = data.x_test, data.y_test, _threat(data, threat)
    result = evaluate(members[0], *rows, seed=seed, progress=False)
    figures = [
        Figure("robust_accuracy", None, result.robust_accuracy),
        Figure("balanced_robust_accuracy", None, fmean(own.robust_accuracy for own in result.per_class)),
    ]
    figures += [Figure("accuracy_at_eps", point.eps, point.accuracy) for point in result.curve]
    if threat["pgd"]:
        own = transfer_matrix(members, *rows, attack=PGD(**threat["pgd"]), seed=seed, progress=False)
        figures.append(Figure("pgd_accuracy", None, own.accuracy[0][0]))
    if result.fidelity is not None:
        figures.append(Figure("fidelity", None, result.fidelity.mean().item()))
    found = [f"{f.title}. {f.meaning}" for f in result.findings if f.severity == "warning"]
    return Outcome(figures=figures, warnings=found)


def _proof(members: list[Classifier], data: Dataset, seed: int, threat: dict[str, Any]) -> Outcome:
    try:
        proof = certify(
            members[0], data.x_test, data.y_test, _threat(data, threat), seed=seed, progress=False
        )
    except UnsupportedError as reason:
        return Outcome(figures=(), warnings=[f"No proof. {reason}"])
    per_class = class_accuracies(proof.certified, proof.labels)
    return Outcome(
        figures=[
            Figure("certified_accuracy", None, proof.certified_accuracy),
            Figure("balanced_certified_accuracy", None, fmean(per_class.values())),
        ]
    )


def _transfer(members: list[Classifier], data: Dataset, seed: int, threat: dict[str, Any]) -> Outcome:
    attack = PGD(**threat["pgd"] or {})
    rows = data.x_test, data.y_test, _threat(data, threat)
    matrix = transfer_matrix(members, *rows, attack=attack, seed=seed, progress=False).accuracy
    return Outcome(
        figures=[
            Figure("transfer_accuracy", i, value, j)
            for i, row in enumerate(matrix)
            for j, value in enumerate(row)
        ]
    )


def _theft(members: list[Classifier], data: Dataset, seed: int, draws: int) -> Outcome:
    try:
        theft = audit_theft(members[0], data, draws=draws, seed=seed, progress=False)
    except UnsupportedError as reason:
        return Outcome(figures=(), warnings=[f"No theft audit. {reason}"])
    figures = [Figure("theft_advantage", None, theft.advantage), Figure("theft_placebo", None, theft.placebo)]
    if theft.shares:
        figures.append(
            Figure("centred_share_accuracy", None, float(np.mean([s.centred for s in theft.shares])))
        )
    for field in "thief_accuracy", "control_accuracy", "advantage":
        figures += [Figure(f"{field}_at_labels", p.labels, getattr(p, field)) for p in theft.curves[0].points]
    return Outcome(figures=figures)


def _baseline(members: list[Classifier], data: Dataset, seed: int) -> Outcome:
    return Outcome(figures=[Figure("svm_accuracy", None, baseline_accuracy(members[0], data))])


_MEASURES: dict[str, Callable[..., Outcome]] = {
    "robustness": _robustness,
    "proof": _proof,
    "transfer": _transfer,
    "theft": _theft,
    "baseline": _baseline,
}
