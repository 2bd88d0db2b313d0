"""PennyLane's operations as our circuits. Every angle becomes a slot, so circuits are cached by structure."""

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from bulwarq.arguments.extras import needs_extra
from bulwarq.circuits import GATES, Circuit, Operation, Slot
from bulwarq.convert.to_pennylane import PENNYLANE_NAMES

with needs_extra("pennylane"):
    import pennylane as qml

_GATES = {theirs: ours for ours, theirs in PENNYLANE_NAMES.items()}

# Templates that hand each number to a gate unchanged, with the dimensions of one sample's array.
_TEMPLATES = {qml.AngleEmbedding: 1, qml.BasicEntanglerLayers: 2, qml.StronglyEntanglingLayers: 3}
_TEMPLATE_PARTS = (qml.RX, qml.RY, qml.RZ, qml.PhaseShift, qml.CNOT, qml.CZ, qml.SWAP)


def is_native(operation: Any) -> bool:
    """Say whether `read_operations` takes this operation whole."""
    if type(operation) in _TEMPLATES:
        parts = [part for name, part in operation.hyperparameters.items() if name != "ranges"]
        return all(part in _TEMPLATE_PARTS for part in parts)
    return operation.name in _GATES and type(operation).__module__.startswith("pennylane.")


def read_operations(
    operations: Sequence[Any], wires: Sequence[Hashable]
) -> tuple[Circuit, list[tuple[Any, int]]]:
    """Return the circuit of native operations, qubit q being `wires[q]`, and what fills its slots.

    That is a list of arrays in slot order, each with its number of dimensions when it is not a batch.
    """
    structure: list[tuple[Any, Any]] = []
    arrays = []
    for operation in operations:
        ndim = _TEMPLATES.get(type(operation), 0)
        arrays += [(array, ndim) for array in operation.data]
        if ndim:
            shape = tuple(np.shape(operation.data[0])[-ndim:])
            kind = (type(operation), shape, tuple(operation.hyperparameters.items()))
        else:
            kind = operation.name
        structure.append((kind, operation.wires.labels))
    return _circuit(tuple(structure), tuple(wires)), arrays


@lru_cache(maxsize=256)
def _circuit(structure: tuple[Any, ...], wires: tuple[Hashable, ...]) -> Circuit:
    qubits = {wire: qubit for qubit, wire in enumerate(wires)}
    counter = itertools.count()
    operations = [
        Operation(_GATES[name], tuple(qubits[wire] for wire in on), tuple(Slot(int(s)) for s in slots))
        for kind, labels in structure
        for name, on, slots in _gates(kind, labels, counter)
    ]
    return Circuit(len(wires), operations)


def _gates(kind: Any, wires: tuple[Hashable, ...], counter: Iterator[int]) -> list[tuple[str, Any, Any]]:
    if isinstance(kind, str):
        return [(kind, wires, list(itertools.islice(counter, GATES[_GATES[kind]].n_angles)))]
    # PennyLane lays the template out itself, with slot numbers in place of angles.
    template, shape, options = kind
    slots = np.fromiter(counter, float, math.prod(shape)).reshape(shape)
    with qml.QueuingManager.stop_recording():
        gates = template.compute_decomposition(slots, wires=qml.wires.Wires(wires), **dict(options))
    return [(gate.name, gate.wires, gate.data) for gate in gates]
