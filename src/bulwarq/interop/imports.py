"""The three importers. Each gives a trainable model on our engine, checked against its source."""

from collections.abc import Mapping, Sequence
from typing import Any

from bulwarq.arguments.tensors import ArrayLike
from bulwarq.data import Dataset
from bulwarq.interop.sources import Bounds, import_source
from bulwarq.models.imported import Imported
from bulwarq.output.files import PathLike


def from_pennylane(
    module: Any,
    example: ArrayLike | Dataset,
    *,
    weights: Mapping[str, ArrayLike] | None = None,
    bounds: Bounds = None,
    class_names: Sequence[str] | None = None,
) -> Imported:
    """Import a `TorchLayer`, a torch module that calls QNodes, a QNode, or a function that calls QNodes.

    `example` is a batch of inputs, one input, or a data set, which also lends its bounds and names.
    `weights` gives a function's other arguments by name, and they become the model's weights.
    The source is run in eval mode, one sample at a time, and left as it was found.
    """
    from bulwarq.interop.pennylane.source import pennylane_source

    return import_source(pennylane_source(module, weights), example, bounds, class_names)


def from_qiskit(
    circuit: Any,
    example: ArrayLike | Dataset | None = None,
    *,
    inputs: Sequence[Any] | None = None,
    weights: Mapping[Any, ArrayLike] | ArrayLike | None = None,
    observables: Sequence[Any] | None = None,
    bounds: Bounds = None,
    class_names: Sequence[str] | None = None,
) -> Imported:
    """Import a `QuantumCircuit`, an `EstimatorQNN`, a `TorchConnector` or a torch module that holds one.

    `inputs` lists the parameters that are features, in order, and `weights` gives every other one a
    value. Both take parameters or their names. An observable is one of Qiskit's operators, or a plain
    string with qubit 0 on the left. The default is Z on each qubit. Only a module needs an `example`.
    """
    from bulwarq.interop.qiskit.source import qiskit_source

    source = qiskit_source(circuit, inputs, weights, observables)
    return import_source(source, example, bounds, class_names)


def from_qasm(
    path: PathLike,
    example: ArrayLike | Dataset | None = None,
    *,
    inputs: Sequence[str] | None = None,
    weights: Mapping[str, float] | None = None,
    observables: Sequence[Any] | None = None,
    bounds: Bounds = None,
    class_names: Sequence[str] | None = None,
) -> Imported:
    """Import an OpenQASM 2 or 3 file. The other arguments are those of `from_qiskit`."""
    from bulwarq.convert.qasm import read_qasm

    return from_qiskit(
        read_qasm(path),
        example,
        inputs=inputs,
        weights=weights,
        observables=observables,
        bounds=bounds,
        class_names=class_names,
    )
