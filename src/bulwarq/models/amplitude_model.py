"""The amplitude-encoded classifier of Wendlinger, Tscharke and Debus (arXiv:2404.16154)."""

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor, nn

from bulwarq.arguments.settings import Seed, validated
from bulwarq.circuits import Ansatz
from bulwarq.data import Dataset, Schema
from bulwarq.models.amplitude_encoding import amplitude_front, amplitude_layout, padded
from bulwarq.models.base import builder
from bulwarq.models.layered import Layered, LayeredConfig, default_qubits
from bulwarq.models.layers import is_table
from bulwarq.models.quantum import Layers, Qubits
from bulwarq.models.readout import default_strings
from bulwarq.models.recipe import Schedule


class AmplitudeConfig(LayeredConfig):
    padding: NonNegativeFloat


class Amplitude(Layered):
    """The features are the start amplitudes, and the layers of an ansatz follow."""

    kind = "amplitude"
    Config = AmplitudeConfig
    encoding, fixed_encoding = "amplitude", True

    def __init__(self, schema: Schema, config: AmplitudeConfig) -> None:
        front = amplitude_front(schema, config.n_qubits)
        super().__init__(schema, config)
        self.front = front
        self.weight = nn.Parameter(config.init_scale * torch.rand(self.circuit.n_slots))

    def angles(self, features: Tensor) -> Tensor:
        return self.weight.expand(len(features), -1)

    def start(self, features: Tensor) -> Tensor:
        return padded(features, self.circuit.n_qubits, self.config.padding)

    def schedule(self) -> Schedule:
        return Schedule(batch_size=32, learning_rate=0.01 if is_table(self.schema) else 0.03)


@builder
def amplitude(
    data: Dataset,
    *,
    n_qubits: Qubits | None = None,
    n_layers: Layers = 32,
    ansatz: Ansatz = "strongly-entangling",
    logit_scale: PositiveFloat = 40.0,
    init_scale: NonNegativeFloat = 0.01,
    seed: Seed = 0,
) -> Amplitude:
    """Return an untrained amplitude-encoded classifier for `data`, by default on few qubits.

    States and other unit vectors enter as they are. Images whose pixels fill the state are encoded as in
    the paper. A table gets a spare amplitude, and so do images of which one is blank.
    """
    layout = amplitude_layout(data, n_qubits, at_least=default_qubits(data.schema))
    n_strings = default_strings(data.schema, layout.n_qubits)
    # A larger constant makes the state nearly linear in a table's columns, or products of Z would overfit.
    padding = layout.padding * (3 if n_strings and is_table(data.schema) else 1)
    config = validated(
        AmplitudeConfig,
        n_qubits=layout.n_qubits,
        n_strings=n_strings,
        n_layers=n_layers,
        ansatz=ansatz,
        logit_scale=logit_scale,
        init_scale=init_scale,
        padding=padding,
    )
    model = Amplitude(data.schema, config)
    model.front = layout.front
    return model
