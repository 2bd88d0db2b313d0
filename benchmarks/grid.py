"""Bulwarq against every peer on a grid of circuits, sizes, batches, modes and precisions.

    python -m benchmarks.grid OUT.csv [QUBITS ...]

Rows are added to OUT.csv as they finish, and a summary of the whole file follows. A float32 cell takes
the peer's better precision. A cell is left out if the fastest library needs over 10 s.
"""

import csv
import itertools
import math
import sys
from collections import defaultdict
from pathlib import Path

import pandas as pd

from benchmarks.race import LIBRARIES, case_of, run
from bulwarq.circuits import Circuit, Slot, ansatz, op

LAYERS = {2: 4, 5: 6, 9: 4, 13: 3, 16: 3, 19: 2, 24: 1}  # by number of qubits
BATCHES = 1, 20, 256, 10_000
LIMIT = 10.0  # seconds
ENOUGH = 0.04  # seconds after which a library that goes row by row has spread its fixed costs
COLUMNS = ["family", "qubits", "batch", "mode", "dtype", "ours", "library", "library_seconds", "jax_seconds"]


def zz_feature_map(n_qubits, n_layers):
    """Qiskit's ZZ feature map with full entanglement, then RY, since the map alone leaves <Z> flat."""
    slots, operations = map(Slot, itertools.count()), []
    for _ in range(min(n_layers, 2)):
        operations += [gate for q in range(n_qubits) for gate in (op("H", q), op("Phase", q, next(slots)))]
        for pair in itertools.combinations(range(n_qubits), 2):
            operations += [op("CNOT", pair), op("Phase", pair[1], next(slots)), op("CNOT", pair)]
    return Circuit(n_qubits, operations + [op("RY", q, next(slots)) for q in range(n_qubits)])


def imported_qasm(n_qubits, n_layers):
    """Qiskit's EfficientSU2, written as OpenQASM 3 and read back."""
    import tempfile

    from qiskit import qasm3
    from qiskit.circuit.library import efficient_su2

    import bulwarq as bq

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "circuit.qasm")
        path.write_text(qasm3.dumps(efficient_su2(n_qubits, reps=n_layers, parameter_prefix="p")))
        names = [parameter.name for parameter in qasm3.load(path).parameters]
        return bq.from_qasm(path, inputs=names).circuit


def families(n_qubits):
    n_layers = LAYERS[n_qubits]
    entangling = ansatz("strongly-entangling", n_qubits, n_layers)
    yield "strongly entangling", entangling, {"entangling_layers": n_layers}
    yield "amplitude", entangling, {"entangling_layers": n_layers, "amplitudes": True}
    for number in 6, 9, 14:
        yield f"circuit {number}", ansatz(number, n_qubits, n_layers), {}
    yield "circuit 9, all read", ansatz(9, n_qubits, n_layers), {"n_measured": n_qubits}  # no gate to skip
    yield "ZZ map", zz_feature_map(n_qubits, n_layers), {}
    yield "QASM", imported_qasm(n_qubits, n_layers), {}


def row_by_row_seconds(peer, case, seen, limit):
    """Time a library whose cost grows with the rows, on as many as spread its fixed costs, and scale that."""
    n_rows = case.n_rows
    if seen:
        rows, seconds = seen[-1]
        if seconds > ENOUGH:  # a lone row may have left MindQuantum's second worker idle
            return seconds * n_rows / (max(rows, 2) if peer == "mindquantum" else rows)
        n_rows, limit = min(n_rows, max(4, 2 * math.ceil(ENOUGH * rows / seconds))), LIMIT
    return measured(peer, case._replace(n_rows=n_rows), seen, limit) * case.n_rows / n_rows


def batched_seconds(peer, case, seen, limit):
    """Time a broadcasting peer on the whole batch, unless half its cost for each further row rules it out."""
    if len(seen) > 1 and math.isfinite(seen[-1][1]):
        (few, less), (rows, seconds) = seen[-2:]
        if (
            seconds + (seconds - less) / (rows - few) * (case.n_rows - rows) / 2 > limit
            and seconds > 2 * less
        ):
            return math.inf
    if seen and case.n_qubits >= 16 and seen[-1][1] * case.n_rows / seen[-1][0] / 4 > limit:
        return math.inf  # a large state is all arithmetic, so broadcasting saves next to nothing
    return measured(peer, case, seen, limit)


def measured(peer, case, seen, limit):
    result = run(peer, case, against=seen.reference, limit=limit, budget=0.03)
    seen.append((case.n_rows, result["seconds"] if result else math.inf))
    return seen[-1][1]


class Timings(list):
    """One peer's (rows, seconds) on the batches so far, and the results that it must match."""

    reference = None


def cells(circuit, gradient, extras):
    """Yield a row of the table for each batch and precision."""
    seen, reference = defaultdict(Timings), None
    for batch in BATCHES:
        best, jax = (math.inf, ""), math.inf
        for dtype in "float64", "float32":
            case = case_of(circuit, batch, gradient=gradient, dtype=dtype, **extras)
            if not reference or (batch == 20 and circuit.n_qubits <= 16):
                reference = run("ours", case, budget=0)
            for peer, name in LIBRARIES.items():
                seen[peer, dtype].reference = reference
                timer = batched_seconds if peer == "default_qubit" else row_by_row_seconds
                best = min(best, (timer(peer, case, seen[peer, dtype], min(LIMIT, best[0])), name))
            if best[0] > LIMIT:
                continue
            if batch >= 20 and circuit.n_qubits <= 16:
                seen["jax", dtype].reference = reference
                jax = min(jax, batched_seconds("jax_baseline", case, seen["jax", dtype], LIMIT))
            yield batch, dtype, run("ours", case, against=reference, budget=0.03)["seconds"], *best[::-1], jax
        if best[0] > LIMIT:
            return


def summarise(path):
    table = pd.read_csv(path).drop_duplicates(COLUMNS[:5], keep="last")
    table["ratio"], table["jax_ratio"] = table.library_seconds / table.ours, table.jax_seconds / table.ours
    batched = (table.batch >= 20) & (table.qubits <= 16)
    tiny = (table.ours < 200e-6) | (table.ratio > 1)
    met = (table.ratio >= batched * 13 + 2) | (tiny & (table.library_seconds < 1e-3))
    met &= (table.jax_ratio >= 5) | (
        (table.jax_seconds < 1e-3) & ((table.ours < 200e-6) | (table.jax_ratio > 1))
    )
    spread = table.pivot_table("ratio", "qubits", "batch", lambda r: f"{r.min():.1f} / {r.median():.0f}")
    print(f"Times faster than the fastest library, worst / median, over {len(table)} cells:\n{spread}")
    print(f"Worst against JAX: {table.jax_ratio.min():.1f}x. Cells that miss their target:")
    print(table[~met].to_string(index=False))


def main():
    path = Path(sys.argv[1])
    with path.open("a", newline="", buffering=1) as file:
        writer = csv.writer(file)
        if not file.tell():
            writer.writerow(COLUMNS)
        for n_qubits in map(int, sys.argv[2:] or LAYERS):
            for (family, circuit, extras), mode in itertools.product(
                families(n_qubits), ("forward", "gradient")
            ):
                for batch, *rest in cells(circuit, mode == "gradient", extras):
                    writer.writerow([family, n_qubits, batch, mode, *rest])
    summarise(path)


if __name__ == "__main__":
    main()
