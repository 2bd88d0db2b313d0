import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

pytest.importorskip("numba_cuda")

from numba import cuda as numba_cuda

import bulwarq as bq
from bulwarq.engine import cuda, cuda_kernel, portable
from tests.random_circuits import random_angles


def test_the_kernel_matches_the_portable_engine_in_the_simulator():
    environment = os.environ | {"NUMBA_ENABLE_CUDASIM": "1"}
    command = [sys.executable, "-m", "tests.engine.cuda_on_cpu"]
    assert subprocess.check_output(command, env=environment, text=True).strip() == "agrees"


@pytest.mark.parametrize(
    ("real", "capability", "reverse"),
    [(np.float32, 8, False), (np.float32, 9, True), (np.float64, 8, True), (np.float64, 9, False)],
)
def test_the_kernel_compiles_to_ptx(real, capability, reverse, monkeypatch):
    from numba.cuda import dispatcher, types
    from numba.cuda.np.numpy_support import from_dtype

    # Numba asks the card which version to compile device functions for.
    card = SimpleNamespace(compute_capability=(capability, 0))
    monkeypatch.setattr(dispatcher, "get_current_device", lambda: card)
    tables = [types.Array(dtype, 2, "C") for dtype in (types.int32, types.int32, types.float64)]
    matrices = [types.Array(from_dtype(np.dtype(real)), 2, "C")] * 6
    signature = types.void(*tables, types.int64, types.int64, *matrices)
    kernel = cuda_kernel.build(real().itemsize, reverse).py_func
    ptx, _ = numba_cuda.compile_ptx(kernel, signature, cc=(capability, 0))
    assert f".target sm_{capability}0" in ptx
    assert ".shared" in ptx


def test_a_state_too_large_for_shared_memory_goes_to_the_portable_engine():
    circuit = bq.circuits.strongly_entangling(12, 1)
    angles = random_angles(circuit, 1, 0, torch.float32)
    assert cuda.fits(11, angles)
    assert torch.equal(cuda.states(circuit, angles, None), portable.states(circuit, angles, None))
