"""Spreading one state over the SIMD lanes, and cutting its simulation into stages that stay in cache.

The low bits of an address then pick a lane, and the others a row. A Y rotation pairs two rows, so its flip
must leave the lane alone. A stage opens with a transposition that swaps the lane bits with row bits on which
none of its flips act. Its flips span few dimensions, so it falls into blocks of rows that never mix.
"""

import itertools
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from bulwarq.engine.gf2 import Span, combine, in_order, parity, restrict, solve, units
from bulwarq.engine.reduction import Group, Task, moved

BLOCK_BITS = 11  # a block and its adjoint take 512 KiB at most


class Stage(NamedTuple):
    """Groups that run block by block, in the addresses that hold after the stage's transposition."""

    groups: list[Group]
    edges: list[int]  # what the transposition swaps with the lane bits; empty if there is none
    reached: list[int]  # with the edges, a basis of a block's rows that can hold amplitude at the start
    outside: list[int]  # a basis of the blocks' origins


def scattered(row: int) -> int:
    """Return where a row is stored. Rows a large power of two apart would otherwise share a cache set.

    The map is linear, and its own inverse.
    """
    high = row >> 9
    return row ^ (high >> 6 ^ high >> 3 ^ high ^ high << 2 ^ high << 3 ^ high << 5) & 511


class Layout:
    """Where a task's addresses lie now: a linear map, given by its effect on flips and on masks."""

    def __init__(self, n_bits: int, lane_bits: int) -> None:
        self.lane_bits = lane_bits
        self.flips = [self.stored(unit) for unit in units(n_bits)]
        self.masks = [restrict(unit, self.flips) for unit in units(n_bits)]

    def stored(self, address: int) -> int:
        """Map a place in the caller's matrix to its address in the kernel's memory, or back."""
        row = address >> self.lane_bits
        return address ^ (row ^ scattered(row)) << self.lane_bits if self.lane_bits else address

    def flip(self, vector: int) -> int:
        return combine(vector, self.flips)

    def mask(self, vector: int) -> int:
        return combine(vector, self.masks)

    def transpose(self, edges: list[int], duals: list[int]) -> None:
        """Exchange lane bit j with the coordinate along edge j, which `duals[j]` reads."""
        for bit, (edge, dual) in enumerate(zip(edges, duals, strict=True)):
            move, test = edge | 1 << bit, dual | 1 << bit
            self.flips = [flip ^ move * parity(flip & test) for flip in self.flips]
            self.masks = [mask ^ test * parity(mask & move) for mask in self.masks]


def cut_into_stages(task: Task, lane_bits: int, layout: Layout) -> Iterator[Stage]:
    """Yield the stages in time order, and leave `layout` as they leave the state."""
    lanes, rows = units(lane_bits), units(task.n_bits)[lane_bits:]
    reached = [] if task.from_zero else rows
    if not lane_bits:
        yield Stage(task.groups, [], reached, [])
        return
    waiting, block_bits = deque(task.groups), min(BLOCK_BITS, len(rows))
    while waiting:
        groups, inside, transposed = _take(waiting, layout, lane_bits, block_bits)
        rest, edges = [*inside.basis], []
        if transposed:
            edges = inside.extend(
                _wanted_in_lanes(groups, waiting, layout, lanes, rows), len(rest) + lane_bits
            )
        rest += inside.extend(reached, block_bits)
        outside = inside.extend(reached, len(rows))
        if transposed:
            others = [*rest, *outside, *inside.extend(rows, len(rows))]
            layout.transpose(edges, solve([*edges, *others, *lanes], units(task.n_bits))[0][:lane_bits])
        edges = edges if reached else []  # |0> is its own transpose
        groups = [moved(group, layout.flip, layout.mask) for group in groups]
        yield Stage(groups, edges, _common(rest, [*reached, *edges], task.n_bits), outside)
        reached = in_order([*reached, *edges, *(member.flip for group in groups for member in group)])


def _take(
    waiting: deque[Group], layout: Layout, lane_bits: int, block_bits: int
) -> tuple[list[Group], Span, bool]:
    """Remove what fits in a stage. Return it, the rows that it flips, and whether it must transpose."""
    groups: list[Group] = []
    inside, in_lanes, lane_mask = Span(), False, (1 << lane_bits) - 1
    while waiting:
        taken, left = [], []
        for member in waiting.popleft():
            flip = layout.flip(member.flip)
            lanes = in_lanes or bool((flip | layout.mask(member.control)) & lane_mask)
            if len(inside) + (flip & ~lane_mask not in inside) + lanes * lane_bits <= block_bits:
                inside.add(flip & ~lane_mask)
                taken.append(member)
                in_lanes = lanes
            else:
                left.append(member)
        groups += [taken] * bool(taken)
        if left:
            waiting.appendleft(left)
            break
    return groups, inside, in_lanes


def _wanted_in_lanes(
    groups: list[Group], waiting: deque[Group], layout: Layout, lanes: list[int], rows: list[int]
) -> list[int]:
    """Return the candidates for edges, best first.

    The next stage's flips come first, since that stage must bring its lane bits into the block anyway.
    A control that varies across the lanes would idle half of them.
    """
    controls = Span(layout.mask(group[0].control) for group in groups).basis
    coming = (layout.flip(member.flip) for group in waiting for member in group if member.flip)
    return solve([*lanes, *controls], [*itertools.islice(coming, BLOCK_BITS), *rows])[1] + rows


def _common(left: list[int], right: list[int], n_bits: int) -> list[int]:
    """Return a basis of the vectors that both lists span."""
    return in_order(solve(solve(right, units(n_bits))[1], left)[1])
