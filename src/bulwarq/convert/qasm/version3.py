"""OpenQASM 3: the reference parser's tree, unrolled into one of Qiskit's circuits."""

import io
import re
from collections import ChainMap
from contextlib import redirect_stderr
from math import pi
from typing import Any

import numpy as np
import openqasm3
from openqasm3 import ast
from openqasm3.visitor import QASMVisitor
from qiskit import QuantumCircuit
from qiskit.circuit import Parameter, ParameterExpression
from qiskit.circuit.library import GlobalPhaseGate, UnitaryGate
from qiskit.exceptions import QiskitError

from bulwarq.convert.from_qiskit import MAX_GATES, MAX_QUBITS
from bulwarq.convert.qasm import gates
from bulwarq.convert.qasm.classical import Interpreter, Variable
from bulwarq.convert.qasm.gates import Application, LibraryGate
from bulwarq.convert.qasm.values import MEASURED, Bits, Formula, Qubit, angle, integer, number
from bulwarq.errors import FileError, LimitError, UnsupportedError

MAX_MATRIX_QUBITS = 7

_TOO_MANY_GATES = f"the circuit has more than {MAX_GATES:,} gates, which is the most an import takes"
_UNITARY_ONLY = "Only unitary circuits can be imported, so reset first and measure last"
_ROTATIONS = ("rx", "ry", "rz", "p", "cp")


def read_version3(code: str) -> QuantumCircuit:
    """Read `code`. The circuit's metadata holds the names of each input array's elements, under `arrays`."""
    program = _parsed(code)
    reader = _Reader(program)
    try:
        reader.run_program(program)
        return reader.circuit()
    except RecursionError:
        raise LimitError(
            f"line {reader.line}: gates or subroutines call each other too deeply. Remove the recursion."
        ) from None
    except (LimitError, UnsupportedError) as error:
        raise type(error)(f"line {reader.line}: {error}.") from error
    except (
        ArithmeticError,
        FileError,
        LookupError,
        QiskitError,
        RuntimeError,
        TypeError,
        ValueError,
    ) as error:
        raise FileError(f"line {reader.line}: {str(error).rstrip('.')}.") from error


def _parsed(code: str) -> ast.Program:
    try:
        with redirect_stderr(io.StringIO()):  # the parser also prints its errors
            return openqasm3.parse(code)
    except Exception as error:  # it lets RecursionError and others through
        token = getattr(next(iter(getattr(error.__cause__, "args", ())), None), "offendingToken", None)
        if token is not None:
            raise FileError(f"line {token.line} has a syntax error at {token.text!r:.40}.") from error
        raise FileError(re.sub(r"^L(\d+):C\d+", r"line \1", str(error))[:200]) from error


class _Survey(QASMVisitor[None]):
    """Tells whether a program is Braket's, which has gates built in, and a U of its own."""

    def __init__(self, program: ast.Program) -> None:
        self.called: set[str] = set()
        self.visit(program)
        nodes = program.statements
        defined = {node.name.name for node in nodes if isinstance(node, ast.QuantumGateDefinition)}
        includes = any(isinstance(node, ast.Include) for node in nodes)
        self.is_braket = not includes and (
            any(isinstance(node, ast.Pragma) and node.command.startswith("braket") for node in nodes)
            or bool(self.called & gates.BRAKET.keys() - defined - {"U"})
        )
        # Braket's file of nothing but U gates is also a valid file of the specification. It names its bits b.
        self.is_unclear = not (includes or defined or self.is_braket) and any(
            isinstance(node, ast.ClassicalDeclaration) and node.identifier.name == "b" for node in nodes
        )

    def visit_QuantumGate(self, node: ast.QuantumGate) -> None:
        self.called.add(node.name.name)


