"""`bulwarq split`: train a model that its hosts cannot steal."""

from enum import StrEnum
from typing import Annotated

from typer import Option

import bulwarq as bq
from bulwarq.arguments import given
from bulwarq.cli import options
from bulwarq.cli.options import typed
from bulwarq.output.files import MODEL_FILE, check_outputs


class Method(StrEnum):
    SEALED = "sealed"
    STIQ = "stiq"


class Head(StrEnum):
    KERNEL = "kernel"
    LINEAR = "linear"


def split(
    data: options.Data,
    output: options.Output,
    method: Annotated[
        Method, Option(help="Sealed circuits hold nothing of the labels. STIQ is the published scheme.")
    ] = Method.SEALED,
    head: Annotated[
        Head | None,
        Option(help="A sealed model's head. Proofs need a linear one.", show_default=Head.KERNEL.value),
    ] = None,
    seed: options.Seed = 0,
    label: options.Label = None,
    ignore: options.Ignore = None,
    keep: options.Keep = None,
    fixed: options.Fixed = None,
    classes: options.Classes = None,
    decimal: options.Decimal = None,
    encoding: options.Encoding = None,
    image_size: options.ImageSize = None,
    shares: Annotated[int | None, Option(min=2, metavar="N", help="The number of circuits.")] = None,
    qubits: options.Qubits = None,
    layers: options.Layers = None,
    epochs: options.Epochs = None,
    batch_size: options.BatchSize = None,
    learning_rate: options.LearningRate = None,
    balance: options.Balance = True,
    device: options.Device = None,
    backend: options.Backends = None,
    shots: options.Shots = None,
    budget: options.Budget = None,
    allow_same_provider: options.AllowSameProvider = False,
) -> None:
    """Train a model whose circuits can run on a cloud without giving it away."""
    check_outputs({output: MODEL_FILE}, [data])

    from bulwarq.cli.placement import chosen
    from bulwarq.cli.trained_model import finish, read
    from bulwarq.models.placement import device_named

    backends, home = chosen(backend, shots, budget, seed), device_named(device)
    reading = given(label=label, ignore=ignore, decimal=decimal, encoding=encoding)
    stratify = method is not Method.SEALED  # labels must not choose the rows that a sealed model sends
    shaping = given(keep=keep, fixed=fixed, classes=classes, image_size=image_size)
    dataset = read(data, **reading, **shaping, seed=seed, stratify=stratify)
    model = bq.train_split(
        dataset,
        method.value,
        **given(head=head and head.value, n_shares=shares, n_qubits=qubits, n_layers=layers, device=home),
        epochs=epochs,
        batch_size=batch_size,
        learning_rate=learning_rate,
        backends=backends,
        allow_same_provider=allow_same_provider,
        balance=balance,
        seed=seed,
    )
    finish(model, dataset, epochs, output, data, *typed(**reading))
