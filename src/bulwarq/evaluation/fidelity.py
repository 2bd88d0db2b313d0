"""How far an attack moves the quantum state."""

import torch
from torch import Tensor

from bulwarq.arguments.states import as_states
from bulwarq.arguments.tensors import ArrayLike, as_tensor, unit_rows
from bulwarq.attacks import frozen
from bulwarq.backends import Simulator
from bulwarq.errors import InputError, UnsupportedError
from bulwarq.models.declaration import declaration_of
from bulwarq.models.model_state import Model

_AMPLITUDES_AT_ONCE = 2**20


def state_fidelity(model: Model, x: ArrayLike, adversarial: ArrayLike) -> Tensor:
    """Return |<clean|attacked>|^2 for each row, between the exact states that the circuit ends in.

    With amplitude encoding the circuit is one unitary, so this is also the fidelity of the encoded inputs.
    Where the inputs are states, it is their own fidelity, whatever the model.
    """
    declared = declaration_of(model)
    if declared.schema.states if declared.schema else as_tensor(x, "x").is_complex():
        return _between(as_states(x, "x"), as_states(adversarial, "adversarial"))
    if (quantum := declared.circuit) is None or quantum is not model:
        raise UnsupportedError(f"A {type(model).__name__} has no single state. Give a quantum classifier.")
    clean, attacked = quantum.rows(x), quantum.rows(adversarial)
    if len(clean) != len(attacked):
        raise InputError(f"x has {len(clean)} rows and adversarial {len(attacked)}. Give one for each.")

    def states(rows: Tensor) -> Tensor:
        angles, start = quantum.encode(rows)
        return Simulator().states(quantum.circuit, angles, state=start)

    size = max(_AMPLITUDES_AT_ONCE >> quantum.circuit.n_qubits, 1)
    with frozen(model), torch.no_grad():
        pairs = zip(clean.split(size), attacked.split(size), strict=True)
        overlaps = [torch.linalg.vecdot(states(one), states(other)) for one, other in pairs]
    return torch.cat(overlaps).abs().square().clamp(max=1)


def _between(clean: Tensor, attacked: Tensor) -> Tensor:
    if clean.shape != attacked.shape:
        raise InputError(
            f"x has shape {tuple(clean.shape)} and adversarial {tuple(attacked.shape)}. They must match."
        )
    one, other = (
        unit_rows(states.detach().to(clean.device, torch.complex128)) for states in (clean, attacked)
    )
    return (one.conj() * other).sum(1).abs().square().clamp(max=1)
