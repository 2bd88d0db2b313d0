"""PennyLane's answer for a circuit."""

import pennylane as qml
import torch

from bulwarq.circuits import Slot

# Written apart from the converters, so that they cannot agree with the engine by sharing a mistake.
PENNYLANE = {
    "H": qml.Hadamard,
    "Sdg": qml.adjoint(qml.S),
    "Tdg": qml.adjoint(qml.T),
    "SXdg": qml.adjoint(qml.SX),
    "Phase": qml.PhaseShift,
    "CPhase": qml.ControlledPhaseShift,
    "RXX": qml.IsingXX,
    "RYY": qml.IsingYY,
    "RZZ": qml.IsingZZ,
}


def pennylane_result(circuit, angles, observables=None, state=None):
    """Expectations [B, observables] on default.qubit, or the states if there are no observables."""
    wires = range(circuit.n_qubits)

    @qml.qnode(qml.device("default.qubit", wires=wires), interface="torch")
    def run(angles, state):
        if state is not None:
            qml.StatePrep(state, wires)
        for operation in circuit.operations:
            values = [
                angles[:, a.index] if isinstance(a, Slot) else angles.new_full((len(angles),), a)
                for a in operation.angles
            ]
            gate = PENNYLANE.get(operation.gate) or getattr(qml, operation.gate)
            gate(*values, wires=operation.qubits)
        if observables is None:
            return qml.state()
        return [qml.expval(qml.pauli.string_to_pauli_word(letters)) for letters in observables]

    result = run(angles, state)
    return result if observables is None else torch.stack(result, -1)
