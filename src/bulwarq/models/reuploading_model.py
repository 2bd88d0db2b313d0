"""The data re-uploading classifier of Wendlinger, Tscharke and Debus (arXiv:2404.16154)."""

import math

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor, nn

from bulwarq.arguments.settings import Seed, validated
from bulwarq.circuits import Ansatz
from bulwarq.data import Dataset, Schema
from bulwarq.models.base import builder
from bulwarq.models.layered import Layered, LayeredConfig, default_qubits
from bulwarq.models.layers import Gain, Scaling, is_table
from bulwarq.models.quantum import Layers, Qubits, Rescalable
from bulwarq.models.readout import default_strings
from bulwarq.models.recipe import Schedule


class Reuploading(Layered):
    """Layers of an ansatz in which each angle is weight * feature + bias.

    Weight i joins feature i mod F to slot i mod S, for i below max(F, S). So features repeat when there
    are more slots, as in the paper, and slots sum several features when there are fewer.
    """

    kind = "reuploading"
    Config = LayeredConfig
    encoding = "affine"
    takes_states = False
    front: Scaling

    def __init__(self, schema: Schema, config: LayeredConfig) -> None:
        super().__init__(schema, config)
        n_slots = self.circuit.n_slots
        self.weight = nn.Parameter(config.init_scale * torch.rand(max(schema.n_features, n_slots)))
        self.bias = nn.Parameter(config.init_scale * torch.rand(n_slots))

    def angles(self, features: Tensor) -> Tensor:
        (n_rows, n_features), n_slots = features.shape, self.circuit.n_slots
        if n_slots % n_features == 0:  # broadcasting spares a copy of the features and its gradient
            bias, weight = self.bias.view(-1, n_features), self.weight.view(-1, n_features)
            return torch.addcmul(bias, features.unsqueeze(1), weight).flatten(1)
        if n_features < n_slots:  # `repeat` is slower than this at every size
            repeated = features.unsqueeze(1).expand(-1, -(-n_slots // n_features), -1).flatten(1)
            return torch.addcmul(self.bias, repeated.narrow(1, 0, n_slots), self.weight)
        terms = F.pad(features * self.weight, (0, -n_features % n_slots))
        return terms.view(n_rows, -(-n_features // n_slots), n_slots).sum(1) + self.bias

    def schedule(self) -> Schedule:
        # Adam moves all weights at one pace, so the more there are, the further a step rotates the state.
        rate = 0.015 if is_table(self.schema) else 0.03
        return Schedule(batch_size=32, learning_rate=rate * min(1, math.sqrt(768 / len(self.weight))))

    def encoding_weights(self) -> Tensor:
        return F.pad(self.weight, (0, -len(self.weight) % len(self.bias))).view(-1, len(self.bias))

    def feature_rates(self) -> Tensor | None:
        if type(self).angles is not Reuploading.angles or type(self.front) is not Scaling:
            return None
        if not self.weight.requires_grad:
            return None
        gain = self.front.gain
        return (
            F.pad(self.weight.abs(), (0, -len(self.weight) % len(gain))).view(1, -1, len(gain)).sum(1)
            * gain.abs()
        )

    def rescalable(self) -> Rescalable | None:
        return None if self.feature_rates() is None else self

    def shift_per_step(self, moves: Tensor, learning_rate: float) -> float:
        return learning_rate * len(self.weight) * float((moves * self.front.gain.abs()).mean())

    @torch.no_grad()
    def rescale_encoding(self, *, size: float, speed: float, around: Tensor) -> None:
        before = self.angles(self.front(around))
        self.front.gain.mul_(speed)  # Adam moves every weight at one pace, so only the gain can slow them
        self.weight.mul_(size / speed)
        self.bias.add_((before - self.angles(self.front(around)))[0])

    def set_logit_scale(self, scale: float) -> None:
        if isinstance(self.head, Gain):
            self.head.factor.fill_(math.copysign(scale, self.head.factor))


@builder
def reuploading(
    data: Dataset,
    *,
    n_qubits: Qubits | None = None,
    n_layers: Layers | None = None,
    ansatz: Ansatz = "strongly-entangling",
    logit_scale: PositiveFloat | None = None,
    init_scale: NonNegativeFloat = 0.01,
    seed: Seed = 0,
) -> Reuploading:
    """Return an untrained re-uploading classifier for `data`.

    Logits are <Z> times `logit_scale`, and weights start from `init_scale` times U[0, 1). Images get the
    paper's 8 qubits and 32 layers by default, and tables a smaller circuit.
    """
    table = is_table(data.schema)
    qubits, layers, scale = (default_qubits(data.schema), 16, 12.0) if table else (8, 32, 25.0)
    n_qubits = qubits if n_qubits is None else n_qubits
    config = validated(
        LayeredConfig,
        n_qubits=n_qubits,
        n_strings=default_strings(data.schema, n_qubits),
        n_layers=layers if n_layers is None else n_layers,
        logit_scale=scale if logit_scale is None else logit_scale,
        init_scale=init_scale,
        ansatz=ansatz,
    )
    model = Reuploading(data.schema, config)
    # A column enters many angles, which add up. A narrow spread makes the model start out smooth.
    # With products of Z to read, it must be smoother still, or it fits the noise in the rows.
    model.front.fit(data, spread=0.03 if config.n_strings else 0.1)
    return model
