import multiprocessing
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

import bulwarq as bq
from bulwarq.engine import workers
from tests.random_circuits import random_angles, with_gradients

CIRCUIT = bq.circuits.strongly_entangling(8, 8)


def simulate(seed, circuit=CIRCUIT, n_rows=100):
    angles = random_angles(circuit, n_rows, seed, torch.float32)
    values = bq.Simulator().expectations(circuit, angles, bq.circuits.z_on_each(circuit.n_qubits))
    return [tensor.detach() for tensor in with_gradients(values, angles)]


def assert_identical(got, expected):
    torch.testing.assert_close(list(got), list(expected), atol=0, rtol=0)


@pytest.fixture
def expected():
    """The results for seeds 0 to 7 on one thread. The test itself then has two."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    results = [simulate(seed) for seed in range(8)]
    torch.set_num_threads(2)
    yield results
    torch.set_num_threads(before)


@pytest.mark.parametrize("runtime", [workers.PARALLEL, 0], ids=["openmp", "python threads"])
def test_results_do_not_depend_on_threads(expected, runtime, monkeypatch):
    monkeypatch.setattr(workers, "PARALLEL", runtime)
    assert_identical(map(simulate, range(8)), expected)
    wide = [(bq.circuits.strongly_entangling(n, 1), n_rows) for n, n_rows in [(14, 5), (18, 1), (20, 2)]]
    on_two = [simulate(0, *case) for case in wide]
    torch.set_num_threads(1)
    assert_identical(on_two, [simulate(0, *case) for case in wide])


def test_several_threads_call_at_once(expected):
    with ThreadPoolExecutor(4) as pool:
        assert_identical(pool.map(simulate, range(8)), expected)


def test_a_spawned_process(expected):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert_identical(pool.submit(simulate, 3, CIRCUIT).result(120), expected[3])


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_workers_after_the_parent_used_its_threads(expected):
    simulate(0)
    loader = torch.utils.data.DataLoader(
        range(8), None, num_workers=2, collate_fn=simulate, multiprocessing_context="fork", timeout=120
    )
    assert_identical(loader, expected)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert_identical(pool.apply_async(simulate, [1]).get(120), expected[1])


def test_a_new_process_finds_the_kernel_on_disk():
    simulate(0)
    script = (
        "from tests.engine.test_concurrency import simulate; simulate(0); "
        "from bulwarq.engine.kernel import run_steps; "
        "print(len(run_steps.stats.cache_hits), len(run_steps.stats.cache_misses))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["1", "0"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_a_child_forked_after_torch_alone_used_its_threads():
    script = """
import multiprocessing, torch, bulwarq as bq
def child():
    circuit = bq.circuits.strongly_entangling(10, 2)
    return bq.Simulator().expectations(circuit, torch.zeros(64, 60), ["Z" * 10]).sum().item()
torch.set_num_threads(2)
torch.ones(10**6).cos()
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(round(pool.apply_async(child).get(120)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "64"


def test_two_stalls_close_together_keep_short_runs_on_one_thread_for_a_while(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 100.0)
    monkeypatch.setattr(workers, "time", clock)
    stalls, short, long = workers._Stalls(), 1, 2
    for cost, seconds in (long, 0.1), (short, 1e-4), (short, 4e-3):
        stalls.note(cost, seconds)
    assert not stalls.advises_one_thread(short)
    stalls.note(short, 4e-3)
    assert (stalls.advises_one_thread(short), stalls.advises_one_thread(long)) == (True, False)
    clock.monotonic = lambda: 101.0
    assert not stalls.advises_one_thread(short)


def test_runs_that_a_thread_misses_are_stalls_even_if_none_was_ever_quick(monkeypatch):
    monkeypatch.setattr(workers, "time", SimpleNamespace(monotonic=lambda: 100.0))
    for absent in False, True:
        stalls = workers._Stalls()
        for _ in range(2):
            stalls.note(1, 8e-3, absent)
        assert stalls.advises_one_thread(1) == absent
