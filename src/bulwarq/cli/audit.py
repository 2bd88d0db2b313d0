"""`bulwarq audit`: prove, attack and try to steal a model, and write the report."""

import math
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

import bulwarq as bq
from bulwarq.arguments import given
from bulwarq.cli import options
from bulwarq.cli.console import say, say_notes, show_audit
from bulwarq.cli.user_code import build_model, file_and_function
from bulwarq.errors import InputError
from bulwarq.files import check_outputs
from bulwarq.report import FILES

if TYPE_CHECKING:
    from torch import nn

    from bulwarq.auditing import Audit
    from bulwarq.data import Dataset

_DEFENSES = {"robust": "adversarial", "certified": "certified"}
_ROUNDING = 1e-7  # the figures are float32 means


def _threshold(what: str) -> Any:
    return Option(min=0, max=1, metavar="A", help=f"Exit with 1 if {what} accuracy is below this fraction.")


def audit(
    model: Annotated[
        str,
        Argument(
            metavar="MODEL",
            help="A model file, or FILE.py:FUNCTION for any torch module.",
            show_default=False,
        ),
    ],
    data: options.Data,
    out: Annotated[Path, Option(metavar="DIR", help="Where to write report.html and report.json.")],
    eps: options.Eps = None,
    norm: options.NormChoice = None,
    min_robust_accuracy: Annotated[float | None, _threshold("attacked")] = None,
    min_certified_accuracy: Annotated[float | None, _threshold("proved")] = None,
    before: Annotated[str | None, Option(metavar="MODEL", help="An earlier model to compare with.")] = None,
    theft: Annotated[bool, Option(help="Also try to steal the model.")] = True,
    seed: options.Seed = 0,
    label: options.Label = None,
    ignore: options.Ignore = None,
    fixed: options.Fixed = None,
    classes: options.Classes = None,
    decimal: options.Decimal = None,
    max_rows: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Audit a random sample of the rows."),
    ] = None,
    device: options.Device = None,
    backend: options.Backends = None,
    shots: options.Shots = None,
    budget: options.Budget = None,
    allow_same_provider: options.AllowSameProvider = False,
) -> None:
    """Find out whether a model can be fooled or stolen, and write a report."""
    thresholds = given(robust=min_robust_accuracy, certified=min_certified_accuracy)
    for name, least in thresholds.items():
        if math.isnan(least):  # no figure is below it, so it would always pass
            raise InputError(f"--min-{name}-accuracy is nan, but must be a fraction from 0 to 1.")
    references = [file_and_function(each) for each in (model, before) if each is not None]
    check_outputs([out / name for name in FILES], [data, *(file for file, _ in references)])

    from bulwarq.auditing import relative_threat
    from bulwarq.cli.invocation import invocation
    from bulwarq.cli.placement import placed, say_spending
    from bulwarq.models.running import device_named

    home = device_named(device)
    models = [
        bq.load(file) if function is None else build_model(file, function) for file, function in references
    ]
    reading = given(label=label, ignore=ignore, decimal=decimal, fixed=fixed, classes=classes)
    dataset = _sample(_rows_to_audit(data, models, reading, seed), max_rows, seed)
    threat = relative_threat(dataset.schema, **given(eps=eps, norm=norm))
    each = budget and budget // len(models)
    views = [placed(one.to(home), backend, shots, each, allow_same_provider, seed) for one in models]
    result = bq.audit(views[0], dataset, threat, before=views[1] if before else None, theft=theft, seed=seed)
    run = invocation(model, data, dataset.schema, reading, eps=eps, norm=norm)
    result = result.model_copy(update={"invocation": run})
    show_audit(result, result.save(out), guarded="certified" in thresholds)
    for view in views:
        say_spending(view)
    if failures := _failures(result, thresholds):
        say("\n".join(f"Failed: {failure}" for failure in failures), "red")
        raise Exit(1)
    for name, least in thresholds.items():
        say(f"Passed: {name} accuracy is at least {least:g}.", "green")


def _failures(result: "Audit", thresholds: dict[str, float]) -> list[str]:
    from bulwarq.report.verdict import useless

    figures = {"robust": result.robust_accuracy, "certified": result.certified_accuracy or 0}
    failures = [
        f"{name} accuracy is {figures[name]:.4g}, below the {least:g} asked for. "
        + _remedy(result, name, least)
        for name, least in thresholds.items()
        if figures[name] < least - _ROUNDING
    ]
    if thresholds and useless(result.evaluation):  # always giving the commonest class is provably robust
        failures.append("the model is no better than a fixed answer, so it meets no threshold.")
    return failures


def _remedy(result: "Audit", name: str, least: float) -> str:
    if result.clean_accuracy < least - _ROUNDING:
        return (
            f"Even with no attack it is {result.clean_accuracy:.4g}, so train a more accurate model first, "
            "with a smaller --eps or no defence."
        )
    cause = f"{result.robustness.no_proof} " if name == "certified" and result.robustness.no_proof else ""
    return f"{cause}Train with --defense {_DEFENSES[name]} at the same --eps. If you have, lower --eps."


def _rows_to_audit(source: str, models: list["nn.Module"], reading: dict[str, Any], seed: int) -> "Dataset":
    from bulwarq.cli.learning import read
    from bulwarq.data import load_audit_data

    model = models[0]
    if not isinstance(model, bq.models.Classifier) or model.schema.ranges is None:
        caveat = (
            "This model does not record its training rows. If some of these were among them, they flatter it."
        )
        data = read(source, **reading, seed=seed)
        say_notes([caveat])
        return replace(data, notes=(*data.notes, caveat))
    if unused := reading.keys() & {"fixed", "classes"}:
        raise InputError(
            f"The model remembers its classes and fixed columns. Give --{min(unused)} to train instead."
        )
    # Score the rows that no model has seen. Two seeds share too few of them, so `audit` refuses that case.
    ways = {(split.fingerprint, split.stratified) for split in model.schema.splits}
    names = model.class_names  # `audit` refuses a model with other classes
    schemas = [
        one.schema for one in models if isinstance(one, bq.models.Classifier) and one.class_names == names
    ]
    splits = (split for schema in schemas for split in schema.splits)
    others = tuple(split for split in splits if (split.fingerprint, split.stratified) not in ways)
    schema = model.schema.model_copy(update={"splits": model.schema.splits + others})
    data = load_audit_data(source, schema, **reading)
    say_notes(data.notes)
    return data


def _sample(data: "Dataset", n_rows: int | None, seed: int) -> "Dataset":
    import torch

    if n_rows is None or n_rows >= len(data.x_test):
        return data
    rows = (
        torch.randperm(len(data.x_test), generator=torch.Generator().manual_seed(seed))[:n_rows].sort().values
    )
    note = f"Audited a random {n_rows:,} of those {len(data.x_test):,} rows."
    say_notes([note])
    return replace(data, x_test=data.x_test[rows], y_test=data.y_test[rows], notes=(*data.notes, note))
