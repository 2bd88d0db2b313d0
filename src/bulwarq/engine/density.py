"""Noisy simulation, in plain torch on any device. `density_kernel` takes over where it can.

A density matrix is held as its 4^n Pauli expectations. They are real, every gate and channel is a real
matrix on them (its Pauli transfer matrix), and an observable is read by indexing. Rows of the batch lie
along the last axis, so each step is a few passes over contiguous memory.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache, partial, reduce
from importlib import import_module
from itertools import product
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bulwarq.arguments.tensors import is_tracked, unit_states
from bulwarq.circuits import Circuit, Slot
from bulwarq.circuits.gates import matrix_of
from bulwarq.engine.adjoint import is_transformed, needs_plain_torch, plain_gradients
from bulwarq.engine.memory import check_memory
from bulwarq.engine.portable import apply
from bulwarq.torch_internals import plain_tensors

Matrix = NDArray[np.float64]

_CHUNK_VALUES = 2**18  # components in flight, few enough to stay in cache
_GRAPH_VALUES = 2**27  # components that autograd may keep; beyond this it computes them again
_COMPILED_QUBITS = 8  # beyond it, a lane for each of many rows takes too much memory
_COMPILED_ROWS = 64  # enough to keep lanes and threads busy
_DIGITS = str.maketrans("IXYZ", "0123")


class Channels(Protocol):
    """Noise as Pauli transfer matrices. Plans are cached by it, so it must be hashable."""

    def __hash__(self) -> int: ...

    def at_start(self, qubit: int) -> Matrix | None: ...

    def after_gate(self, qubits: tuple[int, ...]) -> Matrix: ...

    def at_readout(self, qubit: int) -> Matrix: ...


class _Chain(NamedTuple):
    """Consecutive matrices on the same qubits. Each link is a constant, or the harmonics of a phase."""

    qubits: tuple[int, ...]
    links: list[tuple[int | None, Tensor]]


@dataclass(frozen=True)
class _Plan:
    n_qubits: int
    chains: list[_Chain]
    slots: list[int]  # phase k is rates[k] times slot slots[k]
    rates: Tensor

    @cached_property
    def sparse(self) -> Any:
        links = ((qubits, *link) for qubits, chain in self.chains for link in chain)
        return _kernel().sparse(self.n_qubits, links)


def _kernel() -> Any:
    return import_module("bulwarq.engine.density_kernel")  # it loads Numba


def expectations(
    circuit: Circuit, angles: Tensor, observables: Sequence[str], start: Tensor | None, noise: Channels
) -> Tensor:
    """Return the expectation of each Pauli string as it is read out, [B, observables]."""
    plan, size = _plan(circuit, noise, angles.dtype, angles.device), 4**circuit.n_qubits
    inputs = [angles] if start is None else [angles, start]
    tracked = is_tracked(angles, start)
    compiled = angles.is_cpu and circuit.n_qubits <= _COMPILED_QUBITS and not any(map(is_transformed, inputs))
    compiled = compiled and (not tracked or _kernel().can_reverse(plan.sparse))
    n_kept = tracked * (start is not None if compiled else len(plan.chains))  # states per row
    chunk = max(1, min(_CHUNK_VALUES // size, _GRAPH_VALUES // (size * n_kept or 1)))
    check_memory(circuit.n_qubits, chunk * (n_kept // 2 + 3) << circuit.n_qubits, angles)
    if compiled:
        chunk = max(1, len(angles)) if start is None else max(chunk, _COMPILED_ROWS)
    start = None if start is None else unit_states(start, angles)
    picks = [int(letters.translate(_DIGITS), 4) for letters in observables]

    def evolve(angles: Tensor, start: Tensor | None) -> Tensor:
        phases, state = angles[:, plan.slots] * plan.rates, _components(plan.n_qubits, angles, start)
        if compiled:
            return _Compiled.apply(plan, phases, state, picks)  # type: ignore[no-any-return, no-untyped-call]
        return _evolve(plan, picks, phases, state)

    run = evolve
    if len(angles) * size * n_kept > _GRAPH_VALUES:
        from torch.utils.checkpoint import checkpoint  # in older torch it loads SymPy

        run = partial(checkpoint, evolve, use_reentrant=False)
    chunks = (slice(first, first + chunk) for first in range(0, len(angles), chunk))
    parts = [run(angles[rows], None if start is None else start[rows]) for rows in chunks]
    return torch.cat(parts) if parts else angles.sum(1, keepdim=True).expand(0, len(picks))


class _Compiled(torch.autograd.Function):
    """`_evolve` by the compiled kernel."""

    @staticmethod
    def forward(ctx: Any, plan: _Plan, phases: Tensor, state: Tensor, picks: list[int]) -> Tensor:
        ctx.plan, ctx.picks = plan, picks
        ctx.save_for_backward(phases, state)
        return _kernel().forward(plan.sparse, phases, state, picks)  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        plan, picks, (phases, state) = ctx.plan, ctx.picks, ctx.saved_tensors
        if needs_plain_torch(cotangent):
            return None, *plain_gradients(partial(_evolve, plan, picks), (phases, state), cotangent), None
        gradients = _kernel().reverse(plan.sparse, phases, state, picks, cotangent, ctx.needs_input_grad[2])
        return None, *gradients, None


def _evolve(plan: _Plan, picks: list[int], phases: Tensor, start: Tensor) -> Tensor:
    n_rows, shape, order = len(phases), [4] * plan.n_qubits, list(range(plan.n_qubits))
    cos, sin, state = phases.T.cos(), phases.T.sin(), start.T.expand(-1, n_rows).contiguous()
    harmonics = torch.stack(
        [torch.ones_like(cos), cos, sin, cos * cos - sin * sin, 2 * sin * cos], 1
    ).unbind()
    for qubits, links in plan.chains:
        size = 4 ** len(qubits)
        matrices = [m if k is None else (m @ harmonics[k]).view(size, size, n_rows) for k, m in links]
        moved = [*qubits, *(qubit for qubit in order if qubit not in qubits)]
        state = state.view(*shape, n_rows).permute(*map(order.index, moved), -1).reshape(size, -1, n_rows)
        state, order = _multiply(reduce(lambda done, m: _multiply(m, done), matrices), state), moved
    state = state.view(*shape, n_rows).permute(*map(order.index, range(plan.n_qubits)), -1)
    return state.reshape(-1, n_rows)[picks].T


def _multiply(matrix: Tensor, columns: Tensor) -> Tensor:
    """Return matrix @ columns for columns [d, k, B] and a matrix [d, d], or one per row, [d, d, B]."""
    if matrix.ndim == 2:
        return (matrix @ columns.flatten(1)).view(columns.shape)
    (weight, row), *rest = zip(matrix.unsqueeze(2).unbind(1), columns.unbind(), strict=True)
    total = weight * row
    for weight, row in rest:
        total.addcmul_(weight, row)
    return total.contiguous()


def _components(n_qubits: int, angles: Tensor, start: Tensor | None) -> Tensor:
    """Return the Pauli expectations of the start state, [B, 4^n], or [1, 4^n] for |0>."""
    if start is None:
        return reduce(torch.kron, [angles.new_tensor([[1, 0, 0, 1]])] * n_qubits)
    # A density matrix is a state on 2n qubits: those of its row index, then those of its column index.
    state = (start.conj()[:, :, None] * start[:, None, :]).flatten(1)
    traces = torch.tensor(_paulis(1).reshape(4, 4)).to(state)
    for qubit in range(n_qubits):
        state = apply(traces, state, [qubit, n_qubits + qubit])
    paired = [1 + qubit + half for qubit in range(n_qubits) for half in (0, n_qubits)]
    return state.real.reshape(-1, *[2] * len(paired)).permute(0, *paired).flatten(1)


@lru_cache(maxsize=64)
def _plan(circuit: Circuit, noise: Channels, dtype: torch.dtype, device: torch.device) -> _Plan:
    """Fuse the gates and channels between two-qubit gates, and fold every constant into a neighbour."""
    chains: list[tuple[tuple[int, ...], list[tuple[int | None, Matrix]]]] = []
    latest: dict[int, int] = {}  # the chain that last touched each qubit
    slots: list[int] = []
    rates: list[float] = []

    def add(qubits: tuple[int, ...], phase: int | None, matrix: Matrix) -> None:
        places = {latest.get(qubit, -1) for qubit in qubits}
        if len(places) > 1 or (place := places.pop()) < 0 or chains[place][0] != qubits:
            latest.update(dict.fromkeys(qubits, len(chains)))
            chains.append((qubits, [(phase, matrix)]))
            return
        links = chains[place][1]
        before, previous = links[-1]
        if before is None or phase is None:
            links[-1] = (phase if before is None else before, matrix @ previous)
        else:
            links.append((phase, matrix))

    for qubit in range(circuit.n_qubits):
        if (errors := noise.at_start(qubit)) is not None:
            add((qubit,), None, errors)
    for operation in circuit.operations:
        for factor, qubits, angle in operation.factors():
            harmonics = _harmonics(factor.generator)
            if isinstance(angle, Slot):
                add(qubits, len(slots), harmonics)
                slots.append(angle.index)
                rates.append(factor.rate)
            else:
                a = factor.rate * angle
                weights = [1, np.cos(a), np.sin(a), np.cos(2 * a), np.sin(2 * a)]
                add(qubits, None, np.tensordot(weights, harmonics, 1))
        add(operation.qubits, None, noise.after_gate(operation.qubits))
    for qubit in range(circuit.n_qubits):
        add((qubit,), None, noise.at_readout(qubit))

    def tensor(values: object) -> Tensor:
        with plain_tensors():
            return torch.tensor(values, dtype=dtype, device=device)

    converted = [
        _Chain(qubits, [(k, tensor(m if k is None else m.reshape(5, -1).T.copy())) for k, m in links])
        for qubits, links in chains
    ]
    return _Plan(circuit.n_qubits, converted, slots, tensor(rates))


@cache
def _harmonics(generator: str) -> Matrix:
    """Return the transfer matrix of exp(-i a G) as its terms in 1, cos a, sin a, cos 2a and sin 2a."""
    g, paulis = matrix_of(generator), _paulis(len(generator))
    projectors = {1: (g @ g + g) / 2, -1: (g @ g - g) / 2, 0: np.eye(len(g)) - g @ g}
    terms = np.zeros((5, len(paulis), len(paulis)), complex)  # of exp(-i k a), for k from -2 to 2
    for (left, p), (right, q) in product(projectors.items(), repeat=2):
        terms[left - right] += np.einsum("iab,jba->ij", paulis, p @ paulis @ q) / len(g)
    return np.stack([terms[0].real, *(2 * part for k in (1, 2) for part in (terms[k].real, terms[k].imag))])


@cache
def _paulis(n_qubits: int) -> NDArray[np.complex128]:
    return np.stack([matrix_of("".join(letters)) for letters in product("IXYZ", repeat=n_qubits)])
