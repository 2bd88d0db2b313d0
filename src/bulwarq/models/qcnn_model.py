"""The quantum convolutional neural network of Cong, Choi and Lukin (arXiv:1810.03787)."""

from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor, nn

from bulwarq.arguments.settings import Seed, Settings, validated
from bulwarq.circuits.convolutions import convolutional
from bulwarq.circuits.outcomes import Outcomes
from bulwarq.data import Dataset, Schema
from bulwarq.errors import InputError
from bulwarq.models.amplitude_encoding import amplitude_front, amplitude_layout, padded, qubits_for
from bulwarq.models.base import builder
from bulwarq.models.layers import Gain
from bulwarq.models.quantum import QuantumClassifier, Qubits
from bulwarq.models.recipe import Schedule

Convolutions = Annotated[int, Field(ge=1, le=64)]
_MOST_OUTPUTS = 8  # qubits, which have 255 Z strings


class QcnnConfig(Settings):
    n_qubits: Qubits
    n_layers: Convolutions
    logit_scale: PositiveFloat
    init_scale: NonNegativeFloat
    padding: NonNegativeFloat


class Qcnn(QuantumClassifier):
    """Convolutions and pooling on the input's amplitudes, until few qubits are left.

    The paper reads one qubit. Here at least two are left, and enough for an outcome per class. A linear
    layer maps their Z strings to logits, so one measurement setting serves any number of classes.
    """

    kind = "qcnn"
    Config = QcnnConfig
    encoding, fixed_encoding = "amplitude", True

    def __init__(self, schema: Schema, config: QcnnConfig) -> None:
        front = amplitude_front(schema, config.n_qubits)
        if config.n_qubits < 2:
            raise InputError("A QCNN needs at least 2 qubits, but has 1. Use the amplitude model for one.")
        n_outputs = min(max(qubits_for(schema.n_classes), 2), _MOST_OUTPUTS)
        circuit, left = convolutional(config.n_qubits, config.n_layers, n_outputs)
        observables = Outcomes(config.n_qubits, left).z_strings[1:]
        head = nn.Sequential(Gain(config.logit_scale), nn.Linear(len(observables), schema.n_classes))
        super().__init__(schema, config, front=front, circuit=circuit, observables=observables, head=head)
        self.weight = nn.Parameter(config.init_scale * torch.randn(circuit.n_slots))

    def angles(self, features: Tensor) -> Tensor:
        return self.weight.expand(len(features), -1)

    def start(self, features: Tensor) -> Tensor:
        return padded(features, self.circuit.n_qubits, self.config.padding)

    def schedule(self) -> Schedule:
        return Schedule(learning_rate=0.03)


@builder
def qcnn(
    data: Dataset,
    *,
    n_qubits: Qubits | None = None,
    n_layers: Convolutions = 2,
    logit_scale: PositiveFloat = 10.0,
    init_scale: NonNegativeFloat = 0.1,
    seed: Seed = 0,
) -> Qcnn:
    """Return an untrained QCNN for `data`, with `n_layers` convolutions before each pooling.

    States enter as they are, and other inputs as `amplitude` encodes them.
    """
    layout = amplitude_layout(data, n_qubits, at_least=max(qubits_for(data.schema.n_classes), 2))
    config = validated(
        QcnnConfig,
        n_qubits=layout.n_qubits,
        n_layers=n_layers,
        logit_scale=logit_scale,
        init_scale=init_scale,
        padding=layout.padding,
    )
    model = Qcnn(data.schema, config)
    model.front = layout.front
    return model
