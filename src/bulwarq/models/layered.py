"""What the re-uploading and the amplitude-encoded classifier have in common."""

from pydantic import NonNegativeFloat, PositiveFloat
from torch import nn

from bulwarq.arguments.settings import Settings
from bulwarq.circuits import Ansatz, ansatz, z_on_each
from bulwarq.data import Schema
from bulwarq.models.layers import Gain, Scaling
from bulwarq.models.quantum import Layers, QuantumClassifier, Qubits


class LayeredConfig(Settings):
    n_qubits: Qubits
    n_layers: Layers
    logit_scale: PositiveFloat
    init_scale: NonNegativeFloat
    ansatz: Ansatz = "strongly-entangling"  # format 1 has no other


class Layered(QuantumClassifier):
    """The ansatz's layers, then <Z> on a qubit per class, or a linear layer if they are too few."""

    def __init__(self, schema: Schema, config: LayeredConfig) -> None:
        circuit = ansatz(config.ansatz, config.n_qubits, config.n_layers)
        head: nn.Module = Gain(config.logit_scale)
        if schema.n_classes > config.n_qubits:
            head = nn.Sequential(head, nn.Linear(config.n_qubits, schema.n_classes))
        front, observables = Scaling(schema.n_features), z_on_each(config.n_qubits)[: schema.n_classes]
        super().__init__(schema, config, front=front, circuit=circuit, observables=observables, head=head)


def default_qubits(schema: Schema) -> int:
    """Return a qubit for each class, but enough to entangle and few enough to stay quick."""
    return min(max(schema.n_classes, 4), 8)
