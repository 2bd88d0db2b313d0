"""The steps that workers run. Each gets all that it needs as arguments, so no file system is shared."""

import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from bulwarq.auditing.section import Figure
from bulwarq.backends import Simulator
from bulwarq.data import Dataset
from bulwarq.data.scored_rows import without_repeats
from bulwarq.defenses.catalogue import defense_named
from bulwarq.errors import BulwarqError
from bulwarq.kinds import KINDS
from bulwarq.models.base import Classifier
from bulwarq.models.recipe import Schedule
from bulwarq.models.score import score
from bulwarq.results.finding import Finding
from bulwarq.results.study import UNFINISHED
from bulwarq.storage import load, save
from bulwarq.study.measures import Outcome, measured, relative
from bulwarq.study.rows import with_training_rows
from bulwarq.training import check_learned
from bulwarq.version import __version__

_ONE_AT_A_TIME = threading.Lock()  # seeded steps use torch's global generator
_REVISION = 1  # raise it when a step's figures change their meaning, so that stored ones are not reused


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
            return Reply(measured(order.step, loaded, data, order.seed, order.settings))
        except Exception as error:  # one cell's fault must not end the others
            cause = str(error) if isinstance(error, BulwarqError) else f"{type(error).__name__}: {error}"
            return Reply(failure=cause)


def _with_shots(model: Any, shots: int | None, seed: int) -> Any:
    return model.on(Simulator(shots=shots, seed=seed)) if shots else model


def _train(
    data: Dataset, seed: int, model: dict[str, Any], defense: dict[str, Any]
) -> tuple[Classifier, Outcome]:
    kind, options, objective = KINDS[model["kind"]], model["options"], None
    layout, schedule = (
        {k: options[k] for k in own if k in options} for own in (kind.build_settings, kind.fit_settings)
    )
    if defense["kind"] != "none":
        objective = defense_named(defense["kind"], relative(data, defense), **defense["options"])
    elif kind.sealed:  # it is fitted in one pass, and the schedule is for its defended cells
        schedule = {key: value for key, value in schedule.items() if key not in Schedule.model_fields}
    trained = _with_shots(kind.build(data, seed=seed, **layout), model["shots"], seed)
    history = kind.fit(trained, data, defense=objective, seed=seed, progress=False, **schedule)
    unfinished, declared = check_learned(trained, data, schedule.get("epochs")), trained.declaration()
    scored, _ = without_repeats(data)
    figures, findings = _scores(trained, scored), []
    for number, share in enumerate(declared.circuits if declared.combine else (), 1):
        figures += _scores(share, scored, f"share_{number}_")
    for name, values in history.tracked.items() if history else ():
        figures += [Figure(f"{name}_at_epoch", epoch, value) for epoch, value in enumerate(values, 1)]
        figures.append(Figure(name, None, values[-1]))
    if unfinished:
        figures.append(Figure(UNFINISHED, None, 1))
        meaning = f"After so few epochs, {unfinished.symptom}. Train for longer."
        findings.append(Finding(code=UNFINISHED, severity="warning", title="Not ranked", meaning=meaning))
    return trained, Outcome(figures=figures, findings=findings)


def _scores(model: Classifier, data: Dataset, prefix: str = "") -> list[Figure]:
    found = score(model, data)
    return [
        Figure(prefix + name, None, getattr(found, name))
        for name in ("accuracy", "balanced_accuracy", "loss")
    ]
