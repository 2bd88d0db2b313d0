"""The compiled kernel: it interprets a plan, tile by tile, so a new circuit never costs a compilation.

A tile is what one state's rows hold: one sample per lane, or one sample spread over the lanes. It goes
through numbered steps. NORM and LOAD read the start, and then each stage runs forward. The midpoint writes
the result or seeds the adjoint. Then each stage runs in reverse, and a last step writes the start's gradient.

Threads claim items from atomic counters. An item is a whole tile, or, for a state so large that the threads
share it, one part of one step.
"""

from typing import Any, NamedTuple

from bulwarq.engine import transfers
from bulwarq.engine.blocks import Tile, is_idle, run_block
from bulwarq.engine.compilation import CHECKSUM, compiled, entry_point, inlined
from bulwarq.engine.lanes import (
    fetch_and_increment,
    lane_count,
    load,
    odd_parity,
    pointer,
    splat,
    sqrt,
    store,
)
from bulwarq.engine.openmp import on_threads
from bulwarq.engine.plan import Tables
from bulwarq.engine.shuffles import signs, total
from bulwarq.engine.sweeps import cos_and_sin

NORM, LOAD, FIRST_STAGE = range(3)
NEXT_CHUNK, DONE, ADDRESSES = 8, 16, 17  # in a thread's row of `places`, after its offsets
NEXT_THREAD, BAD_NORM = range(2)  # in the last row
_NORMS = 1e-20, 1e20  # squared norms that surely neither vanished nor overflowed


class Batch(NamedTuple):
    """Inputs and outputs, as C-ordered real matrices. One that is not needed has no rows.

    Amplitudes are real, or have real and imaginary parts interleaved.
    """

    angles: Any
    start: Any  # or else |0>
    kept: Any  # one row per tile, as a forward run leaves it and a reverse run picks it up
    cotangents: Any  # of the values or the final states; a batch that has them runs in reverse
    sums: Any  # the values, or in reverse the angles' gradients; one row per part, if there are parts
    states: Any  # the final states, or in reverse the start's gradient


class Work(NamedTuple):
    """Which steps a call runs, and how it divides them among the threads."""

    first: int
    last: int
    n_parts: int  # of a tile; if several, the threads share a state
    n_items: int
    chunk: int  # items that a thread claims at once


def _build(checksum: int) -> Any:
    @entry_point
    def run_steps(
        tables: Any, batch: Any, work: Any, memory: Any, places: Any, n_threads: int, parallel: int
    ) -> None:
        """Run every item. The first three arguments are plain tuples, owner types Numba finds faster.

        Row t of `places` has thread t's offsets into `memory`, its counters, and its own integers.
        """
        _ = checksum
        on_threads(
            parallel, n_threads, _run_thread, (Tables(*tables), Batch(*batch), Work(*work), memory, places)
        )

    return run_steps


run_steps = _build(CHECKSUM)


@compiled
def _run_thread(tables: Tables, batch: Batch, work: Work, memory: Any, places: Any) -> None:
    counters = pointer(places[-1], 0)
    thread = fetch_and_increment(pointer(counters, NEXT_THREAD))
    own, n_threads = pointer(places[thread], 0), len(places) - 1
    tile = Tile(
        pointer(memory, own[0]),
        pointer(memory, own[1]),
        pointer(memory, own[2]),
        pointer(memory, own[3]),
        pointer(memory, own[4]),
        pointer(memory, own[5]),
        pointer(memory, own[6]),
        pointer(memory, own[7]),
        pointer(own, ADDRESSES),
    )
    # A thread starts with the same items in every call, which its cache may still hold, then takes others'.
    for offset in range(n_threads):
        owner = (thread + offset) % n_threads
        begin, end = _part_of(work.n_items, owner, n_threads)
        while True:
            first = begin + fetch_and_increment(pointer(places[owner], NEXT_CHUNK)) * work.chunk
            if first >= end:
                break
            for item in range(first, min(first + work.chunk, end)):
                own[DONE] += 1
                if not _run_item(tables, batch, work, tile, item):
                    counters[BAD_NORM] = 1


