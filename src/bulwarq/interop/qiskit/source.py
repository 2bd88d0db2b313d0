"""Qiskit's circuits, estimator networks and torch connectors, as sources to import."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from bulwarq.arguments.extras import needs_extra
from bulwarq.arguments.tensors import as_tensor
from bulwarq.circuits import z_on_each
from bulwarq.data.names import listed
from bulwarq.errors import InputError, UnsupportedError
from bulwarq.interop.modules import module_source
from bulwarq.interop.patches import patched
from bulwarq.interop.qiskit.network import Network
from bulwarq.interop.qiskit.primitives import refusing_remote as refusing_remote
from bulwarq.interop.sources import Source
from bulwarq.program.tracer import Tracer

with needs_extra("qiskit"):
    from qiskit import QuantumCircuit
    from qiskit.circuit import ParameterVector
    from qiskit.quantum_info import SparsePauliOp


def qiskit_source(thing: Any, inputs: Any, weights: Any, observables: Any) -> Source:
    """Describe any of the things that `from_qiskit` takes."""
    if isinstance(thing, QuantumCircuit):
        return _circuit_source(thing, () if inputs is None else inputs, weights, observables)
    own = {"inputs": inputs, "observables": observables, "weights": weights if callable(thing) else None}
    if given := [name for name, value in own.items() if value is not None]:
        raise InputError(f"A {type(thing).__name__} is no circuit, so it takes no {given[0]}=.")
    if isinstance(thing, nn.Module):
        return _module_source(thing)
    _check_network(thing)
    if weights is not None and not isinstance(weights, Mapping):
        weights = _paired(thing.weight_params, weights, "weights")
    return _circuit_source(thing.circuit, thing.input_params, weights, thing.observables)


def _check_network(network: Any) -> None:
    # By name, since qiskit-machine-learning is no dependency of ours.
    if "EstimatorQNN" not in (cls.__name__ for cls in type(network).__mro__):
        raise UnsupportedError(
            f"A {type(network).__name__} cannot be imported. Give a QuantumCircuit with its inputs and "
            "weights, an EstimatorQNN, or a TorchConnector around one."
        )


def _circuit_source(circuit: QuantumCircuit, inputs: Any, weights: Any, observables: Any) -> Source:
    if not isinstance(weights, Mapping | None):
        raise InputError(
            f"weights is a {type(weights).__name__}, but must map parameters or names to values."
        )
    pairs = [
        pair
        for key, value in ({} if weights is None else weights).items()
        for pair in _paired(_each([key]), value, key).items()
    ]
    features = [_name(parameter) for parameter in _each([inputs] if isinstance(inputs, str) else inputs)]
    names = [*features, *(name for name, _ in pairs)]
    _check_names(circuit, names)
    if not (chosen := observables is not None):
        on_each = z_on_each(circuit.num_qubits)  # routing moves qubits, and the default follows them
        observables = [on_each[q] for q in circuit.layout.final_index_layout()] if circuit.layout else on_each
    elif isinstance(observables, str | SparsePauliOp) or not isinstance(observables, Iterable):
        observables = [observables]
    if not (observables := list(observables)):
        raise InputError(
            "observables is empty. Give one or more, or leave it out to measure Z on each qubit."
        )
    network = Network(circuit, names, observables)
    values = {name: torch.tensor(value, dtype=torch.float64) for name, value in pairs}

    def row(x: Tensor) -> Tensor:
        if x.numel() != len(features):
            raise ValueError(f"The circuit has {len(features)} inputs.")
        return x.reshape(1, x.numel())

    return Source(
        "QuantumCircuit",
        traced=lambda x, tracer: network.run(row(x), list(values.values()), tracer),
        exact=lambda x: network.run_exactly(row(x), list(values.values())),
        weights=values,
        dtype=torch.float64,
        n_inputs=len(features),
        observables_chosen=chosen,
    )


def _module_source(module: nn.Module) -> Source:
    connectors = Connectors()
    network = getattr(module, "neural_network", None)
    return module_source(module, [connectors], getattr(network, "num_inputs", None))


class Connectors:
    """Takes over every call of a `TorchConnector`."""

    shots: int | None = None

    def __init__(self) -> None:
        try:
            from qiskit_machine_learning.connectors import TorchConnector
        except ModuleNotFoundError as error:
            raise InputError(
                "This module holds no TorchConnector, so it has no Qiskit circuit to import."
            ) from error
        self._cls, self._network_of = TorchConnector, cache(_connected_network)

    def traced(self, tracer: Tracer | None) -> AbstractContextManager[None]:
        def forward(_: Any, connector: Any, input_data: Tensor) -> Tensor:
            network, rows = self._network_of(connector), torch.atleast_2d(input_data).flatten(0, -2)
            if tracer is None:
                output = network.run_exactly(rows, connector.weight)
            else:
                output = network.run(rows, connector.weight, tracer)
            return output.reshape(*input_data.shape[:-1], -1)

        return patched(self._cls, "forward", forward)

    def exact(self) -> AbstractContextManager[None]:
        return self.traced(None)

    def follows_input_type(self, part: nn.Module) -> bool:
        return False


def _connected_network(connector: Any) -> Network:
    qnn = connector.neural_network
    _check_network(qnn)
    names = [parameter.name for parameter in (*qnn.input_params, *qnn.weight_params)]
    return Network(qnn.circuit, names, list(qnn.observables))


def _name(parameter: Any) -> str:
    return str(getattr(parameter, "name", parameter))


def _each(parameters: Any) -> list[Any]:
    """Open any parameter vectors in a list."""
    items = parameters if isinstance(parameters, Iterable) else [parameters]
    return [one for item in items for one in (item if isinstance(item, ParameterVector) else [item])]


def _paired(parameters: Sequence[Any], values: Any, label: Any) -> dict[str, float]:
    numbers = as_tensor(values, f"The value of {_name(label)}").detach().flatten()
    if len(numbers) != len(parameters) or numbers.is_complex() or not numbers.isfinite().all():
        raise InputError(
            f"{_name(label)} is {values!r:.60}, but needs {len(parameters)} finite real number(s)."
        )
    return dict(zip(map(_name, parameters), numbers.tolist(), strict=True))


def _check_names(circuit: QuantumCircuit, names: list[str]) -> None:
    held = [parameter.name for parameter in circuit.parameters]
    faults = {
        "Neither inputs nor weights gives": sorted(set(held) - set(names)),
        "The circuit has no parameter": sorted(set(names) - set(held)),
        "Given more than once:": [name for name, count in Counter(names).items() if count > 1],
    }
    if sentences := [f"{fault} {listed(some, 20)}." for fault, some in faults.items() if some]:
        raise InputError(f"{' '.join(sentences)} List each parameter once, in inputs= or in weights=.")
