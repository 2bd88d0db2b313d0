"""The gate libraries and modifiers of OpenQASM 3. Global phases are kept, since a control exposes them."""

import cmath
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from math import pi
from typing import Any, NamedTuple

from qiskit import QuantumCircuit
from qiskit.circuit import Gate, library
from qiskit.circuit.library import GlobalPhaseGate, PhaseGate, RXXGate, RYGate, RZGate, UGate, XGate
from qiskit.quantum_info import Operator

from bulwarq.convert.from_qiskit import read_circuit


class Application(NamedTuple):
    """One of Qiskit's gates on some qubits. It acts where each control qubit holds its bit."""

    gate: Gate
    qubits: tuple[int, ...] = ()
    controls: tuple[tuple[int, int], ...] = ()

    def moved(self, places: Sequence[int] | dict[int, int]) -> "Application":
        """Put each qubit q on `places[q]`."""
        controls = tuple((places[qubit], bit) for qubit, bit in self.controls)
        return Application(self.gate, tuple(places[qubit] for qubit in self.qubits), controls)


class LibraryGate(NamedTuple):
    """`build` takes the angles, and applies gates to qubits 0, 1 and so on."""

    n_angles: int
    n_qubits: int
    build: Callable[..., list[Application]]


def _on(gate: Gate, *qubits: int) -> Application:
    return Application(gate, qubits)


def _phase(angle: Any, *bits: int) -> Application:
    return Application(GlobalPhaseGate(angle), (), tuple(enumerate(bits)))


def _qiskit(name: str) -> LibraryGate:
    gate = _STANDARD[name]
    qubits = tuple(range(gate.num_qubits))
    return LibraryGate(
        len(gate.params), len(qubits), lambda *angles: [_on(gate.base_class(*angles), *qubits)]
    )


def _u3(theta: Any, phi: Any, lam: Any) -> list[Application]:
    return [_on(UGate(theta, phi, lam), 0), _phase(-(phi + lam) / 2)]


def _molmer_sorensen(first: Any, second: Any, angle: Any) -> list[Application]:
    axes = [_on(RZGate(first), 0), _on(RZGate(second), 1)]
    return [*inverse(axes), _on(RXXGate(angle), 0, 1), *axes]


_STANDARD = library.get_standard_gate_name_mapping()
_SHARED = {name: _qiskit(name) for name in "x y z h s t rx ry rz cy cz swap cswap".split()}  # noqa: SIM905
# The specification's U is Qiskit's times exp(i theta / 2).
BUILT_IN = {
    "U": LibraryGate(3, 1, lambda theta, phi, lam: [_on(UGate(theta, phi, lam), 0), _phase(theta / 2)]),
    "gphase": LibraryGate(1, 0, lambda angle: [_phase(angle)]),
}
STDGATES = {
    **_SHARED,
    **{name: _qiskit(name) for name in "p sdg tdg sx cx cp crx cry crz ch ccx cu id u1".split()},  # noqa: SIM905
    **{name: _qiskit(theirs) for name, theirs in {"CX": "cx", "phase": "p", "cphase": "cp"}.items()},
    "u2": LibraryGate(2, 1, lambda phi, lam: _u3(pi / 2, phi, lam)),
    "u3": LibraryGate(3, 1, _u3),
}
_BRAKET_NAMES = {
    "U": "u",
    "i": "id",
    "si": "sdg",
    "ti": "tdg",
    "v": "sx",
    "vi": "sxdg",
    "phaseshift": "p",
    "prx": "r",
    "cnot": "cx",
    "ccnot": "ccx",
    "cv": "csx",
    "cphaseshift": "cp",
    "ecr": "ecr",
    "iswap": "iswap",
    "xx": "rxx",
    "yy": "ryy",
    "zz": "rzz",
}
BRAKET = {
    **_SHARED,
    **{name: _qiskit(theirs) for name, theirs in _BRAKET_NAMES.items()},
    "cphaseshift00": LibraryGate(1, 2, lambda angle: [_phase(angle, 0, 0)]),
    "cphaseshift01": LibraryGate(1, 2, lambda angle: [_phase(angle, 0, 1)]),
    "cphaseshift10": LibraryGate(1, 2, lambda angle: [_phase(angle, 1, 0)]),
    "xy": LibraryGate(1, 2, lambda angle: [_on(library.XXPlusYYGate(-angle), 0, 1)]),
    "pswap": LibraryGate(
        1, 2, lambda angle: [_on(library.SwapGate(), 0, 1), _phase(angle, 0, 1), _phase(angle, 1, 0)]
    ),
    "gpi": LibraryGate(1, 1, lambda axis: [_on(library.RGate(pi, axis), 0), _phase(pi / 2)]),
    "gpi2": LibraryGate(1, 1, lambda axis: [_on(library.RGate(pi / 2, axis), 0)]),
    "ms": LibraryGate(3, 2, _molmer_sorensen),
}


