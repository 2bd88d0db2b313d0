"""The arithmetic of the kernel: each kind of sweep over a block, and its adjoint.

Amplitude i of a state has its real lanes in row 2i and its imaginary lanes in row 2i + 1. `trig` holds
each term's cosine and sine in the same way, and `results` one row per term: a gradient or an expectation.
The adjoint is the gradient of the loss by the state, so a rotation exp(angle * J) has the gradient
adjoint . J state, wherever in its sweep that is taken.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from bulwarq.engine.compilation import compiled, inlined
from bulwarq.engine.lanes import (
    VECTOR_BYTES,
    copysign,
    corners,
    dot,
    lane_count,
    load,
    lowest_bit,
    member,
    odd_parity,
    rint,
    rotate_90,
    splat,
    store,
)
from bulwarq.engine.shuffles import transpose

_TAYLOR = np.array([(-1) ** (power // 2) / math.factorial(power) for power in range(22)])


class Half(NamedTuple):
    """One of the two sets of address bits into which a diagonal sweep splits a block."""

    first: int  # term
    last: int
    codes: Any  # of all terms
    size: int
    addresses: Any
    table: Any
    sums: Any


@inlined
def _is_float32(rows: Any) -> bool:
    return 4 * lane_count(rows) == VECTOR_BYTES


@inlined
def at(address: int) -> tuple[int, int]:
    """Return the two rows of a complex entry."""
    return 2 * address, 2 * address + 1


@inlined
def _product(left: Any, right: Any) -> Any:
    """Multiply two complex values."""
    return member(left, 0) * right + member(left, 1) * rotate_90(right, 0)


@inlined
def cos_and_sin(trig: Any, term: int, angle: Any) -> None:
    """Store the cosine and sine of a term's angle, which `circuits/angles.py` has kept small."""
    pi_rest = math.pi - np.float32(math.pi) if _is_float32(trig) else math.sin(math.pi)
    multiple = rint(angle * (1 / math.pi))
    rest = angle - multiple * math.pi - multiple * pi_rest
    square, top = rest * rest, 12 if _is_float32(trig) else 20
    cos, sin = splat(trig, _TAYLOR[top]), splat(trig, _TAYLOR[top + 1])
    for power in range(top - 2, -1, -2):
        cos, sin = cos * square + _TAYLOR[power], sin * square + _TAYLOR[power + 1]
    odd = multiple - 2 * rint(0.5 * multiple)
    sign = 1 - 2 * odd * odd
    store(trig, 2 * term, sign * cos)
    store(trig, 2 * term + 1, sign * sin * rest)


@inlined
def _cos_and_tan(trig: Any, term: int, direction: float) -> Any:
    cos = load(trig, 2 * term)
    cos = cos + copysign(1e-9 if _is_float32(trig) else 1e-30, cos)
    return cos, direction * load(trig, 2 * term + 1) / cos


@inlined
def _rotation_factors(trig: Any, first: int, count: int, direction: float) -> Any:
    """Factor the cosine out of all rotations but one, which halves their cost, and put it into that one."""
    scale = tan_1 = tan_2 = splat(trig, 1.0)
    if count > 1:
        scale, tan_1 = _cos_and_tan(trig, first + 1, direction)
    if count > 2:
        cos, tan_2 = _cos_and_tan(trig, first + 2, direction)
        scale = scale * cos
    return scale * load(trig, 2 * first), direction * scale * load(trig, 2 * first + 1), tan_1, tan_2


@inlined
def _rotated(cube: Any, count: int, factors: Any) -> Any:
    cos, sin, tan_1, tan_2 = factors
    if count > 2:
        cube = cube + tan_2 * rotate_90(cube, 2)
    if count > 1:
        cube = cube + tan_1 * rotate_90(cube, 1)
    return cos * cube + sin * rotate_90(cube, 0)


@compiled
def rotate(state: Any, trig: Any, sweep: Any, origin: int, edges: Any, basis: Any) -> None:
    """Apply the Y rotations along `edges`. They are real, so real and imaginary rows go separately."""
    factors = _rotation_factors(trig, sweep.first, len(edges), 1.0)
    base = 2 * (sweep.base ^ origin)
    for step in range(1, (1 << sweep.width) + 1):
        for part in range(2):
            rows = corners(base + part, edges)
            store(state, rows, _rotated(load(state, rows), len(edges), factors))
        base ^= 2 * basis[lowest_bit(step)]  # a Gray code


@compiled
def reverse_rotate(
    state: Any, adjoint: Any, trig: Any, results: Any, sweep: Any, origin: int, edges: Any, basis: Any
) -> None:
    """Undo `rotate` on the state and its adjoint, and record each rotation's gradient."""
    factors = _rotation_factors(trig, sweep.first, len(edges), -1.0)
    sum_0 = sum_1 = sum_2 = splat(trig, 0.0)  # the compiler drops those for which there is no edge
    base = 2 * (sweep.base ^ origin)
    for step in range(1, (1 << sweep.width) + 1):
        for part in range(2):
            rows = corners(base + part, edges)
            ket, bra = load(state, rows), load(adjoint, rows)
            sum_0 = sum_0 + dot(bra, rotate_90(ket, 0))
            sum_1 = sum_1 + dot(bra, rotate_90(ket, 1))
            sum_2 = sum_2 + dot(bra, rotate_90(ket, 2))
            store(state, rows, _rotated(ket, len(edges), factors))
            store(adjoint, rows, _rotated(bra, len(edges), factors))
        base ^= 2 * basis[lowest_bit(step)]
    store(results, sweep.first, sum_0)
    if len(edges) > 1:
        store(results, sweep.first + 1, sum_1)
    if len(edges) > 2:
        store(results, sweep.first + 2, sum_2)


