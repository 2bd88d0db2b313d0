"""The portable engine: the gate table applied in plain torch, on any device.

It is the fast engine's reference, and it has derivatives of every order.
"""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from bulwarq.arguments.tensors import is_tracked, unit_states
from bulwarq.circuits import Circuit, Operation, Slot
from bulwarq.circuits.gates import matrix_of
from bulwarq.engine.memory import check_memory
from bulwarq.torch_internals import plain_tensors


def states(circuit: Circuit, angles: Tensor, start: Tensor | None, zero_only: bool = False) -> Tensor:
    """Return the final amplitudes, [B, 2^n] or just the first, from angles [B, slots] and a start or |0>."""
    tracked = is_tracked(angles, start)
    check_memory(circuit.n_qubits, len(angles) * (3 + tracked * len(circuit.operations)), angles)
    if start is None:
        state = angles.new_zeros(len(angles), 2**circuit.n_qubits, dtype=angles.dtype.to_complex())
        state[:, 0] = 1
    else:
        state = unit_states(start, angles)
    for operation in circuit.operations:
        state = apply(gate_matrix(operation, angles), state, operation.qubits)
    return state[:, :1] if zero_only else state


def expectations(
    circuit: Circuit, angles: Tensor, observables: Sequence[str], start: Tensor | None
) -> Tensor:
    """Return the expectation of each Pauli string, [B, observables]."""
    state = states(circuit, angles, start)
    return torch.stack([(state.conj() * apply_pauli(p, state)).real.sum(1) for p in observables], 1)


def gate_matrix(operation: Operation, angles: Tensor) -> Tensor:
    """Return the unitary of `operation`: [B, d, d], or [1, d, d] if it has no slot."""
    dtype, device = angles.dtype.to_complex(), angles.device
    matrix = identity = _matrix("I" * len(operation.qubits), dtype, device)
    for factor, _, angle in operation.factors():
        column = angles[:, angle.index] if isinstance(angle, Slot) else angles.new_full((1,), angle)
        phase = factor.rate * column[:, None, None]
        generator = _matrix(factor.generator, dtype, device)
        # Every generator has eigenvalues in {-1, 0, 1}, which closes the exponential's series.
        matrix = (
            identity + (phase.cos() - 1) * (generator @ generator) - 1j * phase.sin() * generator
        ) @ matrix
    return matrix


def apply(matrix: Tensor, state: Tensor, qubits: Sequence[int]) -> Tensor:
    """Multiply `qubits` of each state [B, 2^n] by `matrix`, [d, d] or one per row."""
    rows, size = state.shape
    axes, front = [1 + qubit for qubit in qubits], list(range(1, 1 + len(qubits)))
    moved = state.reshape(rows, *[2] * (size.bit_length() - 1)).movedim(axes, front)
    product = matrix @ moved.reshape(rows, 2 ** len(qubits), size >> len(qubits))
    return product.reshape(moved.shape).movedim(front, axes).reshape(rows, size)


def apply_pauli(letters: str, state: Tensor) -> Tensor:
    """Multiply each state by a Pauli string."""
    for qubit, letter in enumerate(letters):
        if letter != "I":
            state = apply(_matrix(letter, state.dtype, state.device), state, [qubit])
    return state


@cache
def _matrix(letters: str, dtype: torch.dtype, device: torch.device) -> Tensor:
    with plain_tensors():
        return torch.from_numpy(matrix_of(letters)).to(device, dtype)
