"""The quantum convolutional network of Cong, Choi and Lukin (arXiv:1810.03787).

The paper pools by measuring a qubit and rotating its neighbour according to the outcome. A controlled
rotation gives the remaining qubits the same statistics, and needs no measurement in mid-circuit.
"""

import itertools
from collections.abc import Iterator, Sequence

from bulwarq.circuits.circuit import Circuit, Operation, Slot
from bulwarq.circuits.gates import GATES

_Block = Sequence[tuple[str, tuple[int, ...]]]  # gates on the first (0) and second (1) qubit of a pair

_LOCAL: _Block = [("Rot", (0,)), ("Rot", (1,))]
_ANY_UNITARY: _Block = [*_LOCAL, ("RXX", (0, 1)), ("RYY", (0, 1)), ("RZZ", (0, 1)), *_LOCAL]
_POOLING: _Block = [("CRZ", (1, 0)), ("CRY", (1, 0)), ("CRZ", (1, 0))]


def convolutional(n_qubits: int, n_layers: int, n_outputs: int) -> tuple[Circuit, tuple[int, ...]]:
    """Return the circuit, and the `n_outputs` qubits that are left to measure.

    Each level has `n_layers` convolutions, and then pools every second qubit into the one before it. A
    convolution applies one two-qubit unitary to all neighbours in the chain, first the even pairs and then
    the odd ones. The last level has nothing to pool.
    """
    slots, active = map(Slot, itertools.count()), list(range(n_qubits))
    operations: list[Operation] = []
    while True:
        neighbours = list(itertools.pairwise(active))
        for _ in range(n_layers if neighbours else 0):
            operations += _shared(_ANY_UNITARY, neighbours[0::2] + neighbours[1::2], slots)
        if len(active) <= n_outputs:
            return Circuit(n_qubits, operations), tuple(active)
        pooled = neighbours[0::2][: len(active) - n_outputs]
        operations += _shared(_POOLING, pooled, slots)
        active = sorted(set(active) - {control for _, control in pooled})


def _shared(block: _Block, pairs: Sequence[tuple[int, int]], slots: Iterator[Slot]) -> list[Operation]:
    """Apply the block to each pair, with the same new slots."""
    angles = [tuple(itertools.islice(slots, GATES[gate].n_angles)) for gate, _ in block]
    return [
        Operation(gate, tuple(pair[place] for place in places), own)
        for pair in pairs
        for (gate, places), own in zip(block, angles, strict=True)
    ]
