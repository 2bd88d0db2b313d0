"""Qiskit's circuits and operators as ours. Qiskit's qubit q is our qubit q."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from bulwarq.arguments.extras import needs_extra
from bulwarq.circuits import Circuit, Operation, Slot, check_observables
from bulwarq.convert.to_qiskit import QISKIT_NAMES
from bulwarq.errors import InputError, LimitError, UnsupportedError

with needs_extra("qiskit"):
    from qiskit import QuantumCircuit
    from qiskit.circuit import Barrier, ControlFlowOp, Delay, Instruction, Measure, ParameterExpression, Reset
    from qiskit.circuit.library import GlobalPhaseGate, IGate
    from qiskit.exceptions import QiskitError
    from qiskit.quantum_info import SparsePauliOp
    from qiskit.transpiler.passes import HighLevelSynthesis

MAX_QUBITS = 32
MAX_GATES = 200_000

_GATES = {theirs: ours for ours, theirs in QISKIT_NAMES.items()}
_IDLE = (Barrier, Delay, IGate, GlobalPhaseGate)

Preparations = dict[tuple[int, ...], list[Any]]  # from qubits, lowest bit first, to their amplitudes


def read_circuit(circuit: QuantumCircuit) -> tuple[Circuit, list[ParameterExpression]]:
    """Return the circuit, without its global phase and final measurements, and each slot's expression."""
    result, expressions, preparations = read_prepared_circuit(circuit)
    if preparations:
        raise UnsupportedError(
            "The circuit takes amplitudes as parameters, and only angles can be read here."
        )
    return result, expressions


def read_prepared_circuit(circuit: QuantumCircuit) -> tuple[Circuit, list[ParameterExpression], Preparations]:
    """Also return the start state that `raw_feature_vector` gives to qubits before any gate acts on them."""
    if not 1 <= circuit.num_qubits <= MAX_QUBITS:
        raise LimitError(
            f"The circuit has {circuit.num_qubits} qubits, and an import takes 1 to {MAX_QUBITS}. "
            "If it was transpiled for a device, import it as it was before."
        )
    if _size(circuit, {}) > MAX_GATES:
        raise LimitError(f"The circuit has more than {MAX_GATES:,} gates, which is the most an import takes.")
    slots: dict[ParameterExpression, Slot] = {}
    measured: set[int] = set()
    used: set[int] = set()
    operations: list[Operation] = []
    preparations: Preparations = {}

    def angle(value: Any) -> float | Slot:
        if isinstance(value, ParameterExpression) and value.parameters:
            return slots.setdefault(value, Slot(len(slots)))
        return float(value)

    for operation, qubits in _flattened(circuit, range(circuit.num_qubits)):
        if isinstance(operation, _IDLE) or (isinstance(operation, Reset) and used.isdisjoint(qubits)):
            continue
        if isinstance(operation, Measure):
            measured.update(qubits)
        elif _takes_amplitudes(operation) and used.isdisjoint(qubits):
            preparations[qubits] = operation.params
        elif _takes_amplitudes(operation) or isinstance(operation, Reset):
            raise UnsupportedError(
                f"The circuit has a reset on qubit(s) {list(qubits)} after other operations there, and only "
                "unitary circuits can be imported. Qiskit's initialize and raw_feature_vector hold a reset, "
                "so they must come first."
            )
        elif measured.intersection(qubits):
            raise UnsupportedError(
                f"The circuit measures qubit {min(measured.intersection(qubits))} and then applies "
                f"{operation.name} to it. Only unitary circuits can be imported, so measure last."
            )
        else:
            operations.append(Operation(_GATES[operation.name], qubits, tuple(map(angle, operation.params))))
        used.update(qubits)
    return Circuit(circuit.num_qubits, operations), list(slots), preparations


def _takes_amplitudes(operation: Any) -> bool:
    # By name, since qiskit-machine-learning is no dependency of ours.
    return type(operation).__name__ == "ParameterizedInitialize" and bool(operation.is_parameterized())


def _size(circuit: QuantumCircuit, sizes: dict[str, int]) -> int:
    """Count gates, opening each named gate once. Forty nested definitions can stand for 2^40 gates."""
    for instruction in circuit.data:
        if instruction.name not in sizes:
            definition = None
            with suppress(QiskitError, AttributeError):  # `_flattened` says what is wrong with it
                definition = None if instruction.is_standard_gate() else instruction.operation.definition
            sizes[instruction.name] = _size(definition, sizes) if definition else 1
    return sum(sizes[instruction.name] for instruction in circuit.data)


def _flattened(circuit: QuantumCircuit, places: Sequence[int]) -> Iterator[tuple[Any, tuple[int, ...]]]:
    """Yield our gates, measurements, preparations and idle steps. All else is opened or refused."""
    for instruction in circuit.data:
        operation = instruction.operation
        qubits = tuple(places[circuit.find_bit(qubit).index] for qubit in instruction.qubits)
        # A name alone proves nothing, since a user's own gate may bear a standard one.
        known = instruction.is_standard_gate() and operation.name in _GATES
        if known or isinstance(operation, (Measure, Reset, *_IDLE)) or _takes_amplitudes(operation):
            yield operation, qubits
        else:
            yield from _flattened(_definition(operation, qubits), qubits)


def _definition(operation: Any, qubits: tuple[int, ...]) -> QuantumCircuit:
    if isinstance(operation, ControlFlowOp):
        raise UnsupportedError(
            f"The circuit has classical control ({operation.name}) on qubit(s) {list(qubits)}, and only "
            "unitary circuits can be imported. Remove it."
        )
    refusal = f"The operation {operation.name!r} has no definition in gates, so it cannot be imported."
    try:
        if isinstance(operation, Instruction):
            definition = operation.definition
        else:  # Cliffords and annotated operations
            definition = QuantumCircuit(len(qubits))
            definition.append(operation, definition.qubits)
            definition = HighLevelSynthesis(basis_gates=list(_GATES), qubits_initially_zero=False)(definition)
    except QiskitError as error:
        raise UnsupportedError(f"{refusal} {error.message}") from error
    if definition is None:
        raise UnsupportedError(f"{refusal} Define it, or remove it.")
    return definition


def read_observable(observable: Any, n_qubits: int) -> dict[str, float]:
    """Return our Pauli strings with their coefficients. A plain string is taken to be one of ours."""
    if isinstance(observable, str):
        return {check_observables([observable], n_qubits)[0]: 1.0}
    try:
        convert = SparsePauliOp.from_operator if hasattr(observable, "is_unitary") else SparsePauliOp
        terms = (observable if isinstance(observable, SparsePauliOp) else convert(observable)).simplify(0, 0)
        coefficients = [complex(coefficient) for coefficient in terms.coeffs]
    except (QiskitError, TypeError) as error:
        raise InputError(
            f"The observable {observable!r:.60} must be a Pauli string or a Qiskit operator of numbers."
        ) from error
    if terms.num_qubits != n_qubits or any(abs(c.imag) > 1e-12 for c in coefficients):
        raise InputError(f"The observable {observable!r:.60} must be Hermitian and act on {n_qubits} qubits.")
    return {label[::-1]: c.real for label, c in zip(terms.paulis.to_labels(), coefficients, strict=True)}
