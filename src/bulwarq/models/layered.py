"""What the re-uploading and the amplitude-encoded classifier have in common."""

from pydantic import NonNegativeFloat, PositiveFloat
from torch import nn

from bulwarq.arguments.settings import Settings
from bulwarq.circuits import Ansatz, ansatz
from bulwarq.data import Schema
from bulwarq.models.layers import Gain, Scaling
from bulwarq.models.quantum import Layers, QuantumClassifier, Qubits
from bulwarq.models.readout import WIDE_QUBITS, Strings, has_many_classes, readout


class LayeredConfig(Settings):
    n_qubits: Qubits
    n_layers: Layers
    logit_scale: PositiveFloat
    init_scale: NonNegativeFloat
    ansatz: Ansatz = "strongly-entangling"  # format 1 has no other
    n_strings: Strings | None = None


class Layered(QuantumClassifier):
    """The ansatz's layers, then <Z> on a qubit per class, or a linear layer on the `readout`."""

    def __init__(self, schema: Schema, config: LayeredConfig) -> None:
        circuit = ansatz(config.ansatz, config.n_qubits, config.n_layers)
        front, observables = Scaling(schema.n_features), readout(config.n_qubits, config.n_strings)
        head: nn.Module = Gain(config.logit_scale)
        if schema.n_classes > config.n_qubits:
            head = nn.Sequential(head, nn.Linear(len(observables), schema.n_classes))
        else:
            observables = observables[: schema.n_classes]
        super().__init__(schema, config, front=front, circuit=circuit, observables=observables, head=head)


def default_qubits(schema: Schema) -> int:
    """Return a qubit for each class, but enough to entangle and few enough to stay quick."""
    return WIDE_QUBITS if has_many_classes(schema) else min(max(schema.n_classes, 4), 8)
