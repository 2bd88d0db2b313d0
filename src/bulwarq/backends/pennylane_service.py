"""Jobs on a PennyLane device."""

import zlib
from typing import Any

import numpy as np

from bulwarq.arguments.extras import needs_extra
from bulwarq.backends.jobs import Job, Service, check_reply
from bulwarq.backends.measurement import Group, Values, in_given_order, in_z_basis
from bulwarq.circuits import GATES, Circuit, op
from bulwarq.circuits.outcomes import Outcomes
from bulwarq.convert.to_pennylane import (
    check_device,
    first_wires,
    pennylane_measurements,
    pennylane_operations,
)

with needs_extra("pennylane"):
    import pennylane as qml

# Devices are known by the start of their names, in lower case.
_LOCAL = (
    *("default.", "lightning.", "reference.", "null.", "bulwarq.", "cirq.simulator", "cirq.mixedsimulator"),
    *("cirq.qsim", "qulacs.", "qiskit.aer", "qiskit.basicsim", "braket.local."),
)
_NOISELESS = ("default.", "lightning.", "reference.", "bulwarq.")
_PROVIDERS = {"qiskit": "ibm"}
_PROBED_WIRES = 16  # of a device that has no fixed ones; more could not hold a density matrix


class PennyLaneService(Service):
    """Any device. One that is not known to be local counts as remote."""

    reattaches = False
    max_circuits = 4096  # in one call to the device: it bounds memory, and what an interruption can lose
    max_executions = 2_000_000

    def __init__(self, device: Any, provider: str | None) -> None:
        check_device(device)
        self._device, kind = device, str(getattr(device, "short_name", device.name)).lower()
        family = kind.split(".")[0]
        self.provider = provider or (None if kind.startswith(_LOCAL) else _PROVIDERS.get(family, family))
        added = _added_noise(device)
        self.noisy = bool(added) or not kind.startswith(_NOISELESS)
        # One plugin serves many machines, and the journal must tell them apart.
        machines = [getattr(device, key, None) for key in ("_device", "backend")]
        names = [getattr(machine, "name", machine) for machine in machines]
        self.name = " ".join([kind, *(name for name in names if isinstance(name, str))])
        self.name += f" (noise {zlib.crc32(added.encode()):08x})" if added else ""
        self._replies: dict[str, Any] = {}

    def check_width(self, n_qubits: int) -> None:
        first_wires(self._device, n_qubits)

    def send(self, job: Job, tag: str, seed: int) -> str:
        n_tapes = 1 if job.circuit.n_slots else len(job.angles)  # no angles, so nothing to broadcast
        with qml.QueuingManager.stop_recording():
            tapes = [self._tape(job, group) for group in job.groups for _ in range(n_tapes)]
        self._replies[tag] = qml.execute(tapes, self._device, diff_method=None, cache=False)
        return tag

    def fetch(self, job: Job, job_id: str) -> Values:
        replies, n_rows = self._replies.pop(job_id), len(job.angles)
        n_tapes, values = 1 if job.circuit.n_slots else n_rows, []
        check_reply((len(replies),), (n_tapes * len(job.groups),), "circuits")
        for index, group in enumerate(job.groups):
            reply = np.array(replies[index * n_tapes : (index + 1) * n_tapes])
            each = len(group.observables) if job.shots is None else job.shots * len(group.qubits)
            check_reply((reply.size,), (n_rows * each,), "values")
            if job.shots is None:
                n_measurements = 1 if isinstance(group.observables, Outcomes) else each
                values.append(reply.reshape(n_tapes, n_measurements, -1).swapaxes(1, 2).reshape(n_rows, each))
            else:
                values.append(group.means(reply.reshape(n_rows, job.shots, -1)))
        return in_given_order(job.groups, values)

    def _tape(self, job: Job, group: Group) -> Any:
        wires = first_wires(self._device, job.circuit.n_qubits)
        if job.shots is None:
            circuit = job.circuit
            readings = pennylane_measurements(group.observables, wires)
        else:
            circuit = in_z_basis(job.circuit, group.basis)
            readings = [qml.sample(wires=[wires[qubit] for qubit in group.qubits])]
        operations = pennylane_operations(circuit, job.angles, wires)
        return qml.tape.QuantumScript(operations, readings, shots=job.shots, trainable_params=[])


def _added_noise(device: Any) -> str:
    """Describe what `readout_prob`, `add_noise` or `insert` adds, which the device's name does not show."""
    readout = getattr(device, "readout_err", None)
    described = f"readout {readout}" if readout else ""
    while hasattr(device, "original_device"):
        # A noise model is made of functions, so it is known by what it does to every gate on every wire.
        wires = list(device.wires or range(_PROBED_WIRES))
        gates = [
            op(gate.name, [(first + k) % len(wires) for k in range(gate.n_qubits)], *[1.0] * gate.n_angles)
            for first in range(len(wires))
            for gate in GATES.values()
            if gate.n_qubits <= len(wires)
        ]
        with qml.QueuingManager.stop_recording():
            operations = pennylane_operations(Circuit(len(wires), gates), None, wires)
            probe = qml.tape.QuantumScript(operations, [qml.sample(wires=wires)], shots=1)
            tapes, _ = device.transform(probe, *device.targs, **device.tkwargs)
        described += repr([tape.operations for tape in tapes])
        device = device.original_device
    return described
