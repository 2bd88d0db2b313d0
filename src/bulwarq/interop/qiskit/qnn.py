"""An `EstimatorQNN` or a `SamplerQNN` as a torch function, beside a copy that Qiskit runs exactly."""

import copy
import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from bulwarq.arguments.extras import needs_extra
from bulwarq.backends import Backend
from bulwarq.backends.outcomes import outcome_probabilities
from bulwarq.errors import InputError, LimitError, UnsupportedError
from bulwarq.interop.qiskit.network import Network, Weights, as_value_error, unmeasured
from bulwarq.interop.qiskit.primitives import (
    STATEVECTOR_PRIMITIVES,
    adds_gaussian_noise,
    check_noiseless,
    is_exact,
    shots_of,
)
from bulwarq.interop.state_inputs import StateTracer
from bulwarq.models.outputs import PROBABILITIES, Outputs

with needs_extra("qiskit"):
    from qiskit import QuantumCircuit
    from qiskit.circuit import Qubit
    from qiskit.quantum_info import SparsePauliOp

_WIDEST_LAYOUT = 10  # a circuit that was transpiled for more qubits loses the idle ones
_MOST_MEASURED = 20  # `interpret` is called on every outcome


def read_qnn(qnn: Any) -> "Qnn":
    """Convert a network of Qiskit Machine Learning, or refuse it."""
    # By name, since qiskit-machine-learning is no dependency of ours.
    kinds = {"EstimatorQNN": _EstimatorQnn, "SamplerQNN": _SamplerQnn}
    for cls in type(qnn).__mro__:
        if cls.__name__ in kinds:
            return kinds[cls.__name__](qnn)
    raise UnsupportedError(
        f"A {type(qnn).__name__} cannot be imported. Of Qiskit's networks, EstimatorQNN and SamplerQNN can."
    )


class Qnn:
    """Maps [B, inputs] and [weights] to [B, outputs], as the network's `forward` does."""

    network: Network
    shots: int | None
    outputs: Outputs | None = None
    pools_rows = False  # a SamplerQNN adds up the counts of a whole batch, unless a register is named meas

    def __init__(self, qnn: Any, role: str) -> None:
        self._role, self._primitive = role, getattr(qnn, role)
        self._exact = copy.copy(qnn)
        self._exact._sparse = False

    def run(self, x: Tensor, weights: Weights, backend: Backend) -> Tensor:
        """Compute the angles in torch and send the circuit to `backend`."""
        check_noiseless(self._primitive)  # only here, so that a noisy model can still take weights back
        if isinstance(backend, StateTracer) and not backend.rows_are_real:
            raise InputError(
                "These states are complex, and a network of Qiskit Machine Learning drops imaginary parts. "
                "Import its circuit with from_qiskit(circuit, data, inputs=, weights=, observables=)."
            )
        return self._measure(x, weights, backend)

    def _measure(self, x: Tensor, weights: Weights, backend: Backend) -> Tensor:
        return self.network.run(x, weights, backend)

    def run_exactly(self, x: Tensor, weights: Weights) -> Tensor:
        """Call the network's own `forward` row by row, on a local primitive without shots."""
        rows, values = self.network.rows_for_qiskit(x), [float(weight) for weight in weights]
        with as_value_error():
            results = [self._forward(row, values).ravel() for row in rows]
        return x.real.new_tensor(np.array(results))

    def _forward(self, row: Any, weights: list[float]) -> Any:
        if not np.iscomplexobj(row) or not self.network.preparations:
            return self._exact.forward(row[None], weights)
        # `forward` takes real inputs alone, though its circuit can start in any state.
        bound = copy.copy(self._exact)
        inputs = dict(zip(self.network.names, row.tolist(), strict=False))  # the weights' names come last
        bound._circuit, bound._input_params = bound._circuit.assign_parameters(inputs), []
        bound._num_inputs = 0
        return bound.forward(None, weights)

    def local_copy(self) -> Any:
        """Return the network on a copy of its statevector primitive, or else on an exact one."""
        local = copy.copy(self._exact)
        if isinstance(self._primitive, STATEVECTOR_PRIMITIVES):
            setattr(local, self._role, copy.deepcopy(self._primitive))  # with its random generator
        return local


class _EstimatorQnn(Qnn):
    def __init__(self, qnn: Any) -> None:
        from qiskit_machine_learning.primitives import QMLEstimator

        super().__init__(qnn, "estimator")
        # An estimator reads labels in Qiskit's order, and may be given them with coefficients in a dict.
        terms = [{o: 1} if isinstance(o, str) else o for o in qnn.observables]
        observables = [SparsePauliOp.from_list(o.items()) if isinstance(o, dict) else o for o in terms]
        circuit = qnn._circuit
        if _is_wide(circuit):
            sums = [SparsePauliOp(observable).to_sparse_list() for observable in observables]
            kept = sorted(
                _busy_qubits(circuit) | {q for each in sums for _, qubits, _ in each for q in qubits}
            )
            sums = [[(word, [kept.index(q) for q in qubits], c) for word, qubits, c in each] for each in sums]
            observables = [SparsePauliOp.from_sparse_list(each, len(kept)) for each in sums]
            circuit = _narrowed(circuit, kept)
        self.network = _network(circuit, observables)
        self.shots = shots_of(qnn.estimator, qnn.default_precision)
        if self.shots and adds_gaussian_noise(qnn.estimator):
            # Shot noise shrinks with an observable's coefficients, and this noise does not.
            sizes = [sum(c**2 for s, c in terms.items() if s.strip("I")) for terms in self.network.sums]
            self.shots = max(1, round(self.shots * min([1, *filter(None, sizes)])))
        self._exact._circuit, self._exact._observables = unmeasured(circuit), observables
        self._exact.estimator, self._exact._default_precision = QMLEstimator(), 0.0


