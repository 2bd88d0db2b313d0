"""The CUDA kernel. Each block is one warp with its states in shared memory, and one launch runs a plan.

`cuda_plan.py` describes the tables. A thread holds eight amplitudes at a time in registers. Loops over them
have constant bounds, so that they unroll, and indices are unsigned, so that Numba does not test their sign.
"""

import math
from functools import cache
from typing import Any

from numba import cuda, types

from bulwarq.engine import cuda_plan
from bulwarq.engine.cuda_plan import (
    ADJOINT,
    BASES,
    CORNERS,
    EDGES,
    FIRST,
    IMAGINARY,
    KIND,
    LAST,
    N_CORNERS,
    N_STEPS,
    ODD,
    REAL,
    STEPS,
    WARP,
)
from bulwarq.engine.plan import MAX_FUSED, PHASE, ROTATE

_ALL = 0xFFFFFFFF  # threads of the warp
_device, _unsigned = cuda.jit(device=True), types.uint32
_position = _device(cuda_plan.position)


@cache
def build(itemsize: int, reverse: bool) -> Any:
    """Return the kernel for reals of `itemsize` bytes and one direction. A matrix not needed has no rows."""
    real = types.float32 if itemsize == 4 else types.float64

    @_device
    def signed(value: Any, bits: int) -> Any:
        return -value if cuda.popc(_unsigned(bits)) & 1 else value

    @_device
    def from_member(value: Any, member: int, shift: int) -> Any:
        return cuda.shfl_sync(_ALL, value, types.int32(member << shift | cuda.threadIdx.x & (1 << shift) - 1))

    @_device
    def team_sum(value: Any, shift: int) -> Any:
        for bit in range(5):
            if bit >= shift:
                value += cuda.shfl_xor_sync(_ALL, value, types.int32(1 << bit))
        return value

    @_device
    def angle_of(term: int, terms: Any, factors: Any, angles: Any) -> Any:
        """Multiples of 2 pi come off in double precision, so that sums of angles keep their digits."""
        column, angle = terms[term, 0], factors[term, 1]
        if column >= 0:
            angle += factors[term, 0] * angles[_unsigned(column)]
        return real(angle - 2 * math.pi * math.floor(angle * (0.5 / math.pi) + 0.5))

    @_device
    def add_result(term: int, terms: Any, factors: Any, out: Any, value: Any) -> None:
        if terms[term, 0] >= 0 and len(out):
            cuda.atomic.add(out, _unsigned(terms[term, 0]), real(factors[term, 0]) * value)

    @_device
    def rotate(cube: Any, axis: int, cos: Any, sin: Any) -> None:
        for low in range(CORNERS):
            if not low >> axis & 1:
                x, y = cube[low], cube[low | 1 << axis]
                cube[low], cube[low | 1 << axis] = cos * x - sin * y, sin * x + cos * y

    @_device
    def y_rotations(
        memory: Any, sweep: Any, terms: Any, factors: Any, shift: int, angles: Any, out: Any
    ) -> None:
        member, count, n_corners = cuda.threadIdx.x >> shift, sweep[LAST] - sweep[FIRST], sweep[N_CORNERS]
        term = _unsigned(sweep[FIRST] + min(member, count - 1))
        angle = angle_of(term, terms, factors, angles)
        own_cos, own_sin = math.cos(angle), math.sin(-angle if reverse else angle)
        cos, sin = cuda.local.array(MAX_FUSED, real), cuda.local.array(MAX_FUSED, real)
        ket, bra = cuda.local.array(CORNERS, real), cuda.local.array(CORNERS, real)
        sums, places = cuda.local.array(MAX_FUSED, real), cuda.local.array(CORNERS, _unsigned)
        for axis in range(MAX_FUSED):
            cos[axis], sin[axis] = from_member(own_cos, axis, shift), from_member(own_sin, axis, shift)
            sums[axis] = 0
        base = sweep[_unsigned(BASES + cuda.threadIdx.x)]
        for step in range(1 << sweep[N_STEPS] if base >= 0 else 0):
            if step:  # a Gray code
                base ^= sweep[_unsigned(STEPS - 1 + cuda.ffs(types.int32(step)))]
            for corner in range(CORNERS):
                place = base
                for axis in range(MAX_FUSED):
                    place ^= sweep[EDGES + axis] * (corner >> axis & 1)
                places[corner] = place
            for part in REAL, IMAGINARY:
                for corner in range(CORNERS):
                    ket[corner] = memory[_unsigned(places[corner] + part)] if corner < n_corners else real(0)
                    if reverse:
                        bra[corner] = memory[_unsigned(places[corner] + part + ADJOINT)]
                for axis in range(MAX_FUSED):
                    if axis < count:
                        rotate(ket, axis, cos[axis], sin[axis])
                        if reverse:
                            rotate(bra, axis, cos[axis], sin[axis])
                            for corner in range(CORNERS):
                                product = bra[corner] * ket[corner ^ 1 << axis]
                                sums[axis] += product if corner >> axis & 1 else -product
                for corner in range(CORNERS):
                    if corner < n_corners:
                        memory[_unsigned(places[corner] + part)] = ket[corner]
                        if reverse:
                            memory[_unsigned(places[corner] + part + ADJOINT)] = bra[corner]
        if reverse:
            own = real(0)
            for axis in range(MAX_FUSED):
                total = team_sum(sums[axis], shift)
                own = total if member == axis else own
            if member < count:
                add_result(term, terms, factors, out, own)

    @_device
    def spread(
        totals: Any, index: int, sweep: Any, terms: Any, factors: Any, shift: int, numbers: Any
    ) -> None:
        """Sum the terms' angles, or their weights from cotangents, with their signs at each corner."""
        for corner in range(CORNERS):
            totals[corner] = 0
        for first in range(sweep[FIRST], sweep[LAST], WARP >> shift):
            term = _unsigned(min(first + (cuda.threadIdx.x >> shift), sweep[LAST] - 1))
            if sweep[KIND] == PHASE:
                own = angle_of(term, terms, factors, numbers)
            else:
                own = real(2 * factors[term, 0]) * numbers[_unsigned(terms[term, 0])]
            for member in range(min(WARP >> shift, sweep[LAST] - first)):
                sign = terms[_unsigned(first + member), 1]
                value = signed(from_member(own, member, shift), sign & index)
                for corner in range(CORNERS):
                    totals[corner] += value * corner_sign(sign, corner)

    @_device
    def corner_sign(sign: int, corner: int) -> Any:
        product = real(1)
        for axis in range(MAX_FUSED):
            if corner >> axis & 1:
                product *= real(-1) if sign & WARP << axis else real(1)
        return product

    @_device
    def collect(values: Any, index: int, sweep: Any, terms: Any, factors: Any, shift: int, out: Any) -> None:
        """The transpose of `spread`: give each term the team's sum of `values`, with its signs."""
        for first in range(sweep[FIRST], sweep[LAST], WARP >> shift):
            own, count = real(0), min(WARP >> shift, sweep[LAST] - first)
            for member in range(count):
                sign, total = terms[_unsigned(first + member), 1], real(0)
                for corner in range(CORNERS):
                    total += values[corner] * corner_sign(sign, corner)
                total = team_sum(signed(total, sign & index), shift)
                own = total if member == cuda.threadIdx.x >> shift else own
            if cuda.threadIdx.x >> shift < count:
                add_result(_unsigned(first + (cuda.threadIdx.x >> shift)), terms, factors, out, own)

    @_device
    def multiply(memory: Any, place: int, cos: Any, sin: Any) -> Any:
        x, y = memory[_unsigned(place)], memory[_unsigned(place + IMAGINARY)]
        memory[_unsigned(place)], memory[_unsigned(place + IMAGINARY)] = cos * x - sin * y, sin * x + cos * y
        return x, y

    @_device
    def diagonal(
        memory: Any, index: int, sweep: Any, terms: Any, factors: Any, shift: int, numbers: Any, out: Any
    ) -> None:
        """Apply phases or readouts to the eight amplitudes a warp apart from `index` on."""
        values, is_phase = cuda.local.array(CORNERS, real), sweep[KIND] == PHASE
        if is_phase or reverse:
            spread(values, index, sweep, terms, factors, shift, numbers)
        for corner in range(CORNERS):
            place = _position(index) ^ _position(corner * WARP)
            if is_phase:
                cos, sin = math.cos(values[corner]), math.sin(values[corner] if reverse else -values[corner])
                x, y = multiply(memory, place, cos, sin)
                if reverse:
                    u, v = multiply(memory, place + ADJOINT, cos, sin)
                    values[corner] = y * u - x * v
                continue
            x, y = (
                memory[_unsigned(place ^ sweep[EDGES])],
                memory[_unsigned((place ^ sweep[EDGES]) + IMAGINARY)],
            )
            if sweep[ODD]:
                x, y = y, -x
            if reverse:
                memory[_unsigned(place + ADJOINT)] += values[corner] * x
                memory[_unsigned(place + ADJOINT + IMAGINARY)] += values[corner] * y
            else:
                values[corner] = memory[_unsigned(place)] * x + memory[_unsigned(place + IMAGINARY)] * y
        if is_phase == reverse:
            collect(values, index, sweep, terms, factors, shift, out)

    @cuda.jit
    def run_plan(
        sweeps: Any,
        terms: Any,
        factors: Any,
        n_bits: int,
        shift: int,
        angles: Any,
        source: Any,
        cotangents: Any,
        adjoint_source: Any,
        sink: Any,
        sums: Any,
    ) -> None:
        """Forward: `source` or |0> goes to `sink`, and expectations are added to `sums`.

        In reverse: `source` holds the final states, the start's gradient goes to `sink`, and the angles'
        gradients are added to `sums`. States interleave real and imaginary parts.
        """
        memory, thread = cuda.shared.array(0, real), cuda.threadIdx.x
        size = max(1 << n_bits, WARP * CORNERS)
        own = cuda.blockIdx.x << shift | thread & (1 << shift) - 1
        sample = min(own, len(angles) - 1)  # a spare team repeats the last sample, and gives out nothing
        out = sums[sample, : sums.shape[1] * (own == sample)]
        for index in range(thread, size, WARP):
            address = index >> shift
            for part in range(2):
                place, given = _position(index) + part * IMAGINARY, address < 1 << n_bits
                ket = (
                    source[sample, 2 * address + part] if given and len(source) else real(not address | part)
                )
                bra = adjoint_source[sample, 2 * address + part] if given and len(adjoint_source) else real(0)
                memory[place], memory[place + ADJOINT] = ket, bra
        for step in range(len(sweeps)):
            cuda.syncthreads()
            sweep = sweeps[_unsigned(len(sweeps) - 1 - step if reverse else step)]
            if sweep[KIND] == ROTATE:
                y_rotations(memory, sweep, terms, factors, shift, angles[sample], out)
                continue
            numbers = angles[sample] if sweep[KIND] == PHASE else cotangents[sample]
            for index in range(thread, size, WARP * CORNERS):
                diagonal(memory, index, sweep, terms, factors, shift, numbers, out)
        cuda.syncthreads()
        for index in range(thread, 1 << n_bits + shift if len(sink) and own == sample else 0, WARP):
            for part in range(2):
                place = _position(index) + part * IMAGINARY + reverse * ADJOINT
                sink[sample, 2 * (index >> shift) + part] = memory[place]

    return run_plan
