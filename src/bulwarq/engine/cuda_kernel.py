"""The CUDA kernel: a block a sample, its state in shared memory, a whole plan in one launch.

It interprets the CPU kernel's plans for a sample a lane, and `plan.py` describes their sweeps.
States interleave real and imaginary parts. Every sweep ends with a barrier.
"""

import math
from functools import cache
from typing import Any

from numba import cuda, types

from bulwarq.engine.plan import MAX_TURNS, PHASE, TURN

THREADS = 32  # one warp, so that a barrier costs next to nothing
_CORNERS = 2**MAX_TURNS


def shared_size(n_qubits: int) -> int:
    """Return how many numbers a block needs: the state, its adjoint, products to sum, and two tables."""
    return (4 << n_qubits) + max(1 << n_qubits, MAX_TURNS * THREADS) + (6 << (n_qubits + 1) // 2)


@cuda.jit(device=True)
def _combine(masks: Any, first: int, bits: int) -> int:
    """Return the sum of the masks from `first` on that `bits` selects."""
    address = 0
    while bits:
        address ^= masks[first] * (bits & 1)
        first, bits = first + 1, bits >> 1
    return address


@cuda.jit(device=True)
def _signed(value: Any, bits: int) -> Any:
    return -value if cuda.popc(bits) & 1 else value


@cache
def build(itemsize: int) -> Any:
    """Return the kernel for reals of `itemsize` bytes. A matrix that is not needed has no rows."""
    real = types.float32 if itemsize == 4 else types.float64

    @cuda.jit(device=True)
    def angle_of(term: Any, angles: Any) -> Any:
        driven = real(term["rate"]) * angles[term["column"]] if term["column"] >= 0 else real(0)
        return driven + real(term["offset"])

    @cuda.jit(device=True)
    def add_result(term: Any, out: Any, value: Any) -> None:
        if term["column"] >= 0:
            cuda.atomic.add(out, term["column"], real(term["rate"]) * value)

    @cuda.jit(device=True)
    def turn_cube(array: Any, rows: Any, count: int, cos: Any, sin: Any, cube: Any) -> None:
        """Leave the corners at `rows` turned, both in `array` and in `cube`."""
        for corner in range(_CORNERS):
            cube[corner] = array[rows[corner]] if corner < 1 << count else real(0)
        for axis in range(MAX_TURNS):
            for low in range(_CORNERS):
                if axis < count and not low >> axis & 1:
                    x, y = cube[low], cube[low | 1 << axis]
                    cube[low], cube[low | 1 << axis] = (
                        cos[axis] * x - sin[axis] * y,
                        sin[axis] * x + cos[axis] * y,
                    )
        for corner in range(_CORNERS):
            if corner < 1 << count:
                array[rows[corner]] = cube[corner]

    @cuda.jit(device=True)
    def turn(sweep: Any, terms: Any, masks: Any, memory: Any, angles: Any, out: Any, reverse: bool) -> None:
        state, adjoint, products, _, _ = memory
        thread, threads, first = cuda.threadIdx.x, cuda.blockDim.x, sweep["first"]
        count = sweep["last"] - first
        cos, sin, sums = (
            cuda.local.array(MAX_TURNS, real),
            cuda.local.array(MAX_TURNS, real),
            cuda.local.array(MAX_TURNS, real),
        )
        ket, bra, rows = (
            cuda.local.array(_CORNERS, real),
            cuda.local.array(_CORNERS, real),
            cuda.local.array(_CORNERS, types.int32),
        )
        for axis in range(MAX_TURNS):
            angle = angle_of(terms[first + axis], angles) if axis < count else real(0)
            cos[axis], sin[axis], sums[axis] = math.cos(angle), math.sin(-angle if reverse else angle), 0
        for index in range(thread, 2 << sweep["width"], threads):
            rows[0] = 2 * (sweep["base"] ^ _combine(masks, sweep["masks"] + count, index >> 1)) + (index & 1)
            for axis in range(MAX_TURNS):
                edge = 2 * masks[sweep["masks"] + axis] if axis < count else 0
                for corner in range(1 << axis):
                    rows[corner | 1 << axis] = rows[corner] ^ edge
            turn_cube(state, rows, count, cos, sin, ket)
            if reverse:
                turn_cube(adjoint, rows, count, cos, sin, bra)
                for axis in range(MAX_TURNS):
                    for corner in range(_CORNERS):
                        product = bra[corner] * ket[corner ^ 1 << axis]
                        sums[axis] += product if corner >> axis & 1 else -product
        if reverse:
            for axis in range(MAX_TURNS):
                products[axis * threads + thread] = sums[axis]
            cuda.syncthreads()
            for axis in range(thread, count, threads):
                total = real(0)
                for other in range(threads):
                    total += products[axis * threads + other]
                add_result(terms[first + axis], out, total)
        cuda.syncthreads()

    @cuda.jit(device=True)
    def fill_tables(
        sweep: Any, tables: Any, memory: Any, angles: Any, cotangents: Any, reverse: bool
    ) -> None:
        """Give the inner entries, then the outer ones, their address and their phase or weight."""
        terms, codes, masks = tables
        _, _, _, table, addresses = memory
        inner = 1 << sweep["width"]
        for entry in range(cuda.threadIdx.x, inner + (1 << sweep["height"]), cuda.blockDim.x):
            code, basis, first, last = entry, sweep["masks"], sweep["first"], sweep["middle"]
            if entry >= inner:
                code, basis, first, last = entry - inner, basis + sweep["width"], last, sweep["last"]
            addresses[entry] = _combine(masks, basis, code)
            re, im = real(sweep["kind"] == PHASE), real(0)
            for index in range(first, last):
                term = terms[index]
                if sweep["kind"] == PHASE:
                    angle = _signed(angle_of(term, angles), codes[index] & code)
                    cos, sin = math.cos(angle), math.sin(angle if reverse else -angle)
                    re, im = re * cos - im * sin, re * sin + im * cos
                elif reverse:
                    re += _signed(real(2 * term["rate"]) * cotangents[term["column"]], codes[index] & code)
            table[2 * entry], table[2 * entry + 1] = re, im
        cuda.syncthreads()

    @cuda.jit(device=True)
    def multiply(array: Any, row: int, re: Any, im: Any) -> None:
        x, y = array[row], array[row + 1]
        array[row], array[row + 1] = re * x - im * y, re * y + im * x

    @cuda.jit(device=True)
    def diagonal(sweep: Any, memory: Any, reverse: bool) -> None:
        """Apply a phase or a readout to each amplitude, and leave its gradient or overlap in `products`."""
        state, adjoint, products, table, addresses = memory
        inner = 1 << sweep["width"]
        for index in range(cuda.threadIdx.x, inner << sweep["height"], cuda.blockDim.x):
            low, high = index & inner - 1, inner + (index >> sweep["width"])
            row = 2 * (int(addresses[low]) ^ int(addresses[high]))
            a, b, c, d = table[2 * low], table[2 * low + 1], table[2 * high], table[2 * high + 1]
            if sweep["kind"] == PHASE:
                multiply(state, row, a * c - b * d, a * d + b * c)
                if reverse:
                    multiply(adjoint, row, a * c - b * d, a * d + b * c)
                    products[index] = state[row + 1] * adjoint[row] - state[row] * adjoint[row + 1]
            else:
                partner = row ^ 2 * sweep["base"]
                x, y = state[partner], state[partner + 1]
                if sweep["pattern"]:
                    x, y = y, -x
                if reverse:
                    adjoint[row] += (a + c) * x
                    adjoint[row + 1] += (a + c) * y
                else:
                    products[index] = state[row] * x + state[row + 1] * y
        cuda.syncthreads()

    @cuda.jit(device=True)
    def collect(sweep: Any, terms: Any, codes: Any, memory: Any, out: Any) -> None:
        """Sum `products` by table entry, then with each term's signs."""
        _, _, products, table, _ = memory
        inner, outer = 1 << sweep["width"], 1 << sweep["height"]
        for entry in range(cuda.threadIdx.x, inner + outer, cuda.blockDim.x):
            total = real(0)
            for other in range(outer if entry < inner else inner):
                total += products[other * inner + entry if entry < inner else (entry - inner) * inner + other]
            table[entry] = total
        cuda.syncthreads()
        for index in range(sweep["first"] + cuda.threadIdx.x, sweep["last"], cuda.blockDim.x):
            total, is_inner = real(0), index < sweep["middle"]
            for code in range(inner if is_inner else outer):
                total += _signed(table[code if is_inner else inner + code], codes[index] & code)
            add_result(terms[index], out, total)
        cuda.syncthreads()

    @cuda.jit
    def run_plan(
        sweeps: Any,
        terms: Any,
        codes: Any,
        masks: Any,
        n_qubits: int,
        reverse: bool,
        angles: Any,
        source: Any,
        cotangents: Any,
        adjoint_source: Any,
        sink: Any,
        out: Any,
    ) -> None:
        """Forward: `source` or |0> goes to `sink`, and expectations are added to `out`.

        In reverse: `source` holds the final states, the start's gradient goes to `sink`, and the angles'
        gradients are added to `out`.
        """
        shared, size, sample = cuda.shared.array(0, real), 2 << n_qubits, cuda.blockIdx.x
        tables, half = 2 * size + max(size // 2, MAX_TURNS * THREADS), 1 << (n_qubits + 1) // 2
        state, adjoint = shared[:size], shared[size : 2 * size]
        # Addresses are far below 2^24, so they are exact as reals and need no array of their own.
        memory = (
            state,
            adjoint,
            shared[2 * size : tables],
            shared[tables : tables + 4 * half],
            shared[tables + 4 * half :],
        )
        for row in range(cuda.threadIdx.x, size, cuda.blockDim.x):
            state[row] = source[sample, row] if source.shape[0] else real(row == 0)
            adjoint[row] = adjoint_source[sample, row] if adjoint_source.shape[0] else real(0)
        cuda.syncthreads()
        for step in range(len(sweeps)):
            sweep = sweeps[len(sweeps) - 1 - step if reverse else step]
            if sweep["kind"] == TURN:
                turn(sweep, terms, masks, memory, angles[sample], out[sample], reverse)
            else:
                fill_tables(sweep, (terms, codes, masks), memory, angles[sample], cotangents[sample], reverse)
                diagonal(sweep, memory, reverse)
                if (sweep["kind"] == PHASE) == reverse:
                    collect(sweep, terms, codes, memory, out[sample])
        if sink.shape[0]:
            for row in range(cuda.threadIdx.x, size, cuda.blockDim.x):
                sink[sample, row] = adjoint[row] if reverse else state[row]

    return run_plan
