"""Noisy simulation on the CPU, with sparse transfer matrices and one sample per SIMD lane.

A channel cannot be undone, so the reverse run first goes forward again and keeps the state at each link.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from bulwarq.engine.compilation import CHECKSUM, compiled, entry_point, inlined
from bulwarq.engine.lanes import VECTOR_BYTES, fetch_and_increment, lane_count, load, pointer, splat, store
from bulwarq.engine.openmp import on_threads
from bulwarq.engine.sweeps import cos_and_sin
from bulwarq.engine.transfers import clear, lanes_to_samples, samples_to_lanes
from bulwarq.engine.workers import count_threads, launch
from bulwarq.engine.workspace import as_matrix, scratch_memory, tiles_for

_TAPE_BYTES = 2**29  # for all threads together
_SPARE_ROWS = VECTOR_BYTES  # for the cosine and sine, and for transposing at the end of each part


class Sparse(NamedTuple):
    """Every link's non-zero entries. An entry's value is its coefficients times its phase's harmonics."""

    links: Any  # phase or -1, end of its entries, and the mask of its qubits' digits
    places: Any  # each entry's row and column, as offsets into the components
    coefficients: Any
    size: int  # components


def sparse(n_qubits: int, links: Iterable[tuple[tuple[int, ...], int | None, Tensor]]) -> Sparse:
    """Tabulate links, each its qubits, its phase, and its harmonics [d * d, 5] or constant matrix [d, d]."""
    table, places, coefficients, end = [], [], [], 0
    for qubits, phase, matrix in links:
        offsets = np.zeros(1, np.int64)
        for qubit in qubits:
            offsets = np.add.outer(offsets, np.arange(4) << 2 * (n_qubits - 1 - qubit)).ravel()
        entries = (F.pad(matrix.reshape(-1, 1), (0, 4)) if phase is None else matrix).numpy()
        (kept,) = np.nonzero(abs(entries).max(1) > 1e-15)
        places.append(offsets[np.stack(np.divmod(kept, len(offsets)), 1)])
        coefficients.append(entries[kept])
        table.append((-1 if phase is None else phase, end := end + len(kept), offsets[-1]))
    return Sparse(np.array(table), np.concatenate(places), np.concatenate(coefficients), 4**n_qubits)


def can_reverse(plan: Sparse) -> bool:
    """Say whether one thread's states fit in the memory set aside for them."""
    return _tape_rows(plan, reverse=True) * VECTOR_BYTES <= _TAPE_BYTES


def forward(plan: Sparse, phases: Tensor, start: Tensor, picks: list[int]) -> Tensor:
    """Return the picked components after every link, from phases [B, phases] and components [B or 1, 4^n]."""
    values, nothing = phases.new_empty(len(phases), len(picks)), phases.new_empty(0, 0)
    _run(plan, picks, phases, start, nothing, values, nothing)
    return values


def reverse(
    plan: Sparse, phases: Tensor, start: Tensor, picks: list[int], cotangents: Tensor, for_start: bool
) -> tuple[Tensor, Tensor | None]:
    """Return the gradients of the phases and, if asked, of each row's start."""
    by_phases, by_start = phases.new_empty(phases.shape), phases.new_empty(len(phases) * for_start, plan.size)
    _run(plan, picks, phases, start, cotangents, by_phases, by_start)
    return by_phases, by_start if for_start else None


def _tape_rows(plan: Sparse, *, reverse: bool) -> int:
    return (len(plan.links) + 3 if reverse else 2) * plan.size


