"""MindQuantum's mqvector, with its batched adjoint gradient on every core."""

import os
from timeit import timeit

import mindquantum as mq
import numpy as np

NAMES = {"CNOT": "X", "CZ": "Z", "CRX": "RX", "Phase": "PhaseShift"}


def prepare(case, angles, start):
    n, dtype = case.n_qubits, mq.complex64 if case.dtype == "float32" else mq.complex128
    circuit = mq.Circuit()
    for name, qubits, slots in case.simple_gates():
        gate = getattr(mq, NAMES.get(name, name))
        *controls, target = (n - 1 - qubit for qubit in qubits)
        circuit += (gate(f"p{slots[0]}") if slots else gate).on(target, controls)
    circuit.as_encoder()
    total = sum((mq.QubitOperator(f"Z{n - 1 - qubit}") for qubit in case.measured), mq.QubitOperator())
    hamiltonian = mq.Hamiltonian(total).astype(dtype)
    simulator = mq.Simulator("mqvector", n, dtype=dtype)
    workers = min(len(os.sched_getaffinity(0)), len(angles)) if start is None else 1
    with_gradient = simulator.get_expectation_with_grad(hamiltonian, circuit, parallel_worker=workers)
    bindings = (
        []
        if case.gradient
        else [
            mq.ParameterResolver(dict(zip(circuit.params_name, row, strict=True))) for row in angles.tolist()
        ]
    )

    def one_row(row):
        if start is not None:
            simulator.set_qs(start[row])
        if case.gradient:
            return with_gradient(angles[row : row + 1])
        return [simulator.get_expectation(hamiltonian, circuit, pr=bindings[row])], [0]

    def looped():
        values, gradients = map(np.concatenate, zip(*map(one_row, range(len(angles))), strict=True))
        return values.real.ravel(), gradients.real[:, 0] if case.gradient else None

    def batched():
        values, gradients = with_gradient(angles)
        return values.real.ravel(), gradients.real[:, 0] if case.gradient else None

    if start is not None:
        return looped
    if case.gradient:
        return batched
    # It batches only its gradient call, which on small states gives values sooner than a loop does.
    return looped if n > 11 else min(looped, batched, key=lambda call: timeit(call, number=1))