class _Reader(Interpreter):
    """Adds the quantum statements, and collects the gates that they apply."""

    def __init__(self, program: ast.Program) -> None:
        super().__init__()
        self.survey = _Survey(program)
        self.built_in = gates.BUILT_IN | (gates.BRAKET if self.survey.is_braket else {})
        self.defined: dict[str, LibraryGate | ast.QuantumGateDefinition] = {}
        self.least_steps: dict[str, int] = {}
        self.applied: list[Application] = []
        self.lines: list[int] = []  # of each gate applied
        self.n_gates = self.n_declared = self.n_physical = 0
        self.used: set[int] = set()
        self.measured: set[int] = set()
        self.parameters: list[Parameter] = []
        self.arrays: dict[str, Any] = {}

    def circuit(self) -> QuantumCircuit:
        """Return what the program has applied, without its measurements."""
        circuit = QuantumCircuit(self.n_declared + self.n_physical, metadata={"arrays": self.arrays})
        n_gates = 0
        for application, self.line in zip(self.applied, self.lines, strict=True):  # noqa: B020
            for gate, qubits in gates.uncontrolled(application):
                if qubits:
                    n_gates += gates.n_gates_in_mcx(len(qubits)) if gate.name == "mcx" else 1
                    circuit.append(gate, qubits, copy=False)
                if n_gates > MAX_GATES:
                    raise LimitError(_TOO_MANY_GATES)
        for unused in set(self.parameters).difference(circuit.parameters):
            circuit.append(GlobalPhaseGate(unused), [])  # a feature that no gate reads is still a column
        return circuit

    # Declarations

    def visit_Include(self, node: ast.Include) -> None:
        if node.filename != "stdgates.inc":
            raise ValueError(f"only stdgates.inc can be included. Paste in the text of {node.filename!r:.60}")
        for name, gate in gates.STDGATES.items():
            self._define(name, gate)

    def visit_QuantumGateDefinition(self, node: ast.QuantumGateDefinition) -> None:
        name = node.name.name
        self._define(name, gates.STDGATES["cx"] if self._is_qiskits_cx(node) else node)
        # Forty nested definitions can stand for 2^40 gates, and this refuses them at once.
        calls = [call.name.name for call in node.body if isinstance(call, ast.QuantumGate)]
        self.least_steps[name] = sum(1 + self.least_steps.get(call, 0) for call in calls)

    def _is_qiskits_cx(self, node: ast.QuantumGateDefinition) -> bool:
        """Qiskit's exporter controls U in one place only, to define cx, and means its own U there."""
        if not re.fullmatch(r"(cx|CX)(_\d+)?", node.name.name) or node.arguments:
            return False
        match node.body:
            case [
                ast.QuantumGate(
                    [ast.QuantumGateModifier(modifier, None)], ast.Identifier("U"), angles, qubits
                )
            ]:
                is_plain = modifier.name == "ctrl" and qubits == node.qubits
                return is_plain and [self.visit(value) for value in angles] == [pi, 0, pi]
        return False

    def _define(self, name: str, gate: LibraryGate | ast.QuantumGateDefinition) -> None:
        if name in self.defined or name in gates.BUILT_IN:
            raise ValueError(f"the gate {name!r:.40} is already defined")
        self.defined[name] = gate

    def visit_QubitDeclaration(self, node: ast.QubitDeclaration) -> None:
        first = self.n_declared
        self.n_declared += 1 if node.size is None else self.size(node.size)
        self._check_width()
        register = [Qubit(index) for index in range(first, self.n_declared)]
        self.declare(node.qubit.name, register[0] if node.size is None else register)

    def visit_Identifier(self, node: ast.Identifier) -> Any:
        if not node.name.startswith("$"):
            return super().visit_Identifier(node)
        self.n_physical = max(self.n_physical, int(node.name[1:]) + 1)
        self._check_width()
        return Qubit(int(node.name[1:]))

    def _check_width(self) -> None:
        if self.n_declared and self.n_physical:
            raise ValueError("physical qubits, such as $0, are mixed with declared ones. Use one kind")
        if (n_qubits := self.n_declared + self.n_physical) > MAX_QUBITS:
            advice = ". If it was transpiled for a device, export it as it was before" * bool(self.n_physical)
            raise LimitError(
                f"the circuit has {n_qubits} qubits, and an import takes up to {MAX_QUBITS}{advice}"
            )

    def visit_IODeclaration(self, node: ast.IODeclaration) -> None:
        name, dimensions = node.identifier.name, getattr(node.type, "dimensions", ())
        if node.io_identifier.name == "output":
            return self.visit_ClassicalDeclaration(node)
        if not isinstance(node.type.base_type if dimensions else node.type, ast.FloatType | ast.AngleType):  # type: ignore[attr-defined]
            raise UnsupportedError(
                f"the input {name!r:.40} is no float or angle. Declare it as one, or as a const"
            )

        def element(indices: str) -> Formula:
            self.parameters.append(Parameter(name + indices))
            return Formula(self.parameters[-1])

        if dimensions:
            self.arrays[name] = self.filled(dimensions, lambda indices: name + indices)
        return self.declare(name, self.filled(dimensions, element))

    def visit_AliasStatement(self, node: ast.AliasStatement) -> None:
        value = self.visit(node.value)
        items = value if isinstance(value, list) else [value]
        if not all(isinstance(item, Qubit) or item is MEASURED for item in items):
            raise UnsupportedError("an alias can only name qubits, or bits that hold measurements")
        self.declare(node.target.name, value)

    # Operations that apply no gate

    def _qubits(self, node: Any) -> int | list[int]:
        value = self.visit(node)
        if isinstance(value, Qubit):
            return value.index
        if not isinstance(value, list) or not all(isinstance(item, Qubit) for item in value):
            raise TypeError("a qubit or a register of qubits is needed")
        return [qubit.index for qubit in value]

    def visit_QuantumMeasurement(self, node: ast.QuantumMeasurement) -> Any:
        self.measured.update(np.ravel(self._qubits(node.qubit)).tolist())
        return MEASURED

    def visit_QuantumMeasurementStatement(self, node: ast.QuantumMeasurementStatement) -> None:
        self.visit(node.measure)
        if node.target is not None:
            held = self.visit(node.target)
            if not all(bit is MEASURED for bit in (held if isinstance(held, Bits) else [held])):
                self.assign(node.target, MEASURED)

    def visit_QuantumReset(self, node: ast.QuantumReset) -> None:
        if used := self.used.intersection(np.ravel(self._qubits(node.qubits)).tolist()):
            raise UnsupportedError(f"qubit {min(used)} has a reset after a gate. {_UNITARY_ONLY}")

    def visit_QuantumBarrier(self, node: ast.QuantumBarrier | ast.DelayInstruction) -> None:
        for operand in node.qubits:
            self._qubits(operand)

    visit_DelayInstruction = visit_QuantumBarrier

    def visit_Box(self, node: ast.Box) -> None:
        self.run(node.body, self.scope.new_child())

    def visit_Pragma(self, node: ast.Pragma) -> None:
        """A pragma is a hint for a compiler, except that Braket also writes operations as pragmas."""
        command = node.command.strip()
        if unitary := re.fullmatch(r"braket\s+unitary\s*\((.*)\)(.*)", command):
            rows = unitary[1].replace("[", "{").replace("]", "}")
            matrix, targets = _parsed(f"array[complex, 1] m = {rows}; barrier {unitary[2]};").statements
            qubits = [q for operand in targets.qubits for q in np.ravel(self._qubits(operand)).tolist()]  # type: ignore[union-attr]
            self._check_matrix(qubits)
            gate = UnitaryGate(np.array(self.visit(matrix.init_expression)), num_qubits=len(qubits))  # type: ignore[union-attr]
            self._check_qubits(qubits)
            self._add([Application(gate, tuple(reversed(qubits)))])
        elif re.match(r"braket\b(?!\s+(verbatim|result)\b)|\S*noise", command):
            raise UnsupportedError(
                f"the pragma {command!r:.50} changes the state, and only unitary circuits can be imported. "
                "Remove it, and model noise with bq.Noise"
            )

    # Gates

    def visit_QuantumPhase(self, node: ast.QuantumPhase) -> None:
        self._call("gphase", [node.argument], node)

    def visit_QuantumGate(self, node: ast.QuantumGate) -> None:
        self._call(node.name.name, node.arguments, node)

    def _call(self, name: str, arguments: list[Any], node: ast.QuantumGate | ast.QuantumPhase) -> None:
        gate = self.defined.get(name) or self.built_in.get(name)
        if gate is None:
            raise ValueError(f"the gate {name!r:.40} is not defined. Define it, or include its library")
        if name == "U" and self.survey.is_unclear and any(m.modifier.name != "inv" for m in node.modifiers):
            raise UnsupportedError(
                "a modifier tells Braket's U from the specification's, and this file could mean either. "
                """Add '#pragma braket result state_vector' for Braket's, or 'include "stdgates.inc";'"""
            )
        if self.least_steps.get(name, 0) > 4 * MAX_GATES:
            raise LimitError(_TOO_MANY_GATES)
        self.has_rounded = False
        angles = [self.visit(argument) for argument in arguments]
        if self.has_rounded:
            raise UnsupportedError(
                "an angle in a loop divides two integers. The specification drops the remainder, and Qiskit "
                "means to keep it. Write i / 4.0 to keep it, or int(i / 4) to drop it"
            )
        modifiers = [(m.modifier.name, self.visit(m.argument) if m.argument else 1) for m in node.modifiers]
        bits = [int(kind == "ctrl") for kind, n in modifiers if "ctrl" in kind for _ in range(_n_controls(n))]
        n_angles, n_targets = (
            gate[:2] if isinstance(gate, LibraryGate) else (len(gate.arguments), len(gate.qubits))
        )
        operands = [self._qubits(operand) for operand in node.qubits]
        if name == "gphase":  # it may name any qubits, and does the same on all
            n_targets = max(len(operands) - len(bits), 0)
        if (len(angles), len(operands)) != (n_angles, len(bits) + n_targets):
            raise TypeError(
                f"{name!r:.40} takes {n_angles} angle(s) and {len(bits) + n_targets} qubit(s) here, "
                f"and has {len(angles)} and {len(operands)}"
            )
        lengths = {len(operand) for operand in operands if isinstance(operand, list)}
        if len(lengths) > 1:
            raise ValueError(f"the registers of {name!r:.40} differ in size")
        for i in range(max(lengths, default=1)):
            qubits = [operand[i] if isinstance(operand, list) else operand for operand in operands]
            self._check_qubits(qubits)
            start, targets = len(self.applied), qubits[len(bits) :]
            self._expand(gate, angles, targets)
            if modifiers:
                body = self._modified(self._taken(start), modifiers, targets, isinstance(gate, LibraryGate))
                controls = tuple(zip(qubits, bits, strict=False))
                self._add([one._replace(controls=controls + one.controls) for one in body])

    def _check_qubits(self, qubits: list[int]) -> None:
        if len(set(qubits)) < len(qubits):
            raise ValueError(f"a gate has duplicate qubits: {qubits}")
        if measured := self.measured.intersection(qubits):
            raise UnsupportedError(
                f"it measures qubit {min(measured)} and then applies a gate. {_UNITARY_ONLY}"
            )
        self.used.update(qubits)

    def _expand(
        self, gate: LibraryGate | ast.QuantumGateDefinition, angles: list[Any], qubits: list[int]
    ) -> None:
        if isinstance(gate, LibraryGate):
            self._add([one.moved(qubits) for one in gate.build(*map(angle, angles))])
        else:
            given = [*(a if isinstance(a, Formula) else angle(a) for a in angles), *map(Qubit, qubits)]
            names = [identifier.name for identifier in (*gate.arguments, *gate.qubits)]
            self.run(gate.body, ChainMap(dict(zip(names, map(Variable, given), strict=True)), self.globals))

    def _add(self, applications: list[Application]) -> None:
        self.spend(len(applications))
        self.applied += applications
        self.lines += [self.line] * len(applications)
        self.n_gates += _n_gates(applications)
        if self.n_gates > MAX_GATES:
            raise LimitError(_TOO_MANY_GATES)

    def _taken(self, start: int) -> list[Application]:
        body = self.applied[start:]
        del self.applied[start:], self.lines[start:]
        self.n_gates -= _n_gates(body)
        return body

    def _modified(
        self, body: list[Application], modifiers: list[tuple[str, Any]], qubits: list[int], in_library: bool
    ) -> list[Application]:
        """Apply `inv` and `pow`. Controls commute with both, so they can come last."""
        # Qiskit scales a rotation's angle even for a fractional power. Braket takes the principal power.
        scales = in_library and not self.survey.is_braket
        for kind, power in reversed(modifiers):
            self.spend(len(body))
            name = body[0].gate.name if len(body) == 1 else None
            if kind == "inv":
                body = gates.inverse(body)
            elif kind != "pow":
                scales = scales and kind == "ctrl" and name == "p"
            elif name in _ROTATIONS and (scales or _is_whole(power)):
                body = [body[0]._replace(gate=body[0].gate.base_class(body[0].gate.params[0] * angle(power)))]
            elif _is_whole(power) and len(body) * abs(power) <= (MAX_GATES if _varies(body) else 10_000):
                body = (gates.inverse(body) if power < 0 else body) * abs(int(power))
            elif _is_whole(power) and (_varies(body) or abs(power) > MAX_GATES):
                raise LimitError(_TOO_MANY_GATES)
            elif _varies(body):
                raise UnsupportedError(
                    f"the power {number(power)} of a gate that depends on an input is no fixed circuit. "
                    "Multiply the gate's angle instead"
                )
            else:
                self._check_matrix(qubits)
                body = [gates.matrix_power(body, qubits, float(number(power)))]
        return body

    def _check_matrix(self, qubits: list[int]) -> None:
        if len(qubits) > MAX_MATRIX_QUBITS:
            raise LimitError(
                f"a gate on {len(qubits)} qubits is needed as a matrix, and an import takes one on up to "
                f"{MAX_MATRIX_QUBITS}. Write it as smaller gates"
            )
        self.spend(100 + 5 * 4 ** len(qubits))


def _n_controls(value: Any) -> int:
    if not 1 <= (n_controls := integer(value)) <= MAX_QUBITS:
        raise ValueError(f"a gate has {n_controls} controls, and can have 1 to {MAX_QUBITS}")
    return n_controls


def _n_gates(applications: list[Application]) -> int:
    return sum(bool(one.qubits or one.controls) for one in applications)


def _is_whole(power: Any) -> bool:
    return not isinstance(power, Formula) and number(power) % 1 == 0


def _varies(applications: list[Application]) -> bool:
    return any(isinstance(value, ParameterExpression) for one in applications for value in one.gate.params)
