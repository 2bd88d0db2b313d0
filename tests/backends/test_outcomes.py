"""Outcome probabilities on every backend, against PennyLane and Qiskit."""

import numpy as np
import pennylane as qml
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from qiskit import QuantumCircuit
from qiskit.quantum_info import DensityMatrix, Statevector
from qiskit_aer import AerSimulator
from qiskit_aer.noise import amplitude_damping_error
from torch.testing import assert_close

import bulwarq as bq
from bulwarq.backends import Cost, PennyLane, Qiskit, simulator
from bulwarq.backends.outcomes import outcome_probabilities, zero_probability
from bulwarq.circuits import Circuit, Slot, op
from bulwarq.convert.to_pennylane import pennylane_operations
from bulwarq.convert.to_qiskit import qiskit_circuit
from bulwarq.errors import InputError, LimitError
from tests.backends.test_every_backend import every_backend, near
from tests.random_circuits import random_angles, random_circuit, random_state

SMALL = Circuit(
    3, [op("RY", 0, Slot(0)), op("CNOT", (0, 1)), op("RX", 2, Slot(1)), op("X", 1), op("RY", 1, 1)]
)
ANGLES = torch.tensor([[0.4, 2.0], [1.9, 0.7]], dtype=torch.float64)


class OnlyPauliStrings:
    """A user's own backend."""

    def expectations(self, circuit, angles, observables, *, state=None, wrt=None):
        assert type(observables) is tuple
        return bq.Simulator().expectations(circuit, angles, observables, state=state, wrt=wrt)


def by_pennylane(circuit, angles, qubits, state=None):
    wires = range(circuit.n_qubits)

    @qml.qnode(qml.device("default.qubit", wires=wires))
    def run():
        if state is not None:
            qml.StatePrep(state / state.norm(dim=1, keepdim=True), wires)
        pennylane_operations(circuit, angles, wires)
        return qml.probs(qubits)

    return run()


def assert_same_with_gradients(found, expected, *inputs):
    assert_close(found, expected)
    weights = torch.arange(found.numel()).sin().reshape(found.shape).to(found)
    assert_close(*(torch.autograd.grad(v, inputs, weights, retain_graph=True) for v in (found, expected)))


@settings(max_examples=12)
@given(st.data(), st.sampled_from([2, 4, 8, 10]), st.integers(0, 99))
def test_any_qubits_in_any_order_match_qiskit(data, n_qubits, seed):
    qubits = data.draw(st.permutations(range(n_qubits)))[data.draw(st.integers(0, n_qubits - 1)) :]
    circuit = random_circuit(n_qubits, seed, repeats=1)
    angles = random_angles(circuit, 2, seed)
    states = [Statevector(qiskit_circuit(circuit, row)) for row in angles.tolist()]
    expected = np.array([state.probabilities(qubits[::-1]) for state in states])
    near(bq.Simulator().probabilities(circuit, angles, qubits), expected, 1e-10)
    near(zero_probability(bq.Simulator(), circuit, angles), [abs(s.data[0]) ** 2 for s in states], 1e-10)


@pytest.mark.parametrize("backend", [bq.Simulator(), bq.Simulator(engine="portable"), OnlyPauliStrings()])
@pytest.mark.parametrize("qubits", [[2, 0], [1, 2, 0]])
def test_gradients_by_angles_and_state_match_pennylane(backend, qubits):
    torch.manual_seed(0)
    angles, state = ANGLES.clone().requires_grad_(), random_state(2, 3).to(torch.cdouble).requires_grad_()
    found = outcome_probabilities(backend, SMALL, angles, qubits, state=state)
    assert_same_with_gradients(found, by_pennylane(SMALL, angles, qubits, state), angles, state)
    zero = zero_probability(backend, SMALL, angles, state=state)
    assert_same_with_gradients(zero, by_pennylane(SMALL, angles, range(3), state)[:, 0], angles, state)


def test_the_zero_outcome_has_second_derivatives():
    angles = ANGLES.clone().requires_grad_()
    assert torch.autograd.gradgradcheck(lambda a: zero_probability(bq.Simulator(), SMALL, a), angles)


