"""Planning: a task as tables that the kernel interprets.

A state is a column of rows, each one SIMD vector. With `lane_bits` 0 each lane holds a sample, and the
plan is one stage of one block. Otherwise one sample fills the lanes, as `stages.py` describes.
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bulwarq.engine.gf2 import Span, in_order, parity, restrict, solve, units
from bulwarq.engine.lowering import Readout, Rotation
from bulwarq.engine.reduction import Group, Task
from bulwarq.engine.stages import Layout, Stage, cut_into_stages

ROTATE, PHASE, READ, TRANSPOSE = range(4)
MAX_FUSED = 3  # rotations per sweep; 2^3 corners of the state and of its adjoint fit in the vector registers


def _integers(*names: str) -> list[tuple[str, type]]:
    return [(name, np.int64) for name in names]


# A stage has sweeps `begin`..`end`. Its terms first..middle are rotations, and middle..last readouts.
# The `width` masks from `masks` on are a basis of its blocks' origins.
STAGE = np.dtype(_integers("begin", "end", "first", "middle", "last", "masks", "width"))
# One sweep over a block. It covers terms first..last. From `masks` on come, as rows:
#   ROTATE, TRANSPOSE  `height` edges, then a basis of the `width`-dimensional space of cubes at `base`
#   PHASE, READ        `width` vectors along which the terms before `middle` vary, then `height` vectors for
#                      the others. READ pairs row i with i ^ `base`, times -i if `odd`.
SWEEP = np.dtype(_integers("kind", "first", "middle", "last", "masks", "width", "height", "base", "odd"))
# One rotation or readout. `column` is its slot or output. `sign`, `control` and `wanted` are tested against
# the block's origin and the lane.
TERM = np.dtype(
    [*_integers("column", "sign", "control", "wanted"), ("rate", np.float64), ("offset", np.float64)]
)


class Tables(NamedTuple):
    """What the kernel reads."""

    stages: NDArray[np.void]
    sweeps: NDArray[np.void]
    terms: NDArray[np.void]
    codes: NDArray[np.int64]  # each term's sign in its sweep's basis
    masks: NDArray[np.int64]
    lane_bits: int
    row_bits: int
    n_observables: int


@dataclass(frozen=True, eq=False)
class Plan:
    """A task's tables, and where they leave its addresses."""

    task: Task
    tables: Tables
    layout: Layout

    @cached_property
    def arguments(self) -> tuple[object, ...]:
        """The tables as the plain tuple that `run_steps` takes."""
        return tuple(self.tables)

    @cached_property
    def cost(self) -> int:
        """Roughly, the number of rows that one tile's forward run sweeps."""
        stages, sweeps = self.tables[:2]
        blocks = np.repeat(1 << stages["width"], stages["end"] - stages["begin"])
        swept = blocks * ((2 << sweeps["width"] + sweeps["height"]) + 64)
        return int(swept.sum()) + 2 * ((2 << self.tables.row_bits) + 64)


@lru_cache(maxsize=256)
def make_plan(task: Task, lane_bits: int) -> Plan:
    """Plan `task` with 2^`lane_bits` of a sample's amplitudes in a row."""
    writer, layout = _Writer(lane_bits), Layout(task.n_bits, lane_bits)
    for stage in cut_into_stages(task, lane_bits, layout):
        writer.write(stage)
    tables = Tables(
        np.array(writer.stages, STAGE),
        np.array(writer.sweeps, SWEEP),
        np.array([term[1:] for term in writer.terms], TERM),
        np.array([term[0] for term in writer.terms], np.int64),
        np.array([*writer.masks, 0, 0, 0, 0], np.int64) >> lane_bits,  # the kernel reads ahead
        lane_bits,
        task.n_bits - lane_bits,
        len(task.observables),
    )
    return Plan(task, tables, layout)