def inverse(applications: Sequence[Application]) -> list[Application]:
    """Undo the gates."""
    return [one._replace(gate=one.gate.inverse()) for one in reversed(applications)]


def matrix_power(applications: Sequence[Application], qubits: Sequence[int], power: float) -> Application:
    """Raise gates with constant angles to any power, through the principal logarithm."""
    circuit = QuantumCircuit(max(len(qubits), 1))
    for one in applications:
        for gate, places in uncontrolled(one.moved({qubit: i for i, qubit in enumerate(qubits)})):
            circuit.append(gate, places)
    matrix = Operator(circuit).power(power, assume_unitary=True).data
    if not qubits:
        return _phase(cmath.phase(matrix[0, 0]))
    return _on(library.UnitaryGate(matrix), *qubits)


def uncontrolled(application: Application) -> Iterator[tuple[Gate, tuple[int, ...]]]:
    """Yield plain gates that do the same."""
    flips = [(XGate(), (qubit,)) for qubit, bit in application.controls if not bit]
    yield from flips
    yield from _controlled(application.gate, application.qubits, tuple(q for q, _ in application.controls))
    yield from flips


def _controlled(
    gate: Gate, qubits: tuple[int, ...], controls: tuple[int, ...]
) -> Iterator[tuple[Gate, tuple[int, ...]]]:
    """Qiskit's own `control` fails on several controls when an angle is a parameter."""
    name, angles = gate.name, gate.params
    if not controls:
        yield gate, qubits
    elif name in ("x", "cx", "ccx"):
        yield _many_controlled_x(len(controls) + len(qubits) - 1), controls + qubits
    elif name == "global_phase":
        yield from _controlled(PhaseGate(*angles), controls[-1:], controls[:-1])
    elif len(controls) == 1 and name in ("p", "rx", "ry", "rz", "z"):
        yield _STANDARD[f"c{name}"].base_class(*angles), controls + qubits
    elif name in ("ry", "rz"):
        for sign in (1, -1):
            yield gate.base_class(sign * angles[0] / 2), qubits
            yield _many_controlled_x(len(controls)), controls + qubits
    elif name == "p":
        yield from _controlled(RZGate(*angles), qubits, controls)
        yield from _controlled(GlobalPhaseGate(angles[0] / 2), (), controls)
    elif name == "u":
        for factor in (PhaseGate(angles[2]), RYGate(angles[0]), PhaseGate(angles[1])):
            yield from _controlled(factor, qubits, controls)
    elif name != "id":
        definition = gate.definition
        if definition.global_phase != 0:
            yield from _controlled(GlobalPhaseGate(definition.global_phase), (), controls)
        for part in definition.data:
            places = tuple(qubits[definition.find_bit(qubit).index] for qubit in part.qubits)
            yield from _controlled(part.operation, places, controls)


@cache
def _many_controlled_x(n_controls: int) -> Gate:
    return XGate().control(n_controls, annotated=False)


@cache
def n_gates_in_mcx(n_qubits: int) -> int:
    """Count the gates that an X with many controls becomes. One statement can stand for thousands."""
    return len(read_circuit(_many_controlled_x(n_qubits - 1).definition)[0].operations)
