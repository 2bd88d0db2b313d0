"""The hybrid quantum neural network that the STIQ paper protects."""

import math

from torch import nn

from bulwarq.circuits import Ansatz, z_on_each
from bulwarq.data import Dataset, Schema
from bulwarq.models.base import Recipe
from bulwarq.models.encoded import Encoded, EncodedConfig, Rotation, layout_for
from bulwarq.models.layers import Gain
from bulwarq.models.seeding import seeded

_GAIN = 8.0


class Hybrid(Encoded):
    """Principal components as angles, a trained ansatz, <Z> on every qubit, and a linear head."""

    kind = "hybrid"
    Config = EncodedConfig

    def __init__(self, schema: Schema, config: EncodedConfig) -> None:
        linear = nn.Linear(config.n_qubits, schema.n_classes)
        super().__init__(schema, config, z_on_each(config.n_qubits), Gain(_GAIN), linear)
        self.weight = nn.Parameter(self.random_angles())

    def recipe(self) -> Recipe:
        return Recipe(epochs=100, batch_size=250, learning_rate=0.03)


def hybrid(
    data: Dataset,
    *,
    n_qubits: int = 4,
    n_layers: int = 6,
    n_components: int | None = None,
    ansatz: Ansatz = "strongly-entangling",
    encoding: Rotation = "rz",
    span: float = math.pi,
    seed: int = 0,
) -> Hybrid:
    """Return an untrained hybrid model, with its front fitted to the training rows of `data`.

    The front keeps `n_components` principal components (two a qubit by default) and scales each to
    [0, `span`]. The paper's span is 2 pi, whose two ends are the same state.
    """
    config = layout_for(
        data,
        n_qubits=n_qubits,
        n_layers=n_layers,
        n_components=n_components,
        ansatz=ansatz,
        encoding=encoding,
        span=span,
    )
    with seeded(seed):
        model = Hybrid(data.schema, config)
    model.front.fit(data)
    return model
