"""Qiskit's circuits, networks and torch connectors, as sources to import."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from bulwarq.arguments.extras import needs_extra
from bulwarq.arguments.tensors import as_tensor
from bulwarq.circuits import z_on_each
from bulwarq.data.names import listed
from bulwarq.errors import InputError
from bulwarq.interop.libraries import is_estimator, source_of
from bulwarq.interop.modules import module_source
from bulwarq.interop.patches import patched
from bulwarq.interop.qiskit.network import Network, one_row
from bulwarq.interop.qiskit.primitives import refusing_remote as refusing_remote
from bulwarq.interop.qiskit.qnn import read_qnn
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
    fitted = is_estimator(thing)
    own = {
        "inputs": inputs,
        "observables": observables,
        "weights": weights if callable(thing) or fitted else None,
    }
    if given := [name for name, value in own.items() if value is not None]:
        raise InputError(f"A {type(thing).__name__} is no circuit, so it takes no {given[0]}=.")
    if fitted:
        return source_of(thing)
    if isinstance(thing, nn.Module):
        return _module_source(thing)
    return _network_source(thing, weights)


def _network_source(network: Any, weights: Any) -> Source:
    qnn, n_inputs = read_qnn(network), network.num_inputs
    if weights is not None and not isinstance(weights, Mapping):
        weights = _paired(network.weight_params, weights, "weights")
    if weights is None and network.num_weights:
        raise InputError(
            f"The {type(network).__name__} holds no values for its {network.num_weights} weights. Give them "
            "as weights=, or import the classifier or the TorchConnector around it."
        )
    _, given = _parameters(network.circuit, network.input_params, weights)
    values = {parameter.name: given[parameter.name] for parameter in network.weight_params}
    return Source(
        type(network).__name__,
        traced=lambda x, tracer: qnn.run(one_row(x, n_inputs), list(values.values()), tracer),
        exact=lambda x: qnn.run_exactly(one_row(x, n_inputs), list(values.values())),
        weights=values,
        dtype=torch.float64,
        n_inputs=n_inputs,
        outputs=qnn.outputs,
        shots=lambda: qnn.shots,
    )


def _parameters(circuit: QuantumCircuit, inputs: Any, weights: Any) -> tuple[list[str], dict[str, Tensor]]:
    """Return the names of the inputs, and the value of each weight."""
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
    _check_names(circuit, [*features, *(name for name, _ in pairs)])
    return features, {name: torch.tensor(value, dtype=torch.float64) for name, value in pairs}


def _circuit_source(circuit: QuantumCircuit, inputs: Any, weights: Any, observables: Any) -> Source:
    features, values = _parameters(circuit, inputs, weights)
    if not (chosen := observables is not None):
        on_each = z_on_each(circuit.num_qubits)  # routing moves qubits, and the default follows them
        observables = [on_each[q] for q in circuit.layout.final_index_layout()] if circuit.layout else on_each
    elif isinstance(observables, str | SparsePauliOp) or not isinstance(observables, Iterable):
        observables = [observables]
    if not (observables := list(observables)):
        raise InputError(
            "observables is empty. Give one or more, or leave it out to measure Z on each qubit."
        )
    network = Network(circuit, [*features, *values], observables)
    return Source(
        "QuantumCircuit",
        traced=lambda x, tracer: network.run(one_row(x, len(features)), list(values.values()), tracer),
        exact=lambda x: network.run_exactly(one_row(x, len(features)), list(values.values())),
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
        self._cls, self._qnn_of = TorchConnector, cache(lambda connector: read_qnn(connector.neural_network))

    @contextmanager
    def traced(self, tracer: Tracer | None) -> Iterator[None]:
        def forward(_: Any, connector: Any, input_data: Tensor | None = None) -> Tensor:
            x = connector.weight.new_zeros(0) if input_data is None else input_data
            qnn, rows = self._qnn_of(connector), torch.atleast_2d(x).flatten(0, -2)
            self.shots = min(filter(None, (self.shots, qnn.shots)), default=None)
            if tracer is None:
                output = qnn.run_exactly(rows, connector.weight)
            else:
                output = qnn.run(rows, connector.weight, tracer)
            return output.reshape(*x.shape[:-1], *connector.neural_network.output_shape)

        # A module may also call a network with no connector.
        with refusing_remote(), patched(self._cls, "forward", forward):
            yield

    def exact(self) -> AbstractContextManager[None]:
        return self.traced(None)

    def follows_input_type(self, part: nn.Module) -> bool:
        return False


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