@inlined
def _run_item(tables: Tables, batch: Batch, work: Work, tile: Tile, item: int) -> bool:
    """Run the steps, and say whether the start could be normalised."""
    width, reverse, by_sample = lane_count(tile.state), len(batch.cotangents) > 0, not tables.lane_bits
    index, part = (item, 0) if work.n_parts == 1 else (0, item)
    sample, midpoint = index * width if by_sample else index, FIRST_STAGE + len(tables.stages)
    first, last = _part_of(1 << tables.row_bits, part, work.n_parts)
    if by_sample:
        transfers.samples_to_lanes(batch.angles, sample, tile.angles, 1)
        transfers.clear(tile.sums, 0, batch.sums.shape[1])
        if reverse and tables.n_observables:
            transfers.samples_to_lanes(batch.cotangents, sample, tile.cotangents, 1)
    prepared = -1, 0
    for step in range(work.first, work.last):
        if step == NORM:
            if len(batch.start) and not by_sample:
                each = 1 if _is_real(tables, batch.start) else 2
                norm = transfers.squares(pointer(batch.start[sample], 0), each * first, each * last)
                store(_norms(tile, work), part, norm)
        elif step == LOAD:
            if not _load_start(tables, batch, work, tile, sample, first, last):
                return False
        elif step == midpoint:
            _run_midpoint(tables, batch, tile, index, sample, first, last)
        elif step == 2 * midpoint - 1:
            _write_state(tables, batch.states, sample, tile.adjoint, first, last)
        else:
            back, number = step > midpoint, min(step, 2 * midpoint - step) - FIRST_STAGE
            stage = tables.stages[number]
            for block in range(*_part_of(1 << stage.width, part, work.n_parts)):
                origin = 0
                for bit in range(stage.width):
                    origin ^= tables.masks[stage.masks + bit] * (block >> bit & 1)
                if prepared != (number, block):
                    _load_angles(tables, batch, stage, tile, sample, origin)
                    prepared = number, block
                if back:
                    _load_cotangents(tables, batch, stage, tile, sample, origin)
                run_block(tables, stage, tile, origin, back, not reverse)
                if back == reverse:
                    terms = (stage.first, stage.middle) if back else (stage.middle, stage.last)
                    _add_results(tables, batch, terms, tile, item, origin)
    if by_sample and len(batch.sums):
        transfers.lanes_to_samples(batch.sums, sample, tile.sums, 1)
    return True


