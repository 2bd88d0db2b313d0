"""SIMD operations that treat the lanes differently: transposing, partial rows, signs and sums."""

from collections.abc import Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from bulwarq.engine.lanes import Lanes, broadcast, call_llvm
from bulwarq.engine.numba_internals import pack_array, unpack_tuple

_INDEX = ir.IntType(32)


def _pick(builder: Any, left: Any, right: Any, order: Iterable[int]) -> Any:
    places = list(order)
    return builder.shuffle_vector(left, right, ir.VectorType(_INDEX, len(places))(places))


@intrinsic
def transpose(_: Any, array: Any, base: Any, edges: Any) -> Any:
    """Exchange lane bit j with edge j, in the cube of rows at `base`. Spare edges are ignored."""
    vector = Lanes(array.dtype).vector
    lanes, bits = range(vector.count), [1 << bit for bit in range(vector.count.bit_length() - 1)]

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        rows = [args[1]]
        for edge in unpack_tuple(builder, args[2])[: len(bits)]:
            rows += [builder.xor(row, edge) for row in rows]
        pointers = [builder.gep(builder.bitcast(args[0], vector.as_pointer()), [row]) for row in rows]
        cube = [builder.load(pointer, align=4) for pointer in pointers]
        for bit in bits:
            cube = [
                _pick(
                    builder,
                    cube[row & ~bit],
                    cube[row | bit],
                    (lane & ~bit | row & bit | len(lanes) * bool(lane & bit) for lane in lanes),
                )
                for row in lanes
            ]
        for value, pointer in zip(cube, pointers, strict=True):
            builder.store(value, pointer, align=4)

    return types.none(array, types.int64, edges), emit


@intrinsic(prefer_literal=True)
def interleave(_: Any, pair: Lanes, inverse: Any) -> Any:
    """Interleave real and imaginary lanes, or separate them again if the constant `inverse` is true."""
    width = pair.vector.count
    order = [place // 2 + place % 2 * width for place in range(2 * width)]
    order = [*map(order.index, range(2 * width))] if inverse.literal_value else order

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        left, right = unpack_tuple(builder, args[0], 2)
        return pack_array(
            builder, [_pick(builder, left, right, half) for half in (order[:width], order[width:])]
        )

    return pair(pair, inverse), emit


def _numbered(builder: Any, number: Any, width: int) -> tuple[Any, Any]:
    """Return `number` in every lane, and the lanes' own numbers."""
    return broadcast(builder, number, width), ir.VectorType(number.type, width)(list(range(width)))


def _part(builder: Any, vector: Any, pointer: Any, count: Any) -> tuple[Any, Any, Any]:
    limit, lanes = _numbered(builder, builder.trunc(count, _INDEX), vector.count)
    return builder.bitcast(pointer, vector.as_pointer()), _INDEX(4), builder.icmp_signed("<", lanes, limit)


@intrinsic
def load_part(_: Any, pointer: Any, count: Any) -> Any:
    """Read at most `count` numbers into a vector, and fill it with zeros."""
    result = Lanes(pointer.dtype)

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        vector = result.vector
        loaded = call_llvm(builder, "masked.load", vector, [*_part(builder, vector, *args), vector(None)])
        return pack_array(builder, [loaded])

    return result(pointer, types.int64), emit


@intrinsic
def store_part(_: Any, pointer: Any, count: Any, value: Lanes) -> Any:
    """Write at most `count` numbers of a vector."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        vector = builder.extract_value(args[2], 0)
        call_llvm(builder, "masked.store", ir.VoidType(), [vector, *_part(builder, vector.type, *args[:2])])

    return types.none(pointer, types.int64, value), emit


@intrinsic
def signs(_: Any, array: Any, mask: Any) -> Any:
    """Return -1 in each lane whose number has odd parity under `mask`, and 1 in the others."""
    result = Lanes(array.dtype)

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        vector = result.vector
        masked = builder.and_(*_numbered(builder, builder.trunc(args[1], _INDEX), vector.count))
        counts = call_llvm(builder, "ctpop", masked.type, [masked])
        odd = builder.trunc(counts, ir.VectorType(ir.IntType(1), vector.count))
        return pack_array(builder, [builder.select(odd, vector(-1.0), vector(1.0))])

    return result(array, types.int64), emit


@intrinsic
def total(_: Any, value: Lanes) -> Any:
    """Return the sum of a vector's lanes."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        vector = builder.extract_value(args[0], 0)
        while half := vector.type.count // 2:
            vector = builder.fadd(*(_pick(builder, vector, vector, range(i, i + half)) for i in (0, half)))
        return builder.extract_element(vector, _INDEX(0))

    return value.dtype(value), emit