@compiled
def transpose_lanes(state: Any, sweep: Any, origin: int, masks: Any) -> None:
    """Transpose each cube of rows, so that the lane bits and the sweep's edges change places."""
    base, edges = 2 * origin, (2 * masks[0], 2 * masks[1], 2 * masks[2], 2 * masks[3])
    for step in range(1, (1 << sweep.width) + 1):
        for part in range(2):
            transpose(state, base + part, edges)
        base ^= 2 * masks[sweep.height + lowest_bit(step)]


@inlined
def _sign(bits: int) -> float:
    return -1.0 if odd_parity(bits) else 1.0


@compiled
def fill_phases(half: Half, trig: Any, direction: float) -> None:
    """Set each entry to the product of the terms' phases there. The table doubles as codes grow."""
    table, filled = half.table, 1
    store(table, 0, 1.0)
    store(table, 1, 0.0)
    for term in range(half.first, half.last):
        cos, sin, code = load(trig, 2 * term), direction * load(trig, 2 * term + 1), half.codes[term]
        if code == filled:
            for entry in range(filled):
                value = load(table, at(entry))
                straight, across = cos * value, rotate_90(value, 0)
                store(table, at(entry), straight - sin * across)
                store(table, at(entry + filled), straight + sin * across)
            filled *= 2
        else:
            for entry in range(filled):
                value = load(table, at(entry))
                store(table, at(entry), cos * value - _sign(code & entry) * sin * rotate_90(value, 0))
    for entry in range(filled, half.size):
        store(table, at(entry), load(table, at(entry - filled)))


@compiled
def fill_weights(half: Half, weights: Any) -> None:
    """Set each row of the table to the sum of the terms' weights, with their signs there."""
    for entry in range(half.size):
        total = splat(weights, 0.0)
        for term in range(half.first, half.last):
            total = total + _sign(half.codes[term] & entry) * load(weights, term)
        store(half.table, entry, total)


@compiled
def signed_sums(half: Half, results: Any) -> None:
    """The transpose of `fill_weights`: give each term the total of the sums, with its signs."""
    for term in range(half.first, half.last):
        total = splat(results, 0.0)
        for entry in range(half.size):
            total = total + _sign(half.codes[term] & entry) * load(half.sums, entry)
        store(results, term, total)


@compiled
def phase(state: Any, inner: Half, outer: Half) -> None:
    """Multiply each amplitude by its entries in the inner and the outer table."""
    for high in range(outer.size):
        base, common = outer.addresses[high], load(outer.table, at(high))
        for low in range(inner.size):
            rows = at(base ^ inner.addresses[low])
            store(state, rows, _product(_product(common, load(inner.table, at(low))), load(state, rows)))


@compiled
def reverse_phase(state: Any, adjoint: Any, inner: Half, outer: Half) -> None:
    """Apply `phase` to the state and its adjoint, and sum the gradients of a phase on each amplitude."""
    for high in range(outer.size):
        base, common, total = outer.addresses[high], load(outer.table, at(high)), splat(state, 0.0)
        for low in range(inner.size):
            rows = at(base ^ inner.addresses[low])
            ket, bra, factor = (
                load(state, rows),
                load(adjoint, rows),
                _product(common, load(inner.table, at(low))),
            )
            gradient = dot(ket, rotate_90(bra, 0))
            total = total + gradient
            store(inner.sums, low, load(inner.sums, low) + gradient)
            store(state, rows, _product(factor, ket))
            store(adjoint, rows, _product(factor, bra))
        store(outer.sums, high, total)


@inlined
def _partner(state: Any, address: int, sweep: Any) -> Any:
    value = load(state, at(address ^ sweep.base))
    return -1.0 * rotate_90(value, 0) if sweep.odd else value


@compiled
def read(state: Any, sweep: Any, inner: Half, outer: Half) -> None:
    """Sum each amplitude's overlap with its partner, by inner and by outer entry."""
    for high in range(outer.size):
        base, total = outer.addresses[high], splat(state, 0.0)
        for low in range(inner.size):
            address = base ^ inner.addresses[low]
            overlap = dot(load(state, at(address)), _partner(state, address, sweep))
            total = total + overlap
            store(inner.sums, low, load(inner.sums, low) + overlap)
        store(outer.sums, high, total)


@compiled
def reverse_read(state: Any, adjoint: Any, sweep: Any, inner: Half, outer: Half) -> None:
    """Add the weighted sum of the sweep's observables, applied to the state, to the adjoint."""
    for high in range(outer.size):
        base, common = outer.addresses[high], load(outer.table, high)
        for low in range(inner.size):
            address = base ^ inner.addresses[low]
            weight = common + load(inner.table, low)
            store(adjoint, at(address), load(adjoint, at(address)) + weight * _partner(state, address, sweep))
