import math

import numpy as np
import pennylane as qml
import pytest
import torch
from sympy import Rational, pi
from torch.testing import assert_close

import bulwarq as bq
from bulwarq.circuits import GATES, Circuit, Slot, op
from tests.pennylane_reference import pennylane_result
from tests.random_circuits import random_circuit, random_observables, random_state, with_gradients

BACKENDS = {
    "fast": bq.Simulator(),
    "portable": bq.Simulator(engine="portable"),
    "noisy": bq.Simulator(noise=bq.Noise(depolarizing=1e-15)),
    "shift rule": bq.Simulator(gradient="parameter-shift"),
    "device": bq.backends.PennyLane(qml.device("default.qubit")),
}
each_backend = pytest.mark.parametrize("backend", BACKENDS.values(), ids=BACKENDS)
each_precision = pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.float64, 1e-12)]
)


def of_every_size(shape, dtype, seed):
    """Half of them lie below 1e9, and the others reach the largest number of their type."""
    rng = np.random.default_rng(seed)
    top = np.where(rng.random(shape) < 0.5, 9, math.log10(torch.finfo(dtype).max) - 1e-6)
    return torch.tensor(rng.choice([-1, 1], shape) * 10 ** rng.uniform(0, top), dtype=dtype)


@each_backend
@each_precision
def test_values_and_gradients_match_pennylane_at_any_size(backend, dtype, tolerance):
    # PennyLane adds the angles of these two gates before it takes their sines.
    gates = [o for o in random_circuit(3, 5).operations if o.gate not in ("Rot", "U3")]
    circuit, observables = Circuit(3, gates), random_observables(3, 1)
    angles = of_every_size((6, circuit.n_slots), dtype, 0).requires_grad_()
    ours = backend.expectations(circuit, angles, observables).double()
    theirs = pennylane_result(circuit, angles.double(), observables)
    assert_close(with_gradients(ours, angles), with_gradients(theirs, angles), atol=tolerance, rtol=0)


@pytest.mark.parametrize("engine", ["fast", "portable"])
@pytest.mark.parametrize("gate", [gate for gate in GATES.values() if gate.n_angles], ids=lambda g: g.name)
@each_precision
def test_each_gate_keeps_its_global_phase_as_a_slot_and_as_a_constant(gate, engine, dtype, tolerance):
    simulator, state = bq.Simulator(engine=engine), random_state(1, 2).detach()
    qubits = range(gate.n_qubits)
    slotted = Circuit(2, [op(gate.name, qubits, *map(Slot, range(gate.n_angles)))])
    for row in of_every_size((4, gate.n_angles), dtype, gate.n_angles):
        exact = [[float((Rational(angle) % (4 * pi.evalf(400))).evalf(30)) for angle in row.tolist()]]
        expected = pennylane_result(slotted, torch.tensor(exact, dtype=float), state=state / state.norm())
        for circuit, angles in (slotted, row), (Circuit(2, [op(gate.name, qubits, *row.tolist())]), row[:0]):
            got = simulator.states(circuit, angles[None], state=state)
            assert_close(got, expected, atol=tolerance, rtol=0, check_dtype=False)


@each_backend
@pytest.mark.parametrize("constant", [1000.1, 123456789.123, -1.7e308])
def test_a_constant_need_not_fit_the_precision_of_the_angles(backend, constant):
    circuit = Circuit(1, [op("H", 0), op("Rot", 0, constant, 0.0, Slot(0)), op("S", 0)])
    expected = -math.sin(constant) * math.cos(0.5) - math.cos(constant) * math.sin(0.5)
    value = backend.expectations(circuit, torch.tensor([[0.5]]), ["X"])
    assert value.item() == pytest.approx(expected, abs=2e-6)


@pytest.mark.parametrize("gate", ["RY", "RZ"])
def test_many_rotations_by_one_slot_keep_their_digits(gate):
    circuit, angles = Circuit(1, [op("H", 0), *[op(gate, 0, Slot(0))] * 601]), torch.linspace(20, 32, 64)
    values = bq.Simulator().expectations(circuit, angles[:, None], ["X"])[:, 0]
    assert_close(values.double(), (601 * angles.double()).cos(), atol=5e-5, rtol=0)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.float64, 2e-15)])
def test_a_rotation_is_accurate_on_both_sides_of_the_limit(dtype, tolerance):
    angles = torch.cat([torch.linspace(-end, end, 2001, dtype=dtype) for end in (40, 1e4)])[:, None]
    values = bq.Simulator().expectations(Circuit(1, [op("RY", 0, Slot(0))]), angles, ["Z"])
    assert_close(values, angles.cos(), atol=tolerance, rtol=0)


def test_a_large_angle_changes_no_other_row():
    circuit = random_circuit(3, 0)
    angles = torch.linspace(-30, 30, 2 * circuit.n_slots).view(2, -1)
    beside = angles * torch.tensor([[1], [1e20]])
    assert torch.equal(*(bq.Simulator().expectations(circuit, a, ["XYZ"])[0] for a in (angles, beside)))


def test_higher_derivatives_and_torch_func_see_through_the_reduction():
    def z(angles):
        return bq.Simulator().expectations(Circuit(1, [op("RY", 0, Slot(0))]), angles, ["Z"]).sum()

    angles = torch.tensor([[3e12]])
    assert torch.func.jacfwd(z)(angles).item() == pytest.approx(-math.sin(angles.item()), abs=1e-6)
    for hessian in torch.func.hessian(z)(angles), torch.autograd.functional.hessian(z, angles):
        assert hessian.item() == pytest.approx(-math.cos(angles.item()), abs=1e-6)
