"""Our circuits as Qiskit's.

Our qubit q is Qiskit's qubit q. Qiskit prints qubit 0 on the right and makes it the least significant
bit, so its Pauli labels, bit strings and amplitude indices read backwards from ours.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bulwarq.arguments.extras import needs_extra
from bulwarq.circuits import Circuit, Slot

with needs_extra("qiskit"):
    from qiskit import QuantumCircuit, transpile
    from qiskit.circuit import Parameter, ParameterVector
    from qiskit.circuit.library import StatePreparation

# Qiskit's name for each gate with the same matrix. It has no Rot, which is written as its three factors.
QISKIT_NAMES = {
    "H": "h",
    "X": "x",
    "Y": "y",
    "Z": "z",
    "S": "s",
    "Sdg": "sdg",
    "T": "t",
    "Tdg": "tdg",
    "SX": "sx",
    "SXdg": "sxdg",
    "RX": "rx",
    "RY": "ry",
    "RZ": "rz",
    "Phase": "p",
    "U3": "u",
    "CNOT": "cx",
    "CZ": "cz",
    "SWAP": "swap",
    "CRX": "crx",
    "CRY": "cry",
    "CRZ": "crz",
    "CPhase": "cp",
    "RXX": "rxx",
    "RYY": "ryy",
    "RZZ": "rzz",
}


def parameterised_circuit(circuit: Circuit) -> tuple[QuantumCircuit, list[Parameter]]:
    """Return the circuit without measurements, and the Parameter of each slot.

    A slot that no gate uses has a Parameter too, which the circuit does not hold.
    """
    parameters = list(ParameterVector("slot", circuit.n_slots))
    return qiskit_circuit(circuit, parameters), parameters


def qiskit_circuit(circuit: Circuit, angles: Sequence[Any]) -> QuantumCircuit:
    """Return the circuit with slot i set to `angles[i]`, a number or a parameter expression."""
    result = QuantumCircuit(circuit.n_qubits)
    for operation in circuit.operations:
        values = [angles[a.index] if isinstance(a, Slot) else a for a in operation.angles]
        if operation.gate == "Rot":
            for name, value in zip(("rz", "ry", "rz"), values, strict=True):
                getattr(result, name)(value, *operation.qubits)
        else:
            getattr(result, QISKIT_NAMES[operation.gate])(*values, *operation.qubits)
    return result


def affine_angles(matrix: NDArray[Any], offsets: NDArray[Any]) -> list[Any]:
    """Return matrix @ x + offsets as expressions in the parameters x[0], x[1] and so on."""
    x = ParameterVector("x", matrix.shape[1])
    return [
        sum((float(row[i]) * x[i] for i in np.flatnonzero(row).tolist()), float(offset))
        for row, offset in zip(matrix, offsets, strict=True)
    ]


def prepared(amplitudes: NDArray[Any], circuit: QuantumCircuit) -> QuantumCircuit:
    """Return gates that prepare unit `amplitudes`, indexed in our order, followed by `circuit`."""
    result = QuantumCircuit(circuit.num_qubits)
    result.append(StatePreparation(amplitudes), result.qubits[::-1])
    return transpile(result, basis_gates=["u", "cx"], optimization_level=0).compose(circuit)
