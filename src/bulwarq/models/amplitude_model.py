"""The amplitude-encoded classifier of Wendlinger, Tscharke and Debus (arXiv:2404.16154)."""

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor, nn

from bulwarq.arguments.settings import Seed, validated
from bulwarq.data import Dataset, Schema
from bulwarq.engine.memory import check_memory
from bulwarq.errors import InputError
from bulwarq.models.base import builder
from bulwarq.models.layered import Layered, LayeredConfig, default_qubits
from bulwarq.models.layers import Scaling, is_table
from bulwarq.models.quantum import Layers, Qubits
from bulwarq.models.recipe import Schedule


class AmplitudeConfig(LayeredConfig):
    padding: NonNegativeFloat


class Amplitude(Layered):
    """The features are the start amplitudes, and strongly entangling layers follow.

    A state has no length and no sign, so x, 2x and -x would be the same input. Where the features leave
    an amplitude spare, the first spare one holds the constant `padding`, which tells them apart.
    """

    kind = "amplitude"
    Config = AmplitudeConfig
    encoding, fixed_encoding = "amplitude", True

    def __init__(self, schema: Schema, config: AmplitudeConfig) -> None:
        if schema.n_features > 2**config.n_qubits:
            raise InputError(
                f"n_qubits is {config.n_qubits}, but {schema.n_features} features need at least "
                f"{(schema.n_features - 1).bit_length()} qubits as amplitudes."
            )
        super().__init__(schema, config)
        if schema.states:
            self.front = nn.Identity()
        self.weight = nn.Parameter(config.init_scale * torch.rand(self.circuit.n_slots))

    def angles(self, features: Tensor) -> Tensor:
        return self.weight.expand(len(features), -1)

    def start(self, features: Tensor) -> Tensor:
        spare = 2**self.circuit.n_qubits - features.shape[1]
        if not spare:
            return features
        check_memory(self.circuit.n_qubits, len(features), features)
        return F.pad(F.pad(features, (0, 1), value=self.config.padding), (0, spare - 1))

    def schedule(self) -> Schedule:
        return Schedule(batch_size=32, learning_rate=0.01 if is_table(self.schema) else 0.03)


@builder
def amplitude(
    data: Dataset,
    *,
    n_qubits: Qubits | None = None,
    n_layers: Layers = 32,
    logit_scale: PositiveFloat = 40.0,
    init_scale: NonNegativeFloat = 0.01,
    seed: Seed = 0,
) -> Amplitude:
    """Return an untrained amplitude-encoded classifier for `data`, by default on few qubits.

    Images whose pixels fill the state are encoded as in the paper. A table gets a spare amplitude, and
    so do images of which one is blank.
    """
    if data.schema.states:
        n_qubits = data.schema.n_features.bit_length() - 1
        sizes = {
            "n_qubits": n_qubits,
            "n_layers": n_layers,
            "logit_scale": logit_scale,
            "init_scale": init_scale,
        }
        return Amplitude(data.schema, validated(AmplitudeConfig, **sizes, padding=0))
    n_features, table, front = data.schema.n_features, is_table(data.schema), Scaling(data.schema.n_features)
    front.fit(data)
    blank = (front(data.x_train.flatten(1)) == 0).all(1).nonzero()
    if n_qubits is None:
        spare = table or len(blank) > 0
        n_qubits = max((n_features + spare - 1).bit_length(), default_qubits(data.schema))
    config = validated(
        AmplitudeConfig,
        n_qubits=n_qubits,
        n_layers=n_layers,
        logit_scale=logit_scale,
        init_scale=init_scale,
        padding=n_features**0.5 if table else 1.0,
    )
    if len(blank) and n_features == 2**config.n_qubits:
        raise InputError(
            f"Training row {int(blank[0])} has only zero amplitudes, so it is no quantum state. "
            f"Remove it, or make room for a constant amplitude with n_qubits={config.n_qubits + 1}."
        )
    model = Amplitude(data.schema, config)
    model.front = front
    return model
