"""A Qiskit circuit with its parameters sorted into inputs and weights, as a torch function."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from bulwarq.arguments.extras import needs_extra
from bulwarq.arguments.states import in_double
from bulwarq.backends import Backend
from bulwarq.convert.from_qiskit import read_observable, read_prepared_circuit
from bulwarq.engine.memory import check_memory
from bulwarq.errors import BulwarqError, UnsupportedError

with needs_extra("qiskit"):
    from qiskit import QuantumCircuit
    from qiskit.circuit import Parameter, ParameterExpression
    from qiskit.quantum_info import Pauli, Statevector
    from sympy import sympify

# By the name of SymPy's class for each operation that a parameter expression can hold.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: _pairwise(operator.add, terms),
    "Mul": lambda *factors: reduce(operator.mul, factors),
    "Pow": operator.pow,
    "Abs": torch.abs,
    "conjugate": lambda value: value,
    **{
        name: getattr(torch, name)
        for name in ("sin", "cos", "tan", "asin", "acos", "atan", "exp", "log", "sign")
    },
}

Weights = Sequence[Tensor] | Tensor


class Network:
    """Maps [B, inputs] and [weights] to [B, observables]. Parameters bind by name."""

    def __init__(self, circuit: QuantumCircuit, names: Sequence[str], observables: Sequence[Any]) -> None:
        self.source, self.names, self.operators = circuit, names, observables  # inputs first, then weights
        self.circuit, self.expressions, self.preparations = read_prepared_circuit(circuit)
        self.sums = [read_observable(observable, circuit.num_qubits) for observable in observables]

    def angles(self, x: Tensor, weights: Weights) -> Tensor:
        """Return the angles of `circuit`, [B, slots]."""
        return self._columns(self.expressions, x, weights)

    def state(self, x: Tensor, weights: Weights) -> Tensor | None:
        """Return the start amplitudes, [B, 2^n] and of any length, or None if no parameter sets them."""
        if not self.preparations:
            return None
        n_qubits = self.circuit.n_qubits
        check_memory(n_qubits, 4, x.cpu().double())
        factors = [self._columns(amplitudes, x, weights) for amplitudes in self.preparations.values()]
        state = reduce(lambda high, low: (high[:, :, None] * low[:, None]).flatten(1), factors)
        axes = [qubit for qubits in self.preparations for qubit in reversed(qubits)]
        state = F.pad(state[:, :, None], (0, 2 ** (n_qubits - len(axes)) - 1))
        axes += [qubit for qubit in range(n_qubits) if qubit not in axes]
        order = [1 + axes.index(qubit) for qubit in range(n_qubits)]
        return state.reshape(len(x), *[2] * n_qubits).permute(0, *order).flatten(1)

    def run(self, x: Tensor, weights: Weights, backend: Backend) -> Tensor:
        """Compute the angles in torch and send the circuit to `backend`."""
        strings = list(dict.fromkeys(letters for terms in self.sums for letters in terms))
        angles, state = self.angles(x, weights), self.state(x, weights)
        measured = backend.expectations(self.circuit, angles, strings, state=state)
        if self.sums == [{letters: 1} for letters in strings]:
            return measured
        return measured @ x.new_tensor([[terms.get(s, 0) for terms in self.sums] for s in strings])

    def run_exactly(self, x: Tensor, weights: Weights) -> Tensor:
        """Leave it all to Qiskit's `Statevector`."""
        circuit = unmeasured(self.source)
        operators = [Pauli(o[::-1]) if isinstance(o, str) else o for o in self.operators]
        results = []
        for row in self.rows_for_qiskit(x).tolist():
            values = dict(zip(self.names, [*row, *map(float, weights)], strict=True))
            with as_value_error():
                bound = circuit.assign_parameters({p: values[p.name] for p in circuit.parameters})
                state = Statevector(bound)
            results.append([np.real(state.expectation_value(observable)) for observable in operators])
        return x.real.new_tensor(results)

    def rows_for_qiskit(self, x: Tensor) -> NDArray[np.float64]:
        """Return the inputs as Qiskit's simulator takes them, if its states fit in memory."""
        x = in_double(x.detach().cpu())
        check_memory(self.circuit.n_qubits, 4, x)
        if self.preparations:  # Qiskit refuses amplitudes whose length is nearly 1, as float32 leaves it
            length = x.norm(dim=1, keepdim=True)
            x = torch.where((length - 1).abs() < 1e-6, x / length, x)
        return x.numpy()

    def _columns(self, expressions: Sequence[Any], x: Tensor, weights: Weights) -> Tensor:
        return evaluated(expressions, dict(zip(self.names, [*x.unbind(1), *weights], strict=True)), x)


def one_row(x: Tensor, n_inputs: int) -> Tensor:
    """Return one sample of any shape as [1, inputs]."""
    if x.numel() != n_inputs:
        raise ValueError(f"The circuit has {n_inputs} inputs.")
    return x.reshape(1, n_inputs)


@contextmanager
def as_value_error() -> Iterator[None]:
    """Qiskit has several exceptions for an input outside a circuit's domain, and an import expects one."""
    try:
        yield
    except BulwarqError:
        raise
    except Exception as error:
        raise ValueError(f"{type(error).__name__}: {error}") from error


def evaluated(expressions: Sequence[Any], values: dict[str, Tensor], like: Tensor) -> Tensor:
    """Return [B, expressions] for numbers, parameters and their expressions, given each parameter's value."""

    def column(expression: Any) -> Any:
        if isinstance(expression, Parameter):
            return values[expression.name]
        symbolic = isinstance(expression, ParameterExpression)
        return _evaluated(expression.sympify() if symbolic else sympify(expression), values)

    columns = [torch.as_tensor(column(e), dtype=like.dtype).expand(len(like)) for e in expressions]
    return torch.stack(columns, 1) if columns else like.new_empty(len(like), 0)


def unmeasured(circuit: QuantumCircuit) -> QuantumCircuit:
    """Drop the measurements, which `read_circuit` has found to be last on their qubits."""
    result = circuit.copy_empty_like()
    for instruction in circuit.data:
        if not instruction.clbits:
            result.append(instruction)
        elif instruction.name != "measure":
            inner = unmeasured(instruction.operation.definition)
            result.compose(inner, instruction.qubits, instruction.clbits, inplace=True)
    return result


def _evaluated(expression: Any, values: dict[str, Tensor]) -> Any:
    if expression.is_Symbol:
        return values[expression.name]
    if expression.is_number and expression.is_real:
        return float(expression)
    function = _FUNCTIONS.get(type(expression).__name__)
    if function is None:
        raise UnsupportedError(
            f"An angle holds {expression}, which is not real arithmetic that torch can follow."
        )
    return function(*(_evaluated(argument, values) for argument in expression.args))


def _pairwise(join: Callable[[Any, Any], Any], terms: Sequence[Any]) -> Any:
    """Join as a balanced tree, so that a long sum takes few steps."""
    half = len(terms) // 2
    return join(_pairwise(join, terms[:half]), _pairwise(join, terms[half:])) if half else terms[0]
