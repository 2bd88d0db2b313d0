"""A Qiskit circuit with its parameters sorted into inputs and weights, as a torch function."""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bulwarq.arguments.extras import needs_extra
from bulwarq.backends import Backend
from bulwarq.convert.from_qiskit import read_circuit, read_observable
from bulwarq.engine.memory import check_memory
from bulwarq.errors import UnsupportedError

with needs_extra("qiskit"):
    from qiskit import QuantumCircuit
    from qiskit.quantum_info import Pauli, Statevector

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


class Network:
    """Maps [B, inputs] and [weights] to [B, observables]. Parameters bind by name."""

    def __init__(self, circuit: QuantumCircuit, names: Sequence[str], observables: Sequence[Any]) -> None:
        self.source, self.names, self.operators = circuit, names, observables  # inputs first, then weights
        self.circuit, self.expressions = read_circuit(circuit)
        self.sums = [read_observable(observable, circuit.num_qubits) for observable in observables]

    def run(self, x: Tensor, weights: Sequence[Tensor] | Tensor, backend: Backend) -> Tensor:
        """Compute the angles in torch and send the circuit to `backend`."""
        values = dict(zip(self.names, [*x.unbind(1), *weights], strict=True))
        columns = [
            values[e.name] if hasattr(e, "name") else _evaluated(e.sympify(), values)
            for e in self.expressions
        ]
        columns = [torch.as_tensor(column, dtype=x.dtype).expand(len(x)) for column in columns]
        angles = torch.stack(columns, 1) if columns else x.new_empty(len(x), 0)
        strings = list(dict.fromkeys(letters for terms in self.sums for letters in terms))
        measured = backend.expectations(self.circuit, angles, strings)
        if self.sums == [{letters: 1} for letters in strings]:
            return measured
        return measured @ x.new_tensor([[terms.get(s, 0) for terms in self.sums] for s in strings])

    def run_exactly(self, x: Tensor, weights: Sequence[Tensor] | Tensor) -> Tensor:
        """Leave it all to Qiskit's `Statevector`."""
        check_memory(self.circuit.n_qubits, 4, x.cpu().double())
        circuit = _unmeasured(self.source)
        operators = [Pauli(o[::-1]) if isinstance(o, str) else o for o in self.operators]
        results = []
        for row in x.tolist():
            values = dict(zip(self.names, [*row, *map(float, weights)], strict=True))
            try:
                state = Statevector(
                    circuit.assign_parameters({p: values[p.name] for p in circuit.parameters})
                )
            except Exception as error:  # Qiskit has several for an angle outside a function's domain
                raise ValueError(str(error)) from error
            results.append([np.real(state.expectation_value(observable)) for observable in operators])
        return x.new_tensor(results)


def _unmeasured(circuit: QuantumCircuit) -> QuantumCircuit:
    """Drop the measurements, which `read_circuit` has found to be last on their qubits."""
    result = circuit.copy_empty_like()
    for instruction in circuit.data:
        if not instruction.clbits:
            result.append(instruction)
        elif instruction.name != "measure":
            inner = _unmeasured(instruction.operation.definition)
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
