"""The hybrid quantum neural network that the STIQ paper protects."""

from pydantic import PositiveFloat
from torch import nn

from bulwarq.arguments.settings import Seed
from bulwarq.circuits import Ansatz
from bulwarq.data import Dataset, Schema
from bulwarq.models.base import builder
from bulwarq.models.encoded import Components, Encoded, EncodedConfig, Rotation, layout_for
from bulwarq.models.layers import Gain
from bulwarq.models.quantum import Layers, Qubits
from bulwarq.models.readout import readout
from bulwarq.models.recipe import Schedule

_GAIN = 8.0


class Hybrid(Encoded):
    """Principal components as angles, a trained ansatz, the `readout`, and a linear head."""

    kind = "hybrid"
    Config = EncodedConfig

    def __init__(self, schema: Schema, config: EncodedConfig) -> None:
        observables = readout(config.n_qubits, config.n_strings)
        linear = nn.Linear(len(observables), schema.n_classes)
        super().__init__(schema, config, observables, Gain(_GAIN), linear)
        self.weight = nn.Parameter(self.random_angles())

    def schedule(self) -> Schedule:
        return Schedule(epochs=100, batch_size=250, learning_rate=0.03)


@builder
def hybrid(
    data: Dataset,
    *,
    n_qubits: Qubits | None = None,
    n_layers: Layers = 6,
    n_components: Components | None = None,
    ansatz: Ansatz = "strongly-entangling",
    encoding: Rotation | None = None,
    span: PositiveFloat | None = None,
    seed: Seed = 0,
) -> Hybrid:
    """Return an untrained hybrid model, with its front fitted to the training rows of `data`.

    The front keeps `n_components` principal components and scales each to [0, `span`]. By default there are
    4 qubits, two components per qubit and a span of pi. The paper's span is 2 pi, whose two ends are the
    same state. The encoding "rz-cnot", which is the default for more than 10 classes unless `n_qubits` is
    given, has 8 qubits, four components per qubit and a span of 1.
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
