"""Layered circuits: strongly entangling layers, and the 19 circuits of Sim, Johnson and Aspuru-Guzik.

Sources: arXiv:1804.00633 and arXiv:1905.10876. The second paper draws four qubits; the patterns below
extend it to any number, and libraries differ on `_back` when that number is not four.
"""

import itertools
from collections.abc import Callable, Iterable

from bulwarq.circuits.circuit import Circuit, Operation, Slot
from bulwarq.circuits.gates import GATES
from bulwarq.errors import InputError, LimitError

MAX_QUBITS, MAX_GATES = 256, 200_000

Ansatz = int | str
_Places = list[tuple[int, ...]]
_Layer = list[tuple[str, Callable[[int], _Places]]]


def _each(n: int) -> _Places:
    return [(q,) for q in range(n)]


def _inner(n: int) -> _Places:
    return _each(n)[1:-1]


def _chain(n: int) -> _Places:
    return [(q, q - 1) for q in range(n - 1, 0, -1)]


def _even(n: int) -> _Places:
    return [(q, q - 1) for q in range(1, n, 2)]


def _odd(n: int) -> _Places:
    return [(q, q - 1) for q in range(2, n, 2)]


def _all(n: int) -> _Places:
    return list(itertools.permutations(range(n - 1, -1, -1), 2))


def _ends(n: int) -> _Places:
    return [(n - 1, 0)]


def _ring(n: int) -> _Places:
    return [(q, (q + 1) % n) for q in range(n - 1, -1, -1)]


def _back(n: int) -> _Places:
    return [(q, (q - 1) % n) for q in (n - 1, *range(n - 1))]


_XZ: _Layer = [("RX", _each), ("RZ", _each)]
_Y: _Layer = [("RY", _each)]
_YZ: _Layer = [("RY", _each), ("RZ", _each)]
_INNER_YZ: _Layer = [("RY", _inner), ("RZ", _inner)]

_LAYERS: dict[Ansatz, _Layer] = {
    1: _XZ,
    2: [*_XZ, ("CNOT", _chain)],
    3: [*_XZ, ("CRZ", _chain)],
    4: [*_XZ, ("CRX", _chain)],
    5: [*_XZ, ("CRZ", _all), *_XZ],
    6: [*_XZ, ("CRX", _all), *_XZ],
    7: [*_XZ, ("CRZ", _even), *_XZ, ("CRZ", _odd)],
    8: [*_XZ, ("CRX", _even), *_XZ, ("CRX", _odd)],
    9: [("H", _each), ("CZ", _chain), ("RX", _each)],
    10: [("CZ", _chain), ("CZ", _ends), *_Y],
    11: [*_YZ, ("CNOT", _even), *_INNER_YZ, ("CNOT", _odd)],
    12: [*_YZ, ("CZ", _even), *_INNER_YZ, ("CZ", _odd)],
    13: [*_Y, ("CRZ", _ring), *_Y, ("CRZ", _back)],
    14: [*_Y, ("CRX", _ring), *_Y, ("CRX", _back)],
    15: [*_Y, ("CNOT", _ring), *_Y, ("CNOT", _back)],
    16: [*_XZ, ("CRZ", _even), ("CRZ", _odd)],
    17: [*_XZ, ("CRX", _even), ("CRX", _odd)],
    18: [*_XZ, ("CRZ", _ring)],
    19: [*_XZ, ("CRX", _ring)],
}
_OPENINGS: dict[Ansatz, _Layer] = {10: _Y}

ANSATZES: tuple[Ansatz, ...] = ("strongly-entangling", *_LAYERS)


def strongly_entangling(n_qubits: int, n_layers: int) -> Circuit:
    """Rot on every qubit, then a ring of CNOTs whose reach grows with the layer.

    Slots are in (layer, qubit, 3) order, as in PennyLane's `StronglyEntanglingLayers`.
    """
    gates: list[tuple[str, tuple[int, ...]]] = []
    for layer in _layers(n_qubits, n_layers, lambda: 2 * n_qubits):
        gates += [("Rot", place) for place in _each(n_qubits)]
        if n_qubits > 1:
            reach = layer % (n_qubits - 1) + 1
            gates += [("CNOT", (q, (q + reach) % n_qubits)) for q in range(n_qubits)]
    return _with_own_slots(n_qubits, gates)


def ansatz(name: Ansatz, n_qubits: int, n_layers: int) -> Circuit:
    """Return "strongly-entangling" layers or circuit 1 to 19, with a slot for every angle."""
    if name not in ANSATZES:
        raise InputError(f"There is no ansatz {name!r}. Choose 'strongly-entangling' or a number, 1 to 19.")
    if name not in _LAYERS:
        return strongly_entangling(n_qubits, n_layers)
    layers = _layers(n_qubits, n_layers, lambda: sum(len(pattern(n_qubits)) for _, pattern in _LAYERS[name]))
    steps = _OPENINGS.get(name, []) + _LAYERS[name] * len(layers)
    gates = [(gate, place) for gate, pattern in steps for place in pattern(n_qubits)]
    return _with_own_slots(n_qubits, [(gate, place) for gate, place in gates if len(place) <= n_qubits])


def _layers(n_qubits: int, n_layers: int, gates_per_layer: Callable[[], int]) -> range:
    if n_layers < 1:
        raise InputError(f"A circuit has at least one layer, not {n_layers}.")
    if n_qubits > MAX_QUBITS or n_layers * gates_per_layer() > MAX_GATES:
        raise LimitError(
            f"{n_layers} layers on {n_qubits} qubits are past the limit of {MAX_QUBITS} qubits and "
            f"{MAX_GATES:,} gates. Use fewer."
        )
    return range(n_layers)


def _with_own_slots(n_qubits: int, gates: Iterable[tuple[str, tuple[int, ...]]]) -> Circuit:
    slots = map(Slot, itertools.count())
    return Circuit(
        n_qubits,
        [
            Operation(gate, place, tuple(itertools.islice(slots, GATES[gate].n_angles)))
            for gate, place in gates
        ],
    )
