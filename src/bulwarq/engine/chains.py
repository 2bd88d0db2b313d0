"""Three turns under different controls in one sweep, and its adjoint.

Each alone would touch half of a block for little arithmetic, and wait on the cache. A control may be another
turn's target, so they run in order, and each tests a bit of `gates` for each pair of a cube's corners.
"""

from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from bulwarq.engine.compiling import compiled, inlined
from bulwarq.engine.lanes import FUSE, Lanes, corners, load, lowest_bit, odd_parity, splat, store
from bulwarq.engine.sweeps import at


@intrinsic(prefer_literal=True)
def _turn_some(
    _: Any, ket: Lanes, bra: Lanes, total: Lanes, axis: Any, gates: Any, factors: Lanes, back: Any
) -> Any:
    """Turn both cubes along `axis` where `gates` says so, and add bra . J ket there to `total`."""
    bit, result = 1 << axis.literal_value, types.Tuple([ket, bra, total])

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        def plus(left: Any, right: Any, negated: bool = False) -> Any:
            return (builder.fsub if negated else builder.fadd)(left, right, flags=FUSE)

        def times(left: Any, right: Any) -> Any:
            return builder.fmul(left, right, flags=FUSE)

        kets, bras, (sums,) = cells = [
            [cgutils.alloca_once_value(builder, vector) for vector in cgutils.unpack_tuple(builder, bundle)]
            for bundle in args[:3]
        ]
        cos, sin = cgutils.unpack_tuple(builder, args[5])
        for low in (corner for corner in range(8) if not corner & bit):
            gate = builder.and_(args[4], args[4].type(1 << 8 * axis.literal_value + low))
            with builder.if_then(cgutils.is_not_null(builder, gate)):
                (x, y), (u, v) = pairs = [
                    [builder.load(c[i]) for i in (low, low | bit)] for c in (kets, bras)
                ]
                builder.store(plus(builder.load(sums), plus(times(v, x), times(u, y), True)), sums)
                for cube, (left, right) in zip((kets, bras), pairs, strict=True):
                    builder.store(
                        plus(times(cos, left), times(sin, right), not back.literal_value), cube[low]
                    )
                    builder.store(
                        plus(times(cos, right), times(sin, left), back.literal_value), cube[low | bit]
                    )
        bundles = [cgutils.pack_array(builder, [builder.load(cell) for cell in each]) for each in cells]
        return context.make_tuple(builder, result, bundles)

    return result(ket, bra, total, axis, types.int64, factors, back), emit


@inlined
def _gates(sweep: Any, masks: Any, base: int) -> int:
    """Byte j says at which corners turn j is on. A control with odd parity at `base` inverts its byte."""
    inverted = (
        odd_parity(masks[3] & base) | odd_parity(masks[4] & base) << 8 | odd_parity(masks[5] & base) << 16
    )
    return sweep.pattern ^ 255 * inverted


@compiled
def chain(state: Any, trig: Any, sweep: Any, origin: int, masks: Any) -> None:
    """Apply the turns, to the real and the imaginary cube at once."""
    first, second, third = (
        load(trig, at(sweep.first)),
        load(trig, at(sweep.first + 1)),
        load(trig, at(sweep.first + 2)),
    )
    base, edges, unused = origin, (2 * masks[0], 2 * masks[1], 2 * masks[2]), splat(trig, 0.0)
    for step in range(1, (1 << sweep.width) + 1):
        gates, real, imaginary = (
            _gates(sweep, masks, base),
            corners(2 * base, edges),
            corners(2 * base + 1, edges),
        )
        x, y, _ = _turn_some(load(state, real), load(state, imaginary), unused, 0, gates, first, False)
        x, y, _ = _turn_some(x, y, unused, 1, gates, second, False)
        x, y, _ = _turn_some(x, y, unused, 2, gates, third, False)
        store(state, real, x)
        store(state, imaginary, y)
        base ^= masks[6 + lowest_bit(step)]


@compiled
def unchain(state: Any, adjoint: Any, trig: Any, results: Any, sweep: Any, origin: int, masks: Any) -> None:
    """Undo `chain` on the state and its adjoint, and record each turn's gradient."""
    first, second, third = (
        load(trig, at(sweep.first)),
        load(trig, at(sweep.first + 1)),
        load(trig, at(sweep.first + 2)),
    )
    base, edges = origin, (2 * masks[0], 2 * masks[1], 2 * masks[2])
    sum_0 = sum_1 = sum_2 = splat(trig, 0.0)
    for step in range(1, (1 << sweep.width) + 1):
        gates = _gates(sweep, masks, base)
        for part in range(2):
            rows = corners(2 * base + part, edges)
            ket, bra, sum_2 = _turn_some(load(state, rows), load(adjoint, rows), sum_2, 2, gates, third, True)
            ket, bra, sum_1 = _turn_some(ket, bra, sum_1, 1, gates, second, True)
            ket, bra, sum_0 = _turn_some(ket, bra, sum_0, 0, gates, first, True)
            store(state, rows, ket)
            store(adjoint, rows, bra)
        base ^= masks[6 + lowest_bit(step)]
    store(results, sweep.first, sum_0)
    store(results, sweep.first + 1, sum_1)
    store(results, sweep.first + 2, sum_2)
