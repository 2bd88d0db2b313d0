import math

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close

import bulwarq as bq
from bulwarq.circuits import ANSATZES, GATES, Circuit, Operation, Slot, ansatz, op, z_on_each
from bulwarq.engine import dispatch, fast, stages
from bulwarq.engine.reduction import reduce_circuit
from tests.pennylane_reference import pennylane_result
from tests.random_circuits import (
    random_angles,
    random_circuit,
    random_observables,
    random_state,
    with_gradients,
)

FAST, PORTABLE = bq.Simulator(), bq.Simulator(engine="portable")
both_engines = pytest.mark.parametrize("simulator", [FAST, PORTABLE], ids=["fast", "portable"])


@pytest.mark.parametrize("n_qubits", range(1, 13))
@pytest.mark.parametrize("from_zero", [True, False])
def test_random_circuits_match_pennylane(n_qubits, from_zero):
    circuit, observables = random_circuit(n_qubits, n_qubits, 3), random_observables(n_qubits, n_qubits)
    angles = random_angles(circuit, 3, n_qubits)
    state = None if from_zero else random_state(3, n_qubits)
    inputs = [angles] if from_zero else [angles, state]
    unit = None if from_zero else state / state.norm(dim=1, keepdim=True)
    expected = with_gradients(pennylane_result(circuit, angles, observables, unit), *inputs)
    for simulator in FAST, PORTABLE:
        for dtype, tolerance in (torch.float64, 1e-10), (torch.float32, 1e-4):
            values = simulator.expectations(circuit, angles.to(dtype), observables, state=state)
            assert values.dtype == dtype
            assert_close(with_gradients(values.double(), *inputs), expected, atol=tolerance, rtol=0)


@both_engines
@pytest.mark.parametrize("gate", GATES.values(), ids=GATES)
def test_each_gate_has_pennylanes_matrix_and_global_phase(gate, simulator):
    circuit = Circuit(2, [op(gate.name, (1, 0)[: gate.n_qubits], *map(Slot, range(gate.n_angles)))])
    angles, basis = random_angles(circuit, 4, 0), torch.eye(4, dtype=torch.complex128)
    assert_close(
        simulator.states(circuit, angles, state=basis), pennylane_result(circuit, angles, state=basis)
    )