class _Writer:
    """Writes stages as sweeps. Each sweep skips the rows that cannot hold any amplitude yet."""

    def __init__(self, lane_bits: int) -> None:
        self.lane_bits = lane_bits
        self.stages: list[tuple[int, ...]] = []
        self.sweeps: list[tuple[int, ...]] = []
        self.terms: list[tuple[float, ...]] = []
        self.masks: list[int] = []
        self.reached = Span()  # within a block
        self.beyond: list[int] = []  # what tells blocks, or lanes, apart

    def write(self, stage: Stage) -> None:
        begin, first = len(self.sweeps), len(self.terms)
        self.reached = Span(in_order([*stage.reached, *stage.edges]))
        self.beyond = [*stage.outside, *units(self.lane_bits)]
        if stage.edges:
            self._sweep(TRANSPOSE, stage.edges, stage.reached, [])
        middle = first
        for group in stage.groups:
            if group[0].flip and isinstance(group[0], Rotation):
                for place in range(0, len(group), MAX_FUSED):
                    self._rotations(group[place : place + MAX_FUSED])
            else:
                self._diagonal(group)
            middle = len(self.terms) if isinstance(group[0], Rotation) else middle
        span = len(self.masks), len(stage.outside)
        self.stages.append((begin, len(self.sweeps), first, middle, len(self.terms), *span))
        self.masks += stage.outside

    def _reach(self, flips: list[int]) -> list[int]:
        if sum(map(self.reached.add, flips)):
            self.reached = Span(in_order(self.reached.basis))
        return self.reached.basis

    def _sweep(
        self,
        kind: int,
        high: list[int],
        wide: list[int],
        terms: list[tuple[float, ...]],
        n_wide: int = 0,
        base: int = 0,
        odd: int = 0,
    ) -> None:
        first, shape = len(self.terms), (len(self.masks), len(wide), len(high))
        self.sweeps.append(
            (kind, first, first + n_wide, first + len(terms), *shape, base >> self.lane_bits, odd)
        )
        self.terms += terms
        self.masks += [*high, *wide] if kind in (ROTATE, TRANSPOSE) else [*wide, *high]

    def _rotations(self, rotations: Group) -> None:
        """The control's parity is the sum of a part within the block, and one that origin and lane fix."""
        flips, control, wanted = (
            [rotation.flip for rotation in rotations],
            rotations[0].control,
            rotations[0].wanted,
        )
        basis = self._reach(flips)
        varies = bool(restrict(control, basis))
        duals, cubes = solve([control] * varies + [rotation.sign for rotation in rotations], basis)
        for fixed in (0, 1) if restrict(control, self.beyond) else (0,):
            if varies or fixed == wanted:
                terms = [_term(rotation, 0, fixed) for rotation in rotations]
                self._sweep(ROTATE, flips, cubes, terms, base=duals[0] * (wanted ^ fixed))

    def _diagonal(self, group: Group) -> None:
        kind = READ if isinstance(group[0], Readout) else PHASE
        flip, odd = group[0].flip, parity(group[0].flip & group[0].sign)
        basis, waiting = self._reach([flip]), list(group)
        while waiting:
            inner, outer = _halves([member.sign for member in waiting], basis)
            coded = [(restrict(m.sign, inner), restrict(m.sign, outer), m) for m in waiting]
            # In the order of their codes, each term finds its table as small as it can be.
            low = sorted(_term(member, code) for code, other, member in coded if not other)
            high = sorted(_term(member, code) for other, code, member in coded if code and not other)
            self._sweep(kind, outer, inner, low + high, len(low), flip, odd)
            waiting = [member for code, other, member in coded if code and other]


def _term(member: Rotation | Readout, code: int, wanted: int = 0) -> tuple[float, ...]:
    column, *linear = member.angle if isinstance(member, Rotation) else (member.column, member.weight, 0)
    return code, column, member.sign, member.control, wanted, *linear


def _halves(signs: list[int], basis: list[int]) -> tuple[list[int], list[int]]:
    """Split the space in two, so that each of the first independent signs varies within one half only.

    The inner half gets the short strides: a walk by long ones keeps hitting one cache set.
    """
    seen = Span()
    independent = [sign for sign in signs if len(seen) < len(basis) and seen.add(restrict(sign, basis))]
    duals, rest = solve(independent, basis)
    vectors, width = sorted(duals + rest, key=lambda vector: vector & -vector), (len(basis) + 1) // 2
    return sorted(vectors[:width], key=rest.__contains__), sorted(vectors[width:], key=rest.__contains__)
