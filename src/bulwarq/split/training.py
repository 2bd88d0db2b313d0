"""One call from data to a trained split model."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import nn

from bulwarq.arguments import given
from bulwarq.backends import Backend
from bulwarq.circuits import Ansatz
from bulwarq.data import Dataset
from bulwarq.errors import InputError
from bulwarq.models.base import Recipe
from bulwarq.models.encoded import Rotation, layout_for
from bulwarq.models.kernel_head import MAX_CENTRES
from bulwarq.models.quantum import Qubits
from bulwarq.models.running import device_named
from bulwarq.models.sealed import Head, Sealed, SealedConfig, is_stratified
from bulwarq.models.seeding import seeded
from bulwarq.models.split import MAX_SHARES, SplitModel
from bulwarq.models.stiq import Aggregator, Divergence, Outputs, Stiq, StiqConfig
from bulwarq.settings import Seed, Settings, validated
from bulwarq.split.budget import check_budgets
from bulwarq.training import Objective, train
from bulwarq.training.objective import check_defense
from bulwarq.training.optimizers import Optimizer, adam

# On more qubits, untrained strongly entangling layers shrink every Z string to the size of the shot noise.
_SCRAMBLED_QUBITS = 6


class _Request(Settings):
    method: Literal["sealed", "stiq"]
    n_shares: Annotated[int, Field(ge=2, le=MAX_SHARES)]
    n_qubits: Qubits
    seed: Seed


def train_split(
    data: Dataset,
    method: Literal["sealed", "stiq"] = "sealed",
    *,
    n_shares: int | None = None,
    n_qubits: int = 4,
    n_layers: int = 6,
    n_components: int | None = None,
    ansatz: Ansatz | Sequence[Ansatz] | None = None,
    encoding: Rotation = "rz",
    span: float = math.pi,
    head: Head | None = None,
    aggregator: Aggregator | None = None,
    outputs: Outputs | None = None,
    divergence: Divergence | None = None,
    penalty: float | None = None,
    defense: Objective | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    balance: bool = True,
    backends: Sequence[Backend] | None = None,
    allow_same_provider: bool = False,
    device: str | torch.device | None = None,
    seed: int = 0,
    progress: bool = True,
) -> SplitModel:
    """Return a trained split model, in eval mode and on `backends` and `device` if they are given.

    Each share is built as `models.hybrid` builds a model. `ansatz` and `backends` may list one for each
    share, and there are two shares unless they or `n_shares` say otherwise. The default ansatz is
    "strongly-entangling", or circuit 4 for a sealed model on more than 6 qubits.

    "sealed" takes `head` ("kernel"). It is fitted in one pass, so it has epochs only with a `defense`.
    "stiq" takes `aggregator` ("mean"), the `outputs` that it aggregates ("logits"), `divergence` ("cosine")
    and `penalty` (the paper's lambda, 1).

    Rare classes count as much as common ones unless `balance` is False. `training.check_learned` tells
    whether the result is better than a fixed answer.
    """
    hosts = list(backends) if isinstance(backends, Sequence) else [] if backends is None else [backends]
    ansatzes: list[Any] = list(ansatz) if isinstance(ansatz, list | tuple) else [ansatz]
    n_shares = max(2, len(ansatzes), len(hosts)) if n_shares is None else n_shares
    request = validated(_Request, method=method, n_shares=n_shares, n_qubits=n_qubits, seed=seed)
    if len(ansatzes) not in (1, request.n_shares):
        raise InputError(f"{len(ansatzes)} ansatzes were given for {n_shares} shares. Give one each, or one.")
    if ansatz is None:
        ansatzes = [
            4 if method == "sealed" and request.n_qubits > _SCRAMBLED_QUBITS else "strongly-entangling"
        ]
    layout = {"n_qubits": n_qubits, "n_layers": n_layers, "encoding": encoding, "span": span}
    shares = [layout_for(data, ansatz=own, n_components=n_components, **layout) for own in ansatzes]
    shares *= request.n_shares // len(shares)

    stiq = given(aggregator=aggregator, outputs=outputs, divergence=divergence, penalty=penalty)
    sealed = given(head=head)
    schedule = given(epochs=epochs, batch_size=batch_size, learning_rate=learning_rate)
    schedule = validated(Recipe, **schedule).model_dump(exclude_unset=True)
    unused = sealed if method == "stiq" else stiq | (schedule if defense is None else {})
    if unused:
        raise InputError(
            f"{' and '.join(unused)} would have no effect with method={method!r}"
            f"{' and no defence' if unused.keys() & schedule else ''}. Leave that out, or change the method."
        )

    with seeded(request.seed):
        model: SplitModel
        if method == "stiq":
            model = Stiq(data.schema, validated(StiqConfig, shares=shares, **stiq))
        else:
            sealed["n_centres"] = min(MAX_CENTRES, len(data.x_train))
            sealed["stratified"] = is_stratified(data.schema)
            model = Sealed(data.schema, validated(SealedConfig, shares=shares, **sealed))
    model.to(device_named(device))
    if hosts:
        model = model.on(*hosts, allow_same_provider=allow_same_provider)
    check_defense(defense)
    if defense is not None:
        if isinstance(model, Sealed):
            model.check_private("Training with a defence")
        defense.prepare(model, model.recipe())  # a refusal should come before any circuit is paid for
    passes = schedule.get("epochs", model.recipe().for_rows(len(data.x_train)).epochs)
    check_budgets(model, len(data.x_train), passes if method == "stiq" else None)
    model.front.fit(data)

    schedule |= {"balance": balance, "seed": seed, "progress": progress}
    if isinstance(model, Sealed):
        model.fit(data, balance=balance)
        if defense is not None:
            train(model, data, defense=defense, **schedule)
    else:
        model.calibrate(data)  # the heads then learn from corrected values, and suit the simulator too
        train(model, data, defense=defense, optimizers=_adam_each, **schedule)
    return model


def _adam_each(model: nn.Module, learning_rate: float) -> list[Optimizer]:
    assert isinstance(model, SplitModel)
    return [optimizer for share in model.shares for optimizer in adam(share, learning_rate)]