def test_chunks_change_nothing(monkeypatch):
    monkeypatch.setattr(simulator, "_CHUNK_AMPLITUDES", 16)
    angles, state = random_angles(SMALL, 5, 0).requires_grad_(), random_state(5, 3).to(torch.cdouble)
    found = bq.Simulator().probabilities(SMALL, angles, state=state)
    assert_same_with_gradients(found, by_pennylane(SMALL, angles, range(3), state), angles)
    monkeypatch.setattr(simulator, "_GRAPH_AMPLITUDES", 16)
    assert_same_with_gradients(bq.Simulator().probabilities(SMALL, angles, state=state), found, angles)


@every_backend
@pytest.mark.parametrize("n_rows", [1, 2])
def test_every_backend_measures_outcomes_and_their_gradients(make, tolerance, n_rows):
    angles, backend = ANGLES[:n_rows].clone().requires_grad_(), make(gradient="parameter-shift")
    found, expected = backend.probabilities(SMALL, angles, [2, 1]), by_pennylane(SMALL, angles, [2, 1])
    near(found, expected, tolerance)
    near(*(torch.autograd.grad(values[:, 1].sum(), angles)[0] for values in (found, expected)), tolerance)
    near(zero_probability(backend, SMALL, angles), by_pennylane(SMALL, angles, range(3))[:, 0], tolerance)
    assert backend.probabilities(SMALL, angles[:0]).shape == (0, 8)


@pytest.mark.parametrize("shots", [None, 50])
def test_a_circuit_without_angles_gives_a_row_for_each(shots):
    backend, flip = PennyLane(qml.device("default.qubit"), shots=shots), Circuit(2, [op("X", 1)])
    near(backend.probabilities(flip, torch.empty(3, 0)), [[0, 1, 0, 0]] * 3, 1e-6)


def test_a_device_runs_one_circuit_per_row_and_gives_whole_counts():
    backend = Qiskit(AerSimulator(), shots=64)
    counts = 64 * backend.probabilities(SMALL, ANGLES)
    assert backend.spent == Cost(jobs=1, circuits=2, shots=128)
    assert torch.equal(counts, counts.round())
    assert counts.sum(1).tolist() == [64, 64]


def test_shots_are_one_multinomial_draw_or_one_binomial():
    angles, backend = ANGLES[1:].expand(4000, -1), bq.Simulator(shots=20, seed=0)
    exact = by_pennylane(SMALL, ANGLES, range(3))[1]
    drawn, zero = backend.probabilities(SMALL, angles), zero_probability(backend, SMALL, angles)
    near(drawn.sum(1), torch.ones(4000), 1e-12)
    near(20 * drawn.T.cov(), exact.diag() - exact.outer(exact), 0.02)
    near(20 * zero, (20 * zero).round(), 1e-12)
    near(torch.stack([zero.mean(), 20 * zero.var()]), [exact[0], exact[0] * (1 - exact[0])], 0.01)


def test_noise_matches_qiskits_density_matrix():
    circuit, noisy = Circuit(2, [op("RY", 0, 2.0), op("CNOT", (0, 1))]), QuantumCircuit(2)
    damping = amplitude_damping_error(0.2).to_quantumchannel()
    noisy.ry(2.0, 0)
    noisy.append(damping, [0])
    noisy.cx(0, 1)
    for qubit in range(2):
        noisy.append(damping, [qubit])
    misread = np.array([[0.9, 0.1], [0.1, 0.9]])
    expected = np.kron(misread, np.eye(2)) @ DensityMatrix(noisy).probabilities([1, 0])
    backend = bq.Simulator(noise=bq.Noise(amplitude_damping=0.2, readout=[0.1, 0]))
    near(backend.probabilities(circuit, torch.empty(1, 0))[0], expected, 1e-6)
    near(zero_probability(backend, circuit, torch.empty(1, 0)), expected[:1], 1e-6)


@pytest.mark.parametrize("qubits", [[], [0, 0], [3], [-1], [0.5], "01", 2])
def test_bad_qubits_are_refused(qubits):
    with pytest.raises(InputError, match="qubits is"):
        bq.Simulator().probabilities(SMALL, ANGLES, qubits)


def test_too_many_outcomes_are_refused():
    wide, angles = Circuit(21, []), torch.empty(1, 0)
    with pytest.raises(LimitError, match="up to 20 qubits"):
        bq.Simulator().probabilities(wide, angles)
    with pytest.raises(LimitError, match="only Pauli strings"):
        zero_probability(OnlyPauliStrings(), wide, angles)
