"""The hybrid quantum neural network that the STIQ paper protects."""

import math

from pydantic import PositiveFloat
from torch import nn

from bulwarq.arguments.settings import Seed
from bulwarq.circuits import Ansatz, z_on_each
from bulwarq.data import Dataset, Schema
from bulwarq.models.base import builder
from bulwarq.models.encoded import Components, Encoded, EncodedConfig, Rotation, layout_for
from bulwarq.models.layers import Gain
from bulwarq.models.quantum import Layers, Qubits
from bulwarq.models.recipe import Schedule

_GAIN = 8.0


class Hybrid(Encoded):
    """Principal components as angles, a trained ansatz, <Z> on every qubit, and a linear head."""

    kind = "hybrid"
    Config = EncodedConfig

    def __init__(self, schema: Schema, config: EncodedConfig) -> None:
        linear = nn.Linear(config.n_qubits, schema.n_classes)
        super().__init__(schema, config, z_on_each(config.n_qubits), Gain(_GAIN), linear)
        self.weight = nn.Parameter(self.random_angles())

    def schedule(self) -> Schedule:
        return Schedule(epochs=100, batch_size=250, learning_rate=0.03)


@builder
def hybrid(
    data: Dataset,
    *,
    n_qubits: Qubits = 4,
    n_layers: Layers = 6,
    n_components: Components | None = None,
    ansatz: Ansatz = "strongly-entangling",
    encoding: Rotation = "rz",
    span: PositiveFloat = math.pi,
    seed: Seed = 0,
) -> Hybrid:
    """Return an untrained hybrid model, with its front fitted to the training rows of `data`.

    The front keeps `n_components` principal components (two per qubit by default) and scales each to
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
    model = Hybrid(data.schema, config)
    model.front.fit(data)
    return model
