"""`bulwarq train`: train a model, with or without a defence."""

import inspect
import operator
from enum import StrEnum
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import bulwarq as bq
from bulwarq.arguments import given
from bulwarq.cli import options
from bulwarq.cli.options import typed
from bulwarq.errors import InputError
from bulwarq.files import MODEL_FILE, check_outputs

if TYPE_CHECKING:
    from bulwarq.data import Dataset, Schema
    from bulwarq.models import Classifier
    from bulwarq.training import Objective


class Kind(StrEnum):
    REUPLOADING = "reuploading"
    AMPLITUDE = "amplitude"
    HYBRID = "hybrid"
    CONVNET = "convnet"
    FOURIER = "fourier"


class Defense(StrEnum):
    ADVERSARIAL = "adversarial"
    TRADES = "trades"
    CERTIFIED = "certified"
    LIPSCHITZ = "lipschitz"
    GAUSSIAN_NOISE = "gaussian-noise"


def train(
    data: options.Data,
    output: options.Output,
    model: Annotated[
        Kind | None,
        Option(metavar="NAME", help=f"One of {', '.join(Kind)}.", show_default=Kind.REUPLOADING.value),
    ] = None,
    start: Annotated[Path | None, Option("--from", metavar="MODEL", help="A model to train further.")] = None,
    defense: Annotated[
        list[Defense] | None,
        Option(metavar="NAME", help=f"One of {', '.join(Defense)}. Repeat it to combine."),
    ] = None,
    eps: options.Eps = None,
    norm: options.NormChoice = None,
    seed: options.Seed = 0,
    label: options.Label = None,
    ignore: options.Ignore = None,
    keep: options.Keep = None,
    fixed: options.Fixed = None,
    classes: options.Classes = None,
    decimal: options.Decimal = None,
    encoding: options.Encoding = None,
    image_size: options.ImageSize = None,
    qubits: options.Qubits = None,
    layers: options.Layers = None,
    epochs: options.Epochs = None,
    batch_size: options.BatchSize = None,
    learning_rate: options.LearningRate = None,
    device: options.Device = None,
    backend: options.Backends = None,
    shots: options.Shots = None,
    budget: options.Budget = None,
    allow_same_provider: options.AllowSameProvider = False,
) -> None:
    """Train a classifier, or harden one that you have."""
    if start and (unused := given(model=model, qubits=qubits, layers=layers)):
        raise InputError(
            f"--from keeps the model as it is built, so --{next(iter(unused))} cannot apply. Drop one."
        )
    if set(defense or ()) <= {Defense.LIPSCHITZ} and given(eps=eps, norm=norm):
        raise InputError(
            "--eps and --norm size a defence's attack, and there is none. Add --defense adversarial."
        )
    check_outputs({output: MODEL_FILE}, [data, start])

    from bulwarq.cli.learning import finish, read
    from bulwarq.cli.placement import placed
    from bulwarq.models.running import device_named

    home = device_named(device)
    earlier = bq.load(start) if start else None
    reading = given(label=label, ignore=ignore, decimal=decimal, encoding=encoding)
    like = earlier.schema if earlier and earlier.schema.ranges else None  # an import may have no data
    stratify = not isinstance(earlier, bq.models.Sealed)  # as in `split`
    shaping = given(keep=keep, fixed=fixed, classes=classes, image_size=image_size)
    dataset = read(data, **reading, **shaping, like=like, seed=seed, stratify=stratify)
    classifier = earlier or _build(
        model or Kind.REUPLOADING, dataset, seed, **given(n_qubits=qubits, n_layers=layers)
    )
    objective = _objective(defense, dataset.schema, eps, norm) if defense else None
    view = placed(classifier.to(home), backend, shots, budget, allow_same_provider, seed)
    bq.train(
        view,
        dataset,
        defense=objective,
        epochs=epochs,
        batch_size=batch_size,
        learning_rate=learning_rate,
        seed=seed,
    )
    if like:
        view.schema = dataset.schema  # it also knows the rows held out here
    elif view.schema.ranges is None:  # it remembers no data, so its audit must be told again
        reading |= given(keep=keep, fixed=fixed, classes=classes)
    finish(view, dataset, output, data, *typed(**reading, eps=eps, norm=norm, before=start))


def _build(kind: Kind, data: "Dataset", seed: int, **size: int) -> "Classifier":
    build = getattr(bq.models, kind)
    if size.keys() - inspect.signature(build).parameters.keys():
        raise InputError(f"A {kind} model has no circuit. Leave out --qubits and --layers.")
    return build(data, seed=seed, **size)  # type: ignore[no-any-return]


def _objective(names: list[Defense], schema: "Schema", eps: float | None, norm: str | None) -> "Objective":
    from bulwarq.auditing import relative_threat
    from bulwarq.auditing.defending import defense_named

    threat = relative_threat(schema, **given(eps=eps, norm=norm))
    return reduce(operator.add, (defense_named(name, threat) for name in dict.fromkeys(names)))
