"""How far an attack moves the quantum state."""

import torch
from torch import Tensor

from bulwarq.arguments.tensors import ArrayLike
from bulwarq.attacks import frozen
from bulwarq.backends import Simulator
from bulwarq.errors import InputError, UnsupportedError
from bulwarq.models.declaration import declaration_of
from bulwarq.models.quantum import QuantumClassifier

_AMPLITUDES_AT_ONCE = 2**20


def state_fidelity(model: QuantumClassifier, x: ArrayLike, adversarial: ArrayLike) -> Tensor:
    """Return |<clean|attacked>|^2 for each row, between the exact states that the circuit ends in.

    With amplitude encoding the circuit is one unitary, so this is also the fidelity of the encoded inputs.
    """
    if declaration_of(model).circuit is not model:
        raise UnsupportedError(f"A {type(model).__name__} has no single state. Give a quantum classifier.")
    clean, attacked = model.rows(x), model.rows(adversarial)
    if len(clean) != len(attacked):
        raise InputError(f"x has {len(clean)} rows and adversarial {len(attacked)}. Give one for each.")

    def states(rows: Tensor) -> Tensor:
        angles, start = model.encode(rows)
        return Simulator().states(model.circuit, angles, state=start)

    size = max(_AMPLITUDES_AT_ONCE >> model.circuit.n_qubits, 1)
    with frozen(model), torch.no_grad():
        pairs = zip(clean.split(size), attacked.split(size), strict=True)
        overlaps = [torch.linalg.vecdot(states(one), states(other)) for one, other in pairs]
    return torch.cat(overlaps).abs().square().clamp(max=1)
