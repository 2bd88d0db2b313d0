"""Our circuits as PennyLane's operations. Both put qubit 0 first."""

from collections.abc import Hashable, Sequence
from typing import Any

from bulwarq.arguments.extras import needs_extra
from bulwarq.circuits import Circuit, Slot
from bulwarq.circuits.outcomes import Observables, Outcomes
from bulwarq.errors import InputError, LimitError

with needs_extra("pennylane"):
    import pennylane as qml

# The `name` of PennyLane's operation with the same matrix.
PENNYLANE_NAMES = {
    "H": "Hadamard",
    "X": "PauliX",
    "Y": "PauliY",
    "Z": "PauliZ",
    "S": "S",
    "Sdg": "Adjoint(S)",
    "T": "T",
    "Tdg": "Adjoint(T)",
    "SX": "SX",
    "SXdg": "Adjoint(SX)",
    "RX": "RX",
    "RY": "RY",
    "RZ": "RZ",
    "Phase": "PhaseShift",
    "Rot": "Rot",
    "U3": "U3",
    "CNOT": "CNOT",
    "CZ": "CZ",
    "SWAP": "SWAP",
    "CRX": "CRX",
    "CRY": "CRY",
    "CRZ": "CRZ",
    "CPhase": "ControlledPhaseShift",
    "RXX": "IsingXX",
    "RYY": "IsingYY",
    "RZZ": "IsingZZ",
}


def check_device(device: Any) -> None:
    """Refuse a name, or anything else in place of a device."""
    if not isinstance(device, qml.devices.Device | qml.devices.LegacyDevice):
        raise InputError(
            f'PennyLane takes a device, such as qml.device("default.qubit"), not {device!r:.60}.'
        )


def first_wires(device: Any, n_qubits: int) -> list[Hashable]:
    """Return the device's wire for each qubit, refusing a device that has too few."""
    wires = list(device.wires or range(n_qubits))[:n_qubits]
    if len(wires) < n_qubits:
        raise LimitError(
            f"The circuit has {n_qubits} qubits, but the device only {len(wires)} wires. Make it with more."
        )
    return wires


def pennylane_operations(circuit: Circuit, angles: Any, wires: Sequence[Hashable]) -> list[Any]:
    """Return the circuit's operations, which also join the QNode being built, if there is one.

    `angles` is [slots], or [B, slots] for a broadcast batch. Qubit q goes on `wires[q]`.
    """
    operations = []
    for operation in circuit.operations:
        values = [angles[..., a.index] if isinstance(a, Slot) else a for a in operation.angles]
        name = PENNYLANE_NAMES[operation.gate]
        base = name.removeprefix("Adjoint(").removesuffix(")")
        made = getattr(qml, base)(*values, wires=[wires[qubit] for qubit in operation.qubits])
        operations.append(made if base == name else qml.adjoint(made))
    return operations


def pennylane_observable(letters: str, wires: Sequence[Hashable]) -> Any:
    """Return one of our Pauli strings as PennyLane's operator."""
    return qml.pauli.string_to_pauli_word(letters, {wire: qubit for qubit, wire in enumerate(wires)})


def pennylane_measurements(observables: Observables, wires: Sequence[Hashable]) -> list[Any]:
    """Return a measurement for each Pauli string, or a single one for outcomes."""
    if not isinstance(observables, Outcomes):
        return [qml.expval(pennylane_observable(letters, wires)) for letters in observables]
    read = [wires[qubit] for qubit in observables.qubits]
    return [qml.expval(qml.Projector([0] * len(read), read)) if observables.zero_only else qml.probs(read)]
