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
    if isinstance(operation, qml.ops.Controlled) and _has_angles(operation.base):
        return _controlled(operation.base, operation.control_wires, operation.control_values)
    base = operation.base if isinstance(operation, qml.ops.Adjoint) else None
    # PennyLane's inverses of U2 and U3 reduce angles modulo 2 pi, which no proof can follow.
    if base is not None and _has_angles(base) and (base.name == "U3" or not _taken(base)):
        return [qml.ops.Adjoint(part) for part in reversed(_decomposition(base))]
    if isinstance(operation, qml.ops.Evolution) and len(operation.base.pauli_rep or ()) == 1:
        ((word, coefficient),) = operation.base.pauli_rep.items()
        return [_pauli_rotation(2 * qml.math.real(coefficient) * operation.param, word)]
    if operation.name == "FermionicSWAP":
        gates = [part for part in operation.decomposition() if not isinstance(part, qml.ops.Exp)]
        return [*gates, qml.GlobalPhase(-operation.data[0] / 2)]
    if operation.name in ("DoubleExcitationPlus", "DoubleExcitationMinus"):  # their Pauli strings commute
        generator = qml.matrix(operation.generator(), operation.wires)
        terms = qml.pauli_decompose(generator, wire_order=operation.wires, pauli=True).items()
        return [_pauli_rotation(-2 * size.real * operation.data[0], word) for word, size in terms]
    trained = any(map(qml.math.requires_grad, operation.data))
    if operation.has_decomposition or not operation.has_matrix or trained:
        return operation.decomposition()
    return [qml.QubitUnitary(operation.matrix(), operation.wires)]


def _pauli_rotation(angle: Any, word: Any) -> Any:
    return qml.PauliRot(angle, "".join(word.values()), list(word)) if word else qml.GlobalPhase(angle / 2)


def _has_angles(operation: Any) -> bool:
    """Say whether it has parameters, and they are not a matrix."""
    while isinstance(operation, qml.ops.SymbolicOp) and not isinstance(operation, qml.ops.Exp):
        operation = operation.base
    return bool(operation.data) and not isinstance(operation, qml.QubitUnitary | qml.BlockEncode)


def _controlled(base: Any, controls: Any, values: Any) -> list[Any]:
    """Put the controls on each part of `base`, down to rotations and phases."""
    if flips := [qml.X(wire) for wire, value in zip(controls, values, strict=True) if not value]:
        return [*flips, qml.ctrl(base, controls), *flips]
    if isinstance(base, qml.ops.Controlled):
        return _controlled(base.base, controls + base.control_wires, [*values, *base.control_values])
    if isinstance(base, qml.GlobalPhase):
        shift = qml.PhaseShift(-base.data[0], controls[-1])
        return [qml.ctrl(shift, controls[:-1]) if controls[1:] else shift]
    if base.name not in ("RX", "RY", "RZ"):
        return [qml.ctrl(part, controls) for part in _decomposition(base)]
    if len(controls) == 1:
        return [qml.ctrl(base, controls)]
    # Half the rotation, then half back between two controlled flips, which reverse its direction.
    flip = qml.ctrl(qml.X(base.wires), controls)
    rotation, basis = (qml.RZ, [qml.H(base.wires)]) if base.name == "RX" else (type(base), [])
    half = base.data[0] / 2
    return [*basis, rotation(half, base.wires), flip, rotation(-half, base.wires), flip, *basis]
