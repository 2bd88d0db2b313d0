"""sQUlearn's circuits and observables as Qiskit's. From version 0.12 it wraps them in types of its own."""

from typing import Any

from qiskit.circuit import ParameterVector
from squlearn.encoding_circuit import encoding_circuit_base

from bulwarq.interop.qiskit.primitives import check_noiseless

Parameters: Any = getattr(encoding_circuit_base, "Parameters", ParameterVector)


def qiskit_circuit(encoding: Any, features: Any, parameters: Any) -> Any:
    circuit = encoding.get_circuit(features, parameters)
    return getattr(circuit, "qiskit_circuit", circuit)


def qiskit_operator(observable: Any, parameters: Any) -> Any:
    operator = observable.get_pauli(parameters)
    return getattr(operator, "qiskit_operator", operator)


def check_noiseless_executor(executor: Any) -> None:
    """Noise may be set on the executor's backend, or on any primitive or device that it holds."""
    for part in (executor, *vars(executor).values()):
        check_noiseless(part)