@pytest.mark.parametrize("seed", range(48))
def test_every_layout_matches_the_portable_engine(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    n_qubits, n_rows = int(rng.integers(9, 12) if seed % 4 else rng.integers(1, 9)), rng.choice([1, 3, 21])
    monkeypatch.setattr(fast, "_DEEP_KEPT_BYTES", 0)
    monkeypatch.setattr(fast, "_KEPT_BYTES", rng.choice([0, 2**30]))
    monkeypatch.setattr(stages, "BLOCK_BITS", int(rng.integers(5, 9)))
    monkeypatch.setattr(dispatch, "LARGE_BITS", rng.choice([9, 20]))
    dtype, tolerance = [(torch.float64, 1e-11), (torch.float32, 1e-4)][rng.integers(2)]
    circuit, observables = random_circuit(n_qubits, 100 + seed, 2), random_observables(n_qubits, seed, 7)
    angles, state = random_angles(circuit, n_rows, seed, dtype), random_state(n_rows, n_qubits)
    real = state.real.detach().requires_grad_()

    def results(simulator):
        return [
            with_gradients(simulator.expectations(circuit, angles, observables), angles),
            with_gradients(simulator.expectations(circuit, angles, observables, state=real), angles, real),
            with_gradients(simulator.expectations(circuit, angles, observables, state=real.detach()), angles),
            with_gradients(simulator.states(circuit, angles), angles),
            with_gradients(simulator.states(circuit, angles, state=state), angles, state),
            with_gradients(simulator.states(circuit, angles, state=state.detach()), angles),
        ]

    assert_close(results(FAST), results(PORTABLE), atol=tolerance, rtol=0)


@pytest.mark.parametrize("n_qubits", [3, 13, 20])
@pytest.mark.parametrize("scale", [1e-30, 7.0, 1e30])
def test_the_size_of_start_amplitudes_does_not_matter(n_qubits, scale):
    circuit = bq.circuits.strongly_entangling(n_qubits, 1)
    angles, state = (
        random_angles(circuit, 2, 0, torch.float32),
        random_state(2, n_qubits).real.detach().float(),
    )
    scaled = state * torch.tensor([[1.0], [scale]])
    ours, expected = (
        with_gradients(FAST.expectations(circuit, angles, z_on_each(n_qubits), state=start), angles)
        for start in (scaled, state / state.norm(dim=1, keepdim=True))
    )
    assert_close(ours, expected, atol=1e-5, rtol=0)
    for fault, message in (0.0, "Row 1 has only zero"), (math.nan, "first: row 1"):
        with pytest.raises(bq.BulwarqError, match=message):
            FAST.expectations(circuit, angles, ["Z" * n_qubits], state=state * torch.tensor([[1.0], [fault]]))


def test_only_the_light_cone_of_the_observables_is_simulated():
    circuit, observables = ansatz(9, 12, 2), z_on_each(12)[:2]
    assert reduce_circuit(circuit, observables, True).n_bits == 4
    angles = random_angles(circuit, 2, 0)
    assert_close(
        *(with_gradients(s.expectations(circuit, angles, observables), angles) for s in (FAST, PORTABLE))
    )


@pytest.mark.parametrize("name", ANSATZES)
@pytest.mark.parametrize("n_qubits", [1, 2, 5, 10])
def test_layered_circuits_match_the_portable_engine(name, n_qubits):
    circuit = ansatz(name, n_qubits, 3 if n_qubits < 10 else 2)
    angles, observables = random_angles(circuit, 2, 0), z_on_each(n_qubits)[:2]
    ours, theirs = (
        with_gradients(s.expectations(circuit, angles, observables), angles) for s in (FAST, PORTABLE)
    )
    assert_close(ours, theirs, atol=1e-12, rtol=0)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float64, 1e-13)])
def test_multiples_of_pi_where_a_factored_cosine_vanishes(dtype, tolerance):
    circuit = bq.circuits.strongly_entangling(6, 4)
    steps = torch.randint(-2, 3, (32, circuit.n_slots), generator=torch.Generator().manual_seed(0))
    steps[0] = 1
    angles = (steps.to(dtype) * math.pi).requires_grad_()
    ours = with_gradients(FAST.expectations(circuit, angles, z_on_each(6)).double(), angles)
    theirs = with_gradients(PORTABLE.expectations(circuit, angles.double(), z_on_each(6)), angles)
    assert_close(ours, theirs, atol=tolerance, rtol=0)


@both_engines
def test_mixed_second_derivative_is_complete(simulator):
    w, x = torch.tensor(1.2, requires_grad=True), torch.tensor(0.5, requires_grad=True)
    value = simulator.expectations(Circuit(1, [op("RY", 0, Slot(0))]), (w * x).reshape(1, 1), ["Z"])
    (by_x,) = torch.autograd.grad(value.sum(), x, create_graph=True)
    assert torch.autograd.grad(by_x, w)[0].item() == pytest.approx(-1.0598, abs=1e-4)


def test_second_derivatives_where_the_start_depends_on_the_angles():
    circuit = random_circuit(2, 0, repeats=1, n_slots=4)
    angles = random_angles(circuit, 1, 0)
    assert torch.autograd.gradgradcheck(
        lambda a: FAST.expectations(circuit, a, ["XZ"], state=a.cos()), angles
    )


@pytest.mark.parametrize("n_qubits", [3, 12])
def test_backward_can_run_twice(n_qubits):
    circuit = bq.circuits.strongly_entangling(n_qubits, 2)
    angles = random_angles(circuit, 1, 0)
    total = FAST.expectations(circuit, angles, z_on_each(n_qubits)).sum()
    first, second = (torch.autograd.grad(total, angles, retain_graph=True)[0] for _ in range(2))
    assert first.abs().max() > 0
    assert torch.equal(first, second)