@inlined
def _part_of(count: int, part: int, n_parts: int) -> tuple[int, int]:
    return (0, count) if n_parts == 1 else (count * part // n_parts, count * (part + 1) // n_parts)


@inlined
def _norms(tile: Tile, work: Work) -> Any:
    """Return the rows, just before the state, where its parts leave their squared norms."""
    return pointer(tile.state, -work.n_parts * lane_count(tile.state))


@inlined
def _load_start(
    tables: Tables, batch: Batch, work: Work, tile: Tile, sample: int, first: int, last: int
) -> bool:
    state, width = tile.state, lane_count(tile.state)
    if not len(batch.start):
        transfers.clear(state, 2 * first, 2 * last)
        for lane in range(0 if first else width >> tables.lane_bits):
            state[lane] = 1
        return True
    if tables.lane_bits:
        norm = 0.0
        for part in range(work.n_parts):
            norm += total(load(_norms(tile, work), part))
        _read_state(tables, batch.start, sample, state, first, last, norm**-0.5)
        return _NORMS[0] < norm < _NORMS[1]
    _read_state(tables, batch.start, sample, state, first, last, 1.0)
    norms = _norms(tile, work)
    store(norms, 0, transfers.squares(state, 0, 2 * last))
    for lane in range(width):
        if sample + lane >= len(batch.start):
            norms[lane] = 1
        elif not _NORMS[0] < norms[lane] < _NORMS[1]:
            return False
    scale = 1 / sqrt(load(norms, 0))
    for row in range(2 * last):
        store(state, row, scale * load(state, row))
    return True


@inlined
def _run_midpoint(
    tables: Tables, batch: Batch, tile: Tile, index: int, sample: int, first: int, last: int
) -> None:
    kept = pointer(batch.kept, index * batch.kept.shape[1])
    if not len(batch.cotangents):
        if len(batch.kept):
            transfers.copy(tile.state, kept, 2 * first, 2 * last)
        _write_state(tables, batch.states, sample, tile.state, first, last)
        return
    if len(batch.kept):
        transfers.copy(kept, tile.state, 2 * first, 2 * last)
    if tables.n_observables:
        transfers.clear(tile.adjoint, 2 * first, 2 * last)
    else:
        _read_state(tables, batch.cotangents, sample, tile.adjoint, first, last, 1.0)


@inlined
def _is_real(tables: Tables, matrix: Any) -> bool:
    return matrix.shape[1] == 1 << tables.row_bits + tables.lane_bits


@inlined
def _read_state(
    tables: Tables, matrix: Any, sample: int, state: Any, first: int, last: int, scale: float
) -> None:
    real = _is_real(tables, matrix)
    if tables.lane_bits:
        transfers.spread(pointer(matrix[sample], 0), real, state, first, last, scale)
        return
    transfers.samples_to_lanes(matrix, sample, state, 1 + real)
    for row in range(last * real):
        store(state, 2 * row + 1, 0.0)


@inlined
def _write_state(tables: Tables, matrix: Any, sample: int, state: Any, first: int, last: int) -> None:
    if not len(matrix):
        return
    if tables.lane_bits:
        transfers.collect(pointer(matrix[sample], 0), _is_real(tables, matrix), state, first, last)
    else:
        transfers.lanes_to_samples(matrix, sample, state, 1 + _is_real(tables, matrix))


@inlined
def _entry(tables: Tables, matrix: Any, rows: Any, sample: int, column: int) -> Any:
    return splat(rows, matrix[sample, column]) if tables.lane_bits else load(rows, column)


@inlined
def _signed(tables: Tables, term: Any, rows: Any, origin: int, value: Any) -> Any:
    """Apply a term's sign and control, which depend on origin and lane where a sample is spread out."""
    if not tables.lane_bits:
        return value
    origin <<= tables.lane_bits
    half = 0.5 if odd_parity(term.control & origin) == term.wanted else -0.5
    sign = -1.0 if odd_parity(term.sign & origin) else 1.0
    return (sign * value) * signs(rows, term.sign) * (0.5 + half * signs(rows, term.control))


@inlined
def _load_angles(tables: Tables, batch: Batch, stage: Any, tile: Tile, sample: int, origin: int) -> None:
    for index in range(stage.first, stage.middle):
        term = tables.terms[index]
        angle = splat(tile.trig, term.offset)
        if term.column >= 0:
            angle = angle + term.rate * _entry(tables, batch.angles, tile.angles, sample, term.column)
        cos_and_sin(tile.trig, index, _signed(tables, term, tile.trig, origin, angle))


@inlined
def _load_cotangents(tables: Tables, batch: Batch, stage: Any, tile: Tile, sample: int, origin: int) -> None:
    for index in range(stage.middle, stage.last):
        term = tables.terms[index]
        weight = 2 * term.rate * _entry(tables, batch.cotangents, tile.cotangents, sample, term.column)
        store(tile.results, index, _signed(tables, term, tile.results, origin, weight))


@inlined
def _add_results(
    tables: Tables, batch: Batch, terms: tuple[int, int], tile: Tile, item: int, origin: int
) -> None:
    for index in range(*terms):
        term = tables.terms[index]
        if term.column < 0 or is_idle(tables, term, origin):
            continue
        result = term.rate * _signed(tables, term, tile.results, origin, load(tile.results, index))
        if tables.lane_bits:
            batch.sums[item, term.column] += total(result)
        else:
            store(tile.sums, term.column, load(tile.sums, term.column) + result)
