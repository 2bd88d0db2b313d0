"""Rewriting a PennyLane tape in the operations that we take whole."""

from typing import Any

from bulwarq.arguments.extras import needs_extra
from bulwarq.convert.from_pennylane import is_native
from bulwarq.convert.to_pennylane import PENNYLANE_NAMES

with needs_extra("pennylane"):
    import pennylane as qml


def decomposed(tape: Any, device_wires: Any, *, keep_state: bool = True) -> Any:
    """Return the tape in native operations and global phases, after its opening state if that is kept."""
    operations = tape.operations
    keep_state = keep_state and bool(operations) and isinstance(operations[0], qml.StatePrep)
    if all(map(_taken, operations[keep_state:])):
        return tape
    (tape,), _ = qml.devices.preprocess.decompose(
        tape,
        _taken,
        skip_initial_state_prep=keep_state,
        decomposer=_decomposition,
        device_wires=device_wires,
        target_gates={*PENNYLANE_NAMES.values(), "GlobalPhase"},
        name="bulwarq.qubit",
    )
    return tape


def _taken(operation: Any) -> bool:
    return is_native(operation) or isinstance(operation, qml.GlobalPhase)


def _decomposition(operation: Any) -> Any:
    """PennyLane's own, except where that would take an angle through complex numbers and back."""
    if isinstance(operation, qml.ops.Controlled) and operation.base.name in ("RX", "RY", "RZ", "Rot"):
        return _controlled_rotation(operation)
    if isinstance(operation, qml.ops.Evolution) and len(operation.base.pauli_rep or ()) == 1:
        ((word, coefficient),) = operation.base.pauli_rep.items()
        if word:
            angle = 2 * qml.math.real(coefficient) * operation.param
            return [qml.PauliRot(angle, "".join(word.values()), list(word))]
    trained = any(map(qml.math.requires_grad, operation.data))
    if operation.has_decomposition or not operation.has_matrix or trained:
        return operation.decomposition()
    return [qml.QubitUnitary(operation.matrix(), operation.wires)]


def _controlled_rotation(operation: Any) -> list[Any]:
    """Half the rotation, then half back between two controlled flips, which reverse its direction."""
    base, controls, values = operation.base, operation.control_wires, operation.control_values
    if base.name == "Rot":
        return [qml.ops.Controlled(part, controls, values) for part in base.decomposition()]
    flip = qml.ctrl(qml.X(base.wires), controls, values)
    rotation, basis = (qml.RZ, [qml.H(base.wires)]) if base.name == "RX" else (type(base), [])
    half = base.data[0] / 2
    return [*basis, rotation(half, base.wires), flip, rotation(-half, base.wires), flip, *basis]
