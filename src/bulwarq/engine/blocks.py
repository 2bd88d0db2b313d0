"""Running one stage's sweeps over one block, forward or in reverse."""

from typing import Any, NamedTuple

from bulwarq.engine import sweeps
from bulwarq.engine.compilation import inlined
from bulwarq.engine.lanes import lane_count, lowest_bit, odd_parity, pointer
from bulwarq.engine.plan import PHASE, READ, ROTATE, TRANSPOSE, Tables
from bulwarq.engine.sweeps import Half
from bulwarq.engine.transfers import clear


class Tile(NamedTuple):
    """Pointers to a thread's working memory."""

    state: Any
    adjoint: Any
    trig: Any
    results: Any
    angles: Any  # with one sample per lane: a row for each column of `Batch.angles`
    cotangents: Any  # likewise
    sums: Any  # likewise
    halves: Any  # the tables and sums of a diagonal sweep
    addresses: Any


@inlined
def is_idle(tables: Tables, term: Any, origin: int) -> bool:
    """Say whether the term's control switches it off in every lane of the block."""
    by_lane = term.control & (1 << tables.lane_bits) - 1
    return not by_lane and odd_parity(term.control >> tables.lane_bits & origin) != term.wanted


@inlined
def run_block(tables: Tables, stage: Any, tile: Tile, origin: int, reverse: bool, reading: bool) -> None:
    """In reverse, readouts seed the adjoint. Forward, they are skipped unless `reading`."""
    for step in range(stage.end - stage.begin):
        sweep = tables.sweeps[stage.end - 1 - step if reverse else stage.begin + step]
        masks = pointer(tables.masks, sweep.masks)
        if sweep.kind == ROTATE:
            if not is_idle(tables, tables.terms[sweep.first], origin):
                _rotate(tile, sweep, origin, masks, reverse)
        elif sweep.kind == TRANSPOSE:
            sweeps.transpose_lanes(tile.state, sweep, origin, masks)
            if reverse:
                sweeps.transpose_lanes(tile.adjoint, sweep, origin, masks)
        elif sweep.kind == PHASE or reverse or reading:
            _diagonal(pointer(tables.codes, 0), tile, sweep, origin, masks, reverse)


@inlined
def _rotate(tile: Tile, sweep: Any, origin: int, masks: Any, reverse: bool) -> None:
    """A tuple's length is known to the compiler, so each number of edges gets code of its own."""
    if sweep.height == 1:
        _along((2 * masks[0],), tile, sweep, origin, masks, reverse)
    elif sweep.height == 2:
        _along((2 * masks[0], 2 * masks[1]), tile, sweep, origin, masks, reverse)
    else:
        _along((2 * masks[0], 2 * masks[1], 2 * masks[2]), tile, sweep, origin, masks, reverse)


@inlined
def _along(edges: Any, tile: Tile, sweep: Any, origin: int, masks: Any, reverse: bool) -> None:
    basis = pointer(masks, len(edges))
    if reverse:
        sweeps.reverse_rotate(tile.state, tile.adjoint, tile.trig, tile.results, sweep, origin, edges, basis)
    else:
        sweeps.rotate(tile.state, tile.trig, sweep, origin, edges, basis)


@inlined
def _diagonal(codes: Any, tile: Tile, sweep: Any, origin: int, masks: Any, reverse: bool) -> None:
    size = 1 << sweep.width
    rows = size * lane_count(tile.state)
    inner = Half(
        sweep.first, sweep.middle, codes, size, tile.addresses, tile.halves, pointer(tile.halves, 2 * rows)
    )
    outer = Half(
        sweep.middle,
        sweep.last,
        codes,
        1 << sweep.height,
        pointer(tile.addresses, size),
        pointer(tile.halves, 3 * rows),
        pointer(tile.halves, 5 * rows),
    )
    _span(inner, 0, masks)
    _span(outer, origin, pointer(masks, sweep.width))
    if sweep.kind == PHASE:
        sweeps.fill_phases(inner, tile.trig, -1.0 if reverse else 1.0)
        sweeps.fill_phases(outer, tile.trig, -1.0 if reverse else 1.0)
        if not reverse:
            sweeps.phase(tile.state, inner, outer)
            return
    elif reverse:
        sweeps.fill_weights(inner, tile.results)
        sweeps.fill_weights(outer, tile.results)
        sweeps.reverse_read(tile.state, tile.adjoint, sweep, inner, outer)
        return
    clear(inner.sums, 0, size)
    if sweep.kind == READ:
        sweeps.read(tile.state, sweep, inner, outer)
    else:
        sweeps.reverse_phase(tile.state, tile.adjoint, inner, outer)
    sweeps.signed_sums(inner, tile.results)
    sweeps.signed_sums(outer, tile.results)


@inlined
def _span(half: Half, origin: int, basis: Any) -> None:
    half.addresses[0] = origin
    for entry in range(1, half.size):
        half.addresses[entry] = half.addresses[entry & entry - 1] ^ basis[lowest_bit(entry)]