def test_forward_mode_and_torch_func_see_through_the_engine():
    def z(angles):
        return FAST.expectations(Circuit(1, [op("RY", 0, Slot(0))]), angles, ["Z"]).sum()

    angles = torch.tensor([[0.3]])
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(z(forward_ad.make_dual(angles, torch.ones(1, 1)))).tangent
    for derivative in tangent, torch.func.grad(z)(angles), torch.func.jacrev(z)(angles):
        assert derivative.item() == pytest.approx(-math.sin(0.3))


def test_numpy_integers_and_lists_make_the_same_circuit():
    circuit = Circuit(
        np.int64(2), [Operation("RX", [np.int8(0)], [Slot(np.int64(0))]), op("CNOT", np.arange(2))]
    )
    assert FAST.expectations(circuit, [[0.3]], ["IZ"]).item() == pytest.approx(math.cos(0.3))


@pytest.mark.parametrize("seed", range(10))
def test_runs_of_h_rx_and_rz_that_the_planner_shortens(seed):
    rng = np.random.default_rng(seed)
    names = rng.choice(["H", "RX", "RZ", "CZ"], 60, p=[0.4, 0.25, 0.25, 0.1])
    circuit = Circuit(
        2,
        [
            op(name, rng.permutation(2)[: GATES[name].n_qubits], *[Slot(i)][: GATES[name].n_angles])
            for i, name in enumerate(names)
        ],
    )
    angles = random_angles(circuit, 2, seed)
    assert_close(*(with_gradients(s.states(circuit, angles), angles) for s in (FAST, PORTABLE)))


@pytest.mark.parametrize("noise", [None, bq.Noise(depolarizing=0.0123)])
def test_batched_cotangents_hessians_and_compiled_callers(noise):
    circuit, simulator = bq.circuits.strongly_entangling(2, 1), bq.Simulator(noise=noise)
    angles = random_angles(circuit, 2, 0).detach()

    def values(angles):
        return simulator.expectations(circuit, angles, ["ZI", "XY"])

    assert torch.func.hessian(values)(angles).abs().max() > 0
    expected = torch.func.jacrev(values)(angles)
    for vectorize in False, True:
        assert_close(torch.autograd.functional.jacobian(values, angles, vectorize=vectorize), expected)
    assert_close(torch.compile(values, backend="eager")(angles), values(angles))


@pytest.mark.parametrize("simulator", [FAST, PORTABLE, bq.Simulator(noise=bq.Noise(readout=0.1))])
@pytest.mark.parametrize(
    ("size", "dtype"), [(3e38, torch.float32), (1e-40, torch.complex64), (1e-60, torch.float64)]
)
def test_amplitudes_at_the_ends_of_their_range(simulator, size, dtype):
    circuit = bq.circuits.strongly_entangling(2, 1)
    request = circuit, random_angles(circuit, 1, 0, torch.float32), ["ZI", "XY"]
    scaled, plain = (torch.tensor([value, value, value, 0], dtype=dtype) for value in (size, 1))
    assert_close(*(simulator.expectations(*request, state=state) for state in (scaled, plain)))


def test_a_large_flat_state_keeps_its_digits():
    norm = PORTABLE.expectations(Circuit(20, []), [[]], ["X" * 20], state=torch.full((2**20,), 0.3))
    assert norm.item() == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize(
    ("n_qubits", "options"), [(14, {"shots": 10}), (8, {"noise": bq.Noise(readout=0.1)})]
)
def test_a_blank_row_is_named_though_rows_go_in_chunks(n_qubits, options):
    state = torch.ones(70, 2**n_qubits).index_fill(0, torch.tensor(66), 0)
    with pytest.raises(bq.BulwarqError, match="Row 66"):
        bq.Simulator(**options).expectations(Circuit(n_qubits, []), [[]] * 70, ["Z" * n_qubits], state=state)


def test_a_second_derivative_too_large_for_memory_is_refused():
    circuit = bq.circuits.strongly_entangling(22, 1)
    angles = torch.zeros(20_000, circuit.n_slots, requires_grad=True)
    values = FAST.expectations(Circuit(22, circuit.operations[:22]), angles, ["Z" + "I" * 21])
    with pytest.raises(bq.BulwarqError, match="GiB"):
        torch.autograd.grad(values.sum(), angles, create_graph=True)