class _SamplerQnn(Qnn):
    def __init__(self, qnn: Any) -> None:
        from qiskit_machine_learning.primitives import QMLSampler

        super().__init__(qnn, "sampler")
        self.shots = shots_of(qnn.sampler)
        self._size = math.prod(qnn.output_shape)
        self.outputs = PROBABILITIES if self._size > 1 else None
        circuit = qnn._circuit
        if _is_wide(circuit):
            circuit = _narrowed(circuit, sorted(_busy_qubits(circuit)))
        self.network = _network(circuit, [])
        read = {i.clbits[0]: circuit.find_bit(i.qubits[0]).index for i in circuit.data if i.name == "measure"}
        named = [register for register in circuit.cregs if register.name == "meas"]
        self.pools_rows = not named
        bits = [bit for register in named or circuit.cregs for bit in register]
        if is_exact(qnn.sampler):  # which closes the gaps that other samplers fill with 0
            written = {bit for instruction in qnn._circuit.data for bit in instruction.clbits}
            bits = [bit for bit in bits if bit in written]
        self._qubits, self._places = _output_places(qnn, [read.get(bit) for bit in bits])
        self._exact.sampler, self._exact._circuit = QMLSampler(), circuit.copy()
        if zeros := [bit for bit in bits if bit not in read]:
            self._exact._circuit.add_bits([idle := Qubit()])
            self._exact._circuit.measure([idle] * len(zeros), zeros)

    def _measure(self, x: Tensor, weights: Weights, backend: Backend) -> Tensor:
        angles, state = self.network.angles(x, weights), self.network.state(x, weights)
        outcomes = outcome_probabilities(backend, self.network.circuit, angles, self._qubits, state=state)
        counted = self._places[self._places < self._size]
        if len(np.unique(counted)) == len(counted):  # nothing is added up, so no matrix is needed
            picks = np.full(self._size + 1, -1)
            picks[self._places] = np.arange(len(self._places))
            return F.pad(outcomes, (0, 1))[:, picks[:-1].tolist()]
        return outcomes @ F.one_hot(torch.tensor(self._places), self._size + 1)[:, :-1].to(outcomes)


def _output_places(qnn: Any, bits: Sequence[int | None]) -> tuple[list[int], NDArray[np.int64]]:
    """Return the qubits that the outputs depend on, and the output to which each of their outcomes adds.

    `bits` holds the qubit measured into each classical bit, lowest first. As in the library, a layout picks
    among those bits, and a number too large for the circuit counts nowhere: its place is past the last.
    """
    if layout := qnn.circuit.layout:
        bits = [bits[q] if q < len(bits) else None for q in layout.final_index_layout(filter_ancillas=True)]
    qubits = sorted({qubit for qubit in bits if qubit is not None}) or [0]
    if len(qubits) > _MOST_MEASURED:
        raise LimitError(f"The network measures {len(qubits)} qubits, and an import takes {_MOST_MEASURED}.")
    numbers = [0]  # that of each outcome, whose highest bit is the first qubit
    for qubit in reversed(qubits):
        value = sum(1 << place for place, measured in enumerate(bits) if measured == qubit)
        numbers += [number + value for number in numbers]
    outputs = np.arange(math.prod(qnn.output_shape)).reshape(qnn.output_shape)

    def place(number: int) -> int:
        if not layout and number >> qnn.num_virtual_qubits:
            return outputs.size
        try:
            key = qnn.interpret(number)
            return int(outputs[int(key) if isinstance(key, Integral) else tuple(key)].item())
        except Exception as error:  # the user's own code, which may raise anything
            raise UnsupportedError(
                f"interpret({number}) gives no place in outputs of shape {tuple(qnn.output_shape)}. "
                f"{type(error).__name__}: {error!s:.200}. It must give one for every outcome."
            ) from error

    places = np.array([place(number) for number in numbers]).reshape([2] * len(qubits))
    # A VQC of two classes reads one qubit alone, which spares most of the outcomes.
    matter = [axis for axis in range(len(qubits)) if np.diff(places, axis=axis).any()] or [0]
    places = places[tuple(slice(None) if axis in matter else 0 for axis in range(len(qubits)))]
    return [qubits[axis] for axis in matter], places.ravel()


def _network(circuit: QuantumCircuit, observables: Sequence[Any]) -> Network:
    """The library has renamed the parameters, so that they sort as the inputs and then the weights."""
    return Network(circuit, [parameter.name for parameter in circuit.parameters], observables)


def _is_wide(circuit: QuantumCircuit) -> bool:
    return circuit.layout is not None and circuit.num_qubits > _WIDEST_LAYOUT


def _busy_qubits(circuit: QuantumCircuit) -> set[int]:
    gates = (i for i in circuit.data if i.name not in ("barrier", "delay", "measure"))
    return {circuit.find_bit(qubit).index for gate in gates for qubit in gate.qubits}


def _narrowed(circuit: QuantumCircuit, kept: Sequence[int]) -> QuantumCircuit:
    """Keep these qubits, in order. A bit that was measured from another stays 0."""
    qubits = [circuit.qubits[index] for index in kept]
    result = QuantumCircuit(qubits, circuit.clbits, *circuit.cregs, global_phase=circuit.global_phase)
    for instruction in circuit.data:
        if set(instruction.qubits) <= set(qubits):
            result.append(instruction)
    return result
