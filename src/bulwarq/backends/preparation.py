"""Start amplitudes as gates, by uniformly controlled rotations (Mottonen et al., quant-ph/0407010).

The circuit depends only on the number of qubits, so a device compiles it once for all rows.
"""

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bulwarq.backends.measurement import Values, walsh
from bulwarq.circuits import Circuit, Slot, op
from bulwarq.errors import LimitError

MAX_PREPARED_QUBITS = 12


@lru_cache(maxsize=64)
def with_preparation(circuit: Circuit, *, phases: bool) -> Circuit:
    """Return `circuit` after gates whose slots, which come first, take `preparation_angles`."""
    if circuit.n_qubits > MAX_PREPARED_QUBITS:
        raise LimitError(
            f"Loading amplitudes into {circuit.n_qubits} qubits takes over {2**circuit.n_qubits:,} gates. "
            f"A device takes them on at most {MAX_PREPARED_QUBITS} qubits; encode angles instead."
        )
    operations, slot = [], 0
    for gate in ("RY", "RZ") if phases else ("RY",):
        for target in range(circuit.n_qubits):
            code = _gray(target)
            for flipped in (code ^ np.roll(code, -1)).tolist():
                operations.append(op(gate, target, Slot(slot)))
                operations += [op("CNOT", (target - flipped.bit_length(), target))] if flipped else []
                slot += 1
    return Circuit(circuit.n_qubits, operations).then(circuit)


def preparation_angles(amplitudes: NDArray[Any]) -> Values:
    """Return the angles that load each row of `amplitudes`, up to a global phase."""
    is_complex = np.iscomplexobj(amplitudes)
    sizes, phases = abs(amplitudes) if is_complex else amplitudes, np.angle(amplitudes)
    y_angles: list[Values] = []
    z_angles: list[Values] = []
    for target in reversed(range(amplitudes.shape[1].bit_length() - 1)):
        y_angles.insert(0, walsh(2 * np.arctan2(sizes[:, 1::2], sizes[:, ::2]))[:, _gray(target)])
        z_angles.insert(0, walsh(phases[:, 1::2] - phases[:, ::2])[:, _gray(target)])
        sizes, phases = np.hypot(sizes[:, ::2], sizes[:, 1::2]), (phases[:, ::2] + phases[:, 1::2]) / 2
    return np.concatenate(y_angles + z_angles if is_complex else y_angles, 1)


def _gray(n_bits: int) -> NDArray[np.int64]:
    return np.array([count ^ count >> 1 for count in range(2**n_bits)])
