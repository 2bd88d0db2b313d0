"""Untrained split models. Each share is built as `models.hybrid` builds a model."""

from typing import Annotated, Any

from pydantic import Field, NonNegativeFloat, PositiveFloat

from bulwarq.arguments.settings import Seed
from bulwarq.circuits import Ansatz
from bulwarq.data import Dataset
from bulwarq.errors import InputError
from bulwarq.models.base import builder
from bulwarq.models.encoded import (
    CNOT_QUBITS,
    Components,
    EncodedConfig,
    Rotation,
    default_encoding,
    layout_for,
)
from bulwarq.models.quantum import Layers, Qubits
from bulwarq.split.base import MAX_SHARES
from bulwarq.split.kernel_head import MAX_CENTRES
from bulwarq.split.sealed import Head, Sealed, SealedConfig, is_stratified
from bulwarq.split.stiq import Aggregated, Aggregator, Divergence, Stiq, StiqConfig

Shares = Annotated[int, Field(ge=2, le=MAX_SHARES)]
Ansatzes = Ansatz | list[Ansatz] | tuple[Ansatz, ...]  # one for all shares, or one for each

# On more qubits, untrained strongly entangling layers shrink every Z string to the size of the shot noise.
_SCRAMBLED_QUBITS = 6


@builder
def build_sealed(
    data: Dataset,
    *,
    n_shares: Shares | None = None,
    n_qubits: Qubits | None = None,
    n_layers: Layers = 6,
    n_components: Components | None = None,
    ansatz: Ansatzes | None = None,
    encoding: Rotation | None = None,
    span: PositiveFloat | None = None,
    head: Head | None = None,
    seed: Seed = 0,
) -> Sealed:
    """Return a sealed model whose head is not yet fitted. Above 6 qubits the default ansatz is circuit 4."""
    chosen = encoding or default_encoding(data.schema, n_qubits)
    if wide := chosen == "rz-cnot":
        n_qubits = n_qubits or CNOT_QUBITS
    if ansatz is None:
        ansatz = 4 if n_qubits and n_qubits > _SCRAMBLED_QUBITS else "strongly-entangling"
    layout = {"n_qubits": n_qubits, "n_layers": n_layers, "encoding": chosen, "span": span}
    config = SealedConfig(
        shares=_shares(data, n_shares, ansatz, n_components=n_components, **layout),
        head=head or ("linear" if wide else "kernel"),
        n_centres=min(MAX_CENTRES, len(data.x_train)),
        stratified=is_stratified(data.schema),
        sized_by_classes=(wide and encoding is None) or None,
    )
    model = Sealed(data.schema, config)
    model.front.fit(data)
    return model


@builder
def build_stiq(
    data: Dataset,
    *,
    n_shares: Shares | None = None,
    n_qubits: Qubits | None = None,
    n_layers: Layers = 6,
    n_components: Components | None = None,
    ansatz: Ansatzes = "strongly-entangling",
    encoding: Rotation | None = None,
    span: PositiveFloat | None = None,
    aggregator: Aggregator = "mean",
    outputs: Aggregated = "logits",
    divergence: Divergence = "cosine",
    penalty: NonNegativeFloat = 1.0,
    seed: Seed = 0,
) -> Stiq:
    """Return an untrained STIQ model. `outputs` is what it aggregates, and `penalty` the paper's lambda."""
    layout = {"n_qubits": n_qubits, "n_layers": n_layers, "encoding": encoding, "span": span}
    shares = _shares(data, n_shares, ansatz, n_components=n_components, **layout)
    config = StiqConfig(
        shares=shares, aggregator=aggregator, outputs=outputs, divergence=divergence, penalty=penalty
    )
    model = Stiq(data.schema, config)
    model.front.fit(data)
    return model


def _shares(
    data: Dataset, n_shares: int | None, ansatz: Ansatzes, **layout: Any
) -> tuple[EncodedConfig, ...]:
    ansatzes = ansatz if isinstance(ansatz, list | tuple) else [ansatz]
    n_shares = n_shares or min(max(2, len(ansatzes)), MAX_SHARES)
    if len(ansatzes) not in (1, n_shares):
        raise InputError(f"{len(ansatzes)} ansatzes were given for {n_shares} shares. Give one each, or one.")
    return tuple(layout_for(data, ansatz=own, **layout) for own in ansatzes) * (n_shares // len(ansatzes))