def _run(plan: Sparse, picks: list[int], *tensors: Tensor) -> None:
    matrices = tuple(map(as_matrix, tensors))
    phases, _, cotangents, _, _ = matrices
    n_tiles, tape = tiles_for(len(phases), phases.itemsize), _tape_rows(plan, reverse=len(cotangents) > 0)
    cost = n_tiles * len(plan.links) * plan.size * (3 if len(cotangents) else 1)
    n_threads = count_threads(min(n_tiles, _TAPE_BYTES // (tape * VECTOR_BYTES)), cost, kind=cost)
    size = (tape + phases.shape[1] + len(picks) + _SPARE_ROWS) * VECTOR_BYTES
    memory = scratch_memory(n_threads * size, phases.dtype)[: n_threads * size // phases.itemsize].reshape(
        n_threads, -1
    )
    launch(_evolve, (plan, np.array(picks), matrices, memory, np.zeros(2, np.int64)), n_threads, cost)


def _build(checksum: int) -> Any:
    @entry_point
    def evolve(
        plan: Sparse, picks: Any, matrices: Any, memory: Any, counters: Any, n_threads: int, parallel: int
    ) -> None:
        _ = checksum
        on_threads(parallel, n_threads, _run_thread, (plan, picks, matrices, memory, counters))

    return evolve


_evolve = _build(CHECKSUM)


@compiled
def _run_thread(plan: Sparse, picks: Any, matrices: Any, memory: Any, counters: Any) -> None:
    phases, start, cotangents, out, by_start = matrices
    trig = pointer(memory[fetch_and_increment(pointer(counters, 1))], 0)
    width, n_links, backward = lane_count(trig), len(plan.links), len(cotangents) > 0
    angles = pointer(trig, 2 * width)  # in reverse, each is overwritten by its gradient
    picked = pointer(angles, (phases.shape[1] + width) * width)
    tape, step = pointer(picked, (len(picks) + width) * width), plan.size * width
    cycle = -1 if backward else 1  # a mask: going forward only, two states alternate
    while True:
        first = fetch_and_increment(pointer(counters, 0)) * width
        if first >= len(phases):
            return
        samples_to_lanes(phases, first, angles, 1)
        if len(start) == 1:
            for row in range(plan.size):
                store(tape, row, start[0, row])
        else:
            samples_to_lanes(start, first, tape, 1)
        for link in range(n_links):
            before, after = pointer(tape, (link & cycle) * step), pointer(tape, (link + 1 & cycle) * step)
            _apply(plan, link, angles, trig, before, after, before, False)
        if not backward:
            for place in range(len(picks)):
                store(picked, place, load(pointer(tape, (n_links & 1) * step), picks[place]))
            lanes_to_samples(out, first, picked, 1)
            continue
        adjoint, spare = pointer(tape, n_links * step), pointer(tape, (n_links + 1) * step)
        samples_to_lanes(cotangents, first, picked, 1)
        clear(adjoint, 0, plan.size)
        for place in range(len(picks)):
            store(adjoint, picks[place], load(adjoint, picks[place]) + load(picked, place))
        for link in range(n_links - 1, -1, -1):
            _apply(plan, link, angles, trig, adjoint, spare, pointer(tape, link * step), True)
            adjoint, spare = spare, adjoint
        lanes_to_samples(out, first, angles, 1)
        if len(by_start):
            lanes_to_samples(by_start, first, adjoint, 1)


@inlined
def _apply(
    plan: Sparse, link: int, angles: Any, trig: Any, source: Any, sink: Any, state: Any, backward: bool
) -> None:
    """Multiply by a link's matrix, or `backward` by its transpose while finding the gradient at `state`."""
    phase, digits = plan.links[link, 0], plan.links[link, 2]
    cos_and_sin(trig, 0, load(angles, phase) if phase >= 0 else splat(trig, 0.0))
    cos, sin, gradient = load(trig, 0), load(trig, 1), splat(trig, 0.0)
    cos_2, sin_2 = cos * cos - sin * sin, 2 * sin * cos
    clear(sink, 0, plan.size)
    for entry in range(plan.links[link - 1, 1] if link else 0, plan.links[link, 1]):
        c = pointer(plan.coefficients, 5 * entry)
        value = c[0] + c[1] * cos + c[2] * sin + c[3] * cos_2 + c[4] * sin_2
        row, column, base, overlap = plan.places[entry, 0], plan.places[entry, 1], 0, splat(trig, 0.0)
        row, column = (column, row) if backward else (row, column)
        while base < plan.size:  # over the other qubits' digits
            term = load(source, base + column)
            store(sink, base + row, load(sink, base + row) + value * term)
            if backward:
                overlap = overlap + term * load(state, base + row)
            base = (base | digits) + 1 & ~digits
        gradient = gradient + overlap * (c[2] * cos - c[1] * sin + 2 * (c[4] * cos_2 - c[3] * sin_2))
    if backward and phase >= 0:
        store(angles, phase, gradient)
