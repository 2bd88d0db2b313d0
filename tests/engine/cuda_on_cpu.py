"""Cross-checks of the CUDA kernel's logic. `test_cuda.py` runs this file under Numba's CUDA simulator."""

import contextlib
import sys
import threading

import torch
from numba import cuda as numba_cuda
from numba.cuda.simulator.kernelapi import FakeCUDAModule
from torch.testing import assert_close

from bulwarq.circuits import strongly_entangling
from bulwarq.engine import cuda, portable
from tests.random_circuits import (
    random_angles,
    random_circuit,
    random_observables,
    random_state,
    with_gradients,
)


def check(circuit, dtype, tolerance, n_rows=2):
    n_qubits = circuit.n_qubits
    angles, observables = (
        random_angles(circuit, n_rows, n_qubits, dtype),
        random_observables(n_qubits, n_qubits),
    )
    state = random_state(n_rows, n_qubits)

    def results(engine):
        start = (state / state.norm(dim=1, keepdim=True)).to(dtype.to_complex())
        return [
            with_gradients(engine.expectations(circuit, angles, observables, None), angles),
            with_gradients(engine.states(circuit, angles, start), angles, start),
        ]

    assert_close(results(cuda), results(portable), atol=tolerance, rtol=0)


class Warp:
    """The simulator has no shuffles, and its barrier is slow. A block is one warp, so these stand in."""

    barrier, slots = threading.Barrier(32, timeout=120), [[None] * 32, [None] * 32]

    def syncthreads(self):
        Warp.barrier.wait()

    def shfl_sync(self, mask, value, source):
        thread = threading.current_thread()
        thread.buffer = not getattr(thread, "buffer", False)
        Warp.slots[thread.buffer][self.threadIdx.x] = value
        Warp.barrier.wait()
        return Warp.slots[thread.buffer][int(source)]

    def shfl_xor_sync(self, mask, value, bits):
        return self.shfl_sync(mask, value, self.threadIdx.x ^ int(bits))


if __name__ == "__main__":
    sys.setswitchinterval(1e-5)  # the simulator polls its threads
    for name in "syncthreads", "shfl_sync", "shfl_xor_sync":
        setattr(FakeCUDAModule, name, getattr(Warp, name))
    numba_cuda.gpus = [contextlib.nullcontext()]
    cuda._as_cuda_array, cuda._stream = lambda matrix: matrix.detach().numpy(), lambda device: 0
    check(random_circuit(1, 1, repeats=1), torch.float32, 1e-4)
    check(random_circuit(3, 3, repeats=1), torch.float64, 1e-10)
    check(strongly_entangling(9, 1), torch.float64, 1e-10, n_rows=1)
    print("agrees")
