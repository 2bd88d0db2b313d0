"""Running a PennyLane tape on a backend, in torch. The device and the importer share this."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from bulwarq.arguments.extras import needs_extra
from bulwarq.backends import Backend
from bulwarq.circuits import Circuit
from bulwarq.convert.from_pennylane import read_operations
from bulwarq.errors import InputError

with needs_extra("pennylane"):
    import pennylane as qml


@dataclass(frozen=True)
class CircuitCall:
    """A tape's operations as a backend takes them. There is one row unless the tape is `batched`."""

    circuit: Circuit
    wires: tuple[Hashable, ...]
    angles: Tensor
    start: Tensor | None
    phases: list[Tensor]  # of GlobalPhase operations, which only the state shows
    batched: bool


def wire_order(used: Sequence[Hashable]) -> tuple[Hashable, ...]:
    """Order the wires of a device that has none of its own: by number, or else by first use."""
    return tuple(sorted(used)) if all(isinstance(wire, int) for wire in used) else tuple(used)  # type: ignore[type-var]


def read_tape(tape: Any, wires: tuple[Hashable, ...], dtype: torch.dtype) -> CircuitCall:
    """Gather a decomposed tape's angles and start state, keeping their torch graph."""
    gates, phases, start = [], [], None
    for operation in tape.operations:
        if isinstance(operation, qml.StatePrep):
            start = _start(operation, wires, dtype)
        elif isinstance(operation, qml.GlobalPhase):
            phases.append(_tensor(operation.data[0], dtype))
        else:
            gates.append(operation)
    circuit, arrays = read_operations(gates, wires)
    tensors = [(_tensor(array, dtype), ndim) for array, ndim in arrays]
    others = [(phase, 0) for phase in phases] + ([] if start is None else [(start, 1)])
    sizes = {len(tensor) for tensor, ndim in tensors + others if tensor.ndim > ndim}
    if len(sizes) > 1:
        raise InputError(f"The circuit's operations have batches of different sizes: {sorted(sizes)}.")
    n_rows = max(sizes, default=1)
    if tensors and not any(tensor.ndim for tensor, _ in tensors):
        angles = torch.stack([tensor for tensor, _ in tensors]).expand(n_rows, -1)
    else:
        blocks = [_block(tensor, ndim, n_rows) for tensor, ndim in tensors] or [torch.empty(n_rows, 0)]
        angles = blocks[0] if len(blocks) == 1 else torch.cat(blocks, 1)
    start = None if start is None else _block(start, 1, n_rows)
    return CircuitCall(circuit, wires, angles.to(dtype), start, phases, batched=bool(sizes))


def pauli_sums(call: CircuitCall, sentences: Sequence[Any], backend: Backend) -> list[Tensor]:
    """Return the expectation of each of PennyLane's Pauli sentences, from one run of the circuit."""
    words = list(dict.fromkeys(word for sentence in sentences for word in sentence))
    observables = ["".join(word.get(wire, "I") for wire in call.wires) for word in words]
    values = backend.expectations(
        call.circuit, call.angles, observables or ["I" * len(call.wires)], state=call.start
    )
    values = values if call.batched else values[0]
    if len(words) == len(sentences) and all(_is_one_word(sentence) for sentence in sentences):
        return list(values.unbind(-1))
    columns = {word: column for column, word in enumerate(words)}
    return [values[..., [columns[word] for word in s]] @ _coefficients(s, values) for s in sentences]


def _is_one_word(sentence: Any) -> bool:
    return len(sentence) == 1 and all(isinstance(c, int | float) and c == 1 for c in sentence.values())


def _coefficients(sentence: Any, like: Tensor) -> Tensor:
    tensors = [_tensor(coefficient, like.dtype).to(like.device) for coefficient in sentence.values()]
    return torch.stack(tensors) if tensors else like.new_zeros(0)


def _tensor(array: Any, dtype: torch.dtype) -> Tensor:
    """Return real numbers. Decompositions and products of Paulis leave them with a zero imaginary part."""
    if not isinstance(array, Tensor):
        return torch.tensor(np.asarray(array).real, dtype=dtype)
    return array.real.to(dtype) if array.is_complex() else array.to(dtype)


def _block(tensor: Tensor, ndim: int, n_rows: int) -> Tensor:
    if tensor.ndim > ndim:
        return tensor.flatten(1) if ndim else tensor[:, None]
    return tensor.reshape(1, -1) if n_rows == 1 else tensor.reshape(1, -1).expand(n_rows, -1)


def _start(operation: Any, wires: tuple[Hashable, ...], dtype: torch.dtype) -> Tensor:
    """Return the prepared amplitudes on all the wires, the others being in |0>."""
    state = operation.data[0].toarray()[0] if operation.is_sparse else operation.data[0]
    state = state if isinstance(state, Tensor) else torch.tensor(np.asarray(state))
    state = state.to(dtype.to_complex() if state.is_complex() else dtype)
    order = [*operation.wires, *(wire for wire in wires if wire not in operation.wires)]
    batch = state.shape[:-1]
    padded = F.pad(state[..., None], (0, 2 ** (len(wires) - len(operation.wires)) - 1))
    axes = [*range(len(batch)), *(len(batch) + order.index(wire) for wire in wires)]
    return padded.reshape(*batch, *[2] * len(wires)).permute(axes).reshape(*batch, 2 ** len(wires))
