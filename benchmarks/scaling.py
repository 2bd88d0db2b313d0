"""How the engine scales: with threads, beside a busy process, with rows, and in memory; and how it starts."""

import itertools
import os
import subprocess
import sys
import tempfile

import torch

import bulwarq as bq
from benchmarks.peers import ours
from benchmarks.race import case_of
from benchmarks.timing import mean_seconds

SIZES = (
    (8, 32, 20),
    (8, 32, 256),
    (8, 32, 10_000),
    (5, 4, 10_000),
    (13, 3, 256),
    (17, 3, 64),
    (20, 2, 20),
    (22, 2, 4),
)
ROUNDS = 5
MEMORY = """
import sys, torch, bulwarq as bq
def peak(): return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024
def run(n_qubits, n_rows):
    circuit = bq.circuits.strongly_entangling(n_qubits, 2)
    angles = torch.rand(n_rows, circuit.n_slots, requires_grad=True)
    bq.Simulator().expectations(circuit, angles, ["Z" * n_qubits]).sum().backward()
torch.set_num_threads(1)
run(3, 1)
before, n_qubits = peak(), int(sys.argv[1])
run(n_qubits, int(sys.argv[2]))
print((peak() - before) / (8 << n_qubits))
"""
FIRST_PREDICTION = """
import sys, time, torch
start = time.perf_counter()
import bulwarq as bq
bq.load(sys.argv[1])(torch.rand(1, 16, 16))
print(time.perf_counter() - start)
"""


def call_for(n_qubits, n_layers, n_rows):
    case = case_of(bq.circuits.strongly_entangling(n_qubits, n_layers), n_rows)
    return ours.prepare(case, *case.inputs())


def bare_call_for(n_qubits, n_layers, n_rows):
    """The same without the sum over the observables, which torch spreads over its threads."""
    circuit, simulator = bq.circuits.strongly_entangling(n_qubits, n_layers), bq.Simulator()
    angles, ones = torch.rand(n_rows, circuit.n_slots, requires_grad=True), torch.ones(n_rows, 4)
    observables = bq.circuits.z_on_each(n_qubits)[:4]
    return lambda: torch.autograd.grad(simulator.expectations(circuit, angles, observables), angles, ones)


def in_turns(*runs):
    """Return the mean seconds of each (threads, call). They take turns, as a shared host's speed drifts."""
    totals = [0.0] * len(runs)
    for _, (place, (n_threads, call)) in itertools.product(range(ROUNDS), enumerate(runs)):
        torch.set_num_threads(n_threads)
        totals[place] += mean_seconds(call, 0.4, at_least=1) / ROUNDS
    return totals


def in_a_new_process(script, *arguments, **environment):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return float(subprocess.check_output(command, env=os.environ | environment))


def main():
    print("Qubits, layers, rows: two threads against one; the cost of one busy process beside two;")
    print("and that cost when the call holds no operation of torch's own")
    for size in SIZES:
        call, bare = call_for(*size), bare_call_for(*size)
        quiet = in_turns((1, call), (2, call), (2, bare))
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
            costs = mean_seconds(call, 2) / quiet[1], mean_seconds(bare, 2) / quiet[2]
            busy.kill()
        print(f"  {size!s:16}", *(f"{ratio:6.2f}x" for ratio in (quiet[0] / quiet[1], *costs)))
    few, many = in_turns(*((2, call_for(8, 32, n_rows)) for n_rows in (2_000, 20_000)))
    print(f"Ten times the rows: {many / few:.1f}x the time")
    for size in (20, 1), (20, 2), (20, 9), (23, 3):
        print(f"Qubits and rows {size}: {in_a_new_process(MEMORY, *size):.1f} state vectors on one thread")
    with tempfile.TemporaryDirectory() as folder:
        bq.save(bq.models.reuploading(bq.load_data("symbols")), path := f"{folder}/model.safetensors")
        cold, *warm = (in_a_new_process(FIRST_PREDICTION, path, NUMBA_CACHE_DIR=folder) for _ in range(4))
    print(
        f"From importing torch to a first prediction: {sorted(warm)[1]:.2f} s, or {cold:.1f} s with no cache"
    )


if __name__ == "__main__":
    main()
