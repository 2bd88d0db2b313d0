"""OpenQASM 2, read by Qiskit's parser once the other tools' additions are put in its terms."""

import re
from collections.abc import Callable
from math import pi
from pathlib import Path

from qiskit import QuantumCircuit, qasm2
from qiskit.circuit import Barrier, Delay, Gate, Reset, library

from bulwarq.convert.from_qiskit import MAX_GATES, MAX_QUBITS
from bulwarq.errors import FileError, LimitError, UnsupportedError

INCLUDE = re.compile(r'\binclude\s*"([^"\n]*)"')
LIBRARIES = ("qelib1.inc", "hqslib1.inc", "hqslib1_dev.inc")

_MAX_NESTING = 500
_REGISTERS = re.compile(r"\b([qc])reg\s+\w+\s*\[\s*(\d{1,30})\s*\]")
_DEFINED = re.compile(r"\b(?:gate|opaque|qreg|creg)\s+(\w+)")


def _rxxyyzz(xx: float, yy: float, zz: float) -> Gate:
    circuit = QuantumCircuit(2, name="Rxxyyzz")
    for rotation, angle in ((circuit.rxx, xx), (circuit.ryy, yy), (circuit.rzz, zz)):
        rotation(angle, 0, 1)
    return circuit.to_gate()


# The numbers of angles and of qubits, and the gate.
_Gates = dict[str, tuple[int, int, Callable[..., Gate]]]
_QUANTINUUM: _Gates = {
    "Rz": (1, 1, library.RZGate),
    "U1q": (2, 1, library.RGate),
    "ZZ": (0, 2, lambda: library.RZZGate(pi / 2)),
    "RZZ": (1, 2, library.RZZGate),
    "Rxxyyzz": (3, 2, _rxxyyzz),
}
_TKET: _Gates = {"cs": (0, 2, library.CSGate), "csdg": (0, 2, library.CSdgGate)}
_QISKIT: _Gates = {
    **{
        gate.name: (gate.num_params, gate.num_qubits, gate.constructor)
        for gate in qasm2.LEGACY_CUSTOM_INSTRUCTIONS
        if gate.builtin
    },
    "u0": (1, 1, lambda _: library.IGate()),  # Qiskit's own holds a gate for each unit of time
}


def read_version2(code: str, included: str, folder: Path) -> QuantumCircuit:
    """Read `code`, which has no comments. `included` is the code of the files that it names in `folder`."""
    _check_registers(f"{code}\n{included}")
    _check_nesting(f"{included}\n{code}")
    if branch := re.search(r"\bif\s*\(", code):
        line = code.count("\n", 0, branch.start()) + 1
        raise UnsupportedError(
            f"line {line} has classical control, and only unitary circuits can be imported. Remove it."
        )
    own, defined = set(_DEFINED.findall(code)), set(_DEFINED.findall(f"{code}\n{included}"))
    gates = {name: gate for name, gate in _QISKIT.items() if name not in own}
    gates |= {name: gate for name, gate in _TKET.items() if name not in defined}
    # Qiskit's parser misnumbers the later gates if it is given a gate that the file declares opaque.
    gates = {name: gate for name, gate in gates.items() if not re.search(rf"opaque\s+{name}\b", included)}
    if (shorter := without(r"\bopaque\s+delay\s*\(\w+\)\s*\w+\s*;", code)) != code:  # as Qiskit writes it
        code, gates["delay"] = shorter, _QISKIT["u0"]
    if "gphase" not in defined:  # PennyLane gives it any number of qubits, and nothing here can control it
        code = without(r"\bgphase\s*\([^;(){}]*\)[\w\s\[\],]*;", code)
    code, is_quantinuum = re.subn(r'"hqslib1(?:_dev)?\.inc"', '"qelib1.inc"', code)
    if is_quantinuum:  # the parser takes no name that starts with a capital
        code = re.sub(rf"\b(?:{'|'.join(_QUANTINUUM)})\b", r"hqslib1_\g<0>", code)
        gates |= {f"hqslib1_{name}": gate for name, gate in _QUANTINUUM.items() if name not in defined}
    shadows_function = re.search(r"\b(?:asin|acos|atan)\b(?!\s*\()", f"{code}\n{included}")
    try:
        circuit = qasm2.loads(
            code.replace("**", "^"),
            include_path=[folder],
            custom_instructions=[
                qasm2.CustomInstruction(name, *gate, builtin=True) for name, gate in gates.items()
            ],
            custom_classical=[] if shadows_function else qasm2.LEGACY_CUSTOM_CLASSICAL,
        )
    except Exception as error:  # the parser lets RecursionError and others through
        reason = re.sub(r"^<input>:(\d+),\d+", r"line \1", str(getattr(error, "message", error)))
        raise FileError(reason.replace("hqslib1_", "")) from error
    return _without_opening_resets(circuit)


def without(pattern: str, code: str) -> str:
    """Remove the statements that match, and keep every other line in its place."""
    return re.sub(pattern, lambda found: "\n" * found[0].count("\n"), code)


def _check_registers(code: str) -> None:
    """Refuse huge registers before the parser makes an object for each of their bits."""
    for kind, noun, limit in (("q", "qubits", MAX_QUBITS), ("c", "bits", MAX_GATES)):
        total = sum(int(size) for letter, size in _REGISTERS.findall(code) if letter == kind)
        if total > limit:
            raise LimitError(f"it declares {total} {noun}, and an import takes up to {limit:,}.")


def _check_nesting(code: str) -> None:
    """Qiskit opens a gate's definition by recursion, which a long enough chain of them would overflow."""
    depths: dict[str, int] = {}
    for name, body in re.findall(r"\bgate\s+(\w+)[^{};]*\{([^{}]*)\}", code):
        depths[name] = 1 + max((depths.get(word, 0) for word in re.findall(r"\w+", body)), default=0)
        if depths[name] > _MAX_NESTING:
            raise LimitError(f"the gate {name!r:.40} nests more than {_MAX_NESTING} definitions. Flatten it.")


def _without_opening_resets(circuit: QuantumCircuit) -> QuantumCircuit:
    if "reset" not in circuit.count_ops():
        return circuit
    result, used = circuit.copy_empty_like(), set()
    for instruction in circuit.data:
        if not isinstance(instruction.operation, Reset | Barrier | Delay):
            used.update(instruction.qubits)
        if not isinstance(instruction.operation, Reset) or used.intersection(instruction.qubits):
            result.append(instruction, copy=False)
    return result
