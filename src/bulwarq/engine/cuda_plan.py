"""A plan as the CUDA kernel reads it.

A warp simulates as many samples as leave each thread eight amplitudes, and a team of its threads shares each
sample. An amplitude's index is its address, then the sample's place in the warp.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bulwarq.engine.gf2 import Span, combine
from bulwarq.engine.plan import MAX_FUSED, PHASE, ROTATE, Plan

WARP, CORNERS = 32, 2**MAX_FUSED
REAL, IMAGINARY, ADJOINT = 0, WARP, 2 * WARP  # what to add to a position
# A sweep is one row of integers. From BASES on, each thread finds its first cube, or -1; the N_STEPS
# vectors from STEPS on lead to its others. A readout's flip stands at EDGES.
KIND, FIRST, LAST, ODD, N_CORNERS, N_STEPS, EDGES = range(7)
STEPS, BASES = EDGES + MAX_FUSED, WARP


class Tables(NamedTuple):
    """The sweeps, and for each term its column and sign, and its rate and offset."""

    sweeps: NDArray[np.int32]
    terms: NDArray[np.int32]
    factors: NDArray[np.float64]


def position(index: int) -> int:
    """Return where an index lies in shared memory. The map is linear, and spreads a stride over the banks."""
    high = index >> 5
    return high << 7 | (index ^ high ^ high << 3) & 31


def sample_bits(n_bits: int) -> int:
    """Return log2 of the number of samples in a warp. A team has a thread for each fused rotation."""
    return min(max(8 - n_bits, 0), 3)


def shared_size(n_bits: int) -> int:
    """Return how many numbers a warp's states and adjoints take."""
    return 4 * max(1 << n_bits, WARP * CORNERS)


def for_warps(plan: Plan) -> Tables:
    """Rewrite a plan with one sample per lane. Phases need no tables here, so adjacent sweeps merge."""
    rows: list[NDArray[np.int32]] = []
    shift, terms = sample_bits(plan.task.n_bits), plan.tables.terms
    for sweep in plan.tables.sweeps:
        if rows and rows[-1][KIND] == sweep["kind"] == PHASE:
            rows[-1][LAST] = sweep["last"]
            continue
        row = np.zeros(2 * WARP, np.int32)
        row[:N_CORNERS] = sweep["kind"], sweep["first"], sweep["last"], sweep["odd"]
        row[EDGES] = position(sweep["base"] << shift)
        if sweep["kind"] == ROTATE:
            _write_cubes(row, sweep, plan.tables.masks, shift)
        rows.append(row)
    return Tables(
        np.array(rows, np.int32).reshape(-1, 2 * WARP),
        np.stack([terms["column"], terms["sign"] << shift], 1).astype(np.int32),
        np.stack([terms["rate"], terms["offset"]], 1),
    )


def _write_cubes(row: NDArray[np.int32], sweep: Any, masks: NDArray[np.int64], shift: int) -> None:
    count, team_bits = sweep["height"], 5 - shift
    vectors = [position(int(mask) << shift) for mask in masks[sweep["masks"] :][: count + sweep["width"]]]
    banks = Span(position(1 << bit) for bit in range(shift))
    cubes = sorted(vectors[count:], key=lambda cube: not banks.add(cube % WARP))  # new banks first
    steps = cubes[team_bits:]
    edges = vectors[:count]
    while steps and len(edges) < MAX_FUSED:  # a larger cube costs less than a further step
        edges.append(steps.pop())
    row[N_CORNERS], row[N_STEPS] = 1 << len(edges), len(steps)
    row[EDGES : EDGES + len(edges)], row[STEPS : STEPS + len(steps)] = edges, steps
    origin = position(int(sweep["base"]) << shift)
    for thread in range(WARP):
        member, place = divmod(thread, 1 << shift)
        row[BASES + thread] = -1 if member >> len(cubes) else origin ^ place ^ combine(member, cubes)
