import pickle

import pennylane as qml
import pytest
import torch

import bulwarq as bq
from bulwarq.circuits import GATES, Circuit, Slot, ansatz, check_observables, op
from bulwarq.errors import InputError, LimitError
from tests.random_circuits import random_angles

SLOTS = {
    (1, 2, 15): lambda n, layers: 2 * n * layers,
    (3, 4, 16, 17): lambda n, layers: (3 * n - 1) * layers,
    (5, 6): lambda n, layers: (n * n + 3 * n) * layers,
    (7, 8): lambda n, layers: (5 * n - 1) * layers,
    (9,): lambda n, layers: n * layers,
    (10,): lambda n, layers: n * (layers + 1),
    (11, 12): lambda n, layers: (4 * n - 4) * layers,
    (13, 14): lambda n, layers: 4 * n * layers,
    (18, 19): lambda n, layers: 3 * n * layers,
}


@pytest.mark.parametrize("numbers", SLOTS)
@pytest.mark.parametrize(("n_qubits", "n_layers"), [(4, 1), (6, 3)])
def test_the_19_circuits_have_the_published_number_of_parameters(numbers, n_qubits, n_layers):
    assert {ansatz(number, n_qubits, n_layers).n_slots for number in numbers} == {
        SLOTS[numbers](n_qubits, n_layers)
    }


@pytest.mark.parametrize(
    ("number", "pairs"),
    [
        (2, "32 21 10"),
        (5, "32 31 30 23 21 20 13 12 10 03 02 01"),
        (7, "10 32 21"),
        (15, "30 23 12 01 32 03 10 21"),
    ],
)
def test_entangling_patterns_on_four_qubits(number, pairs):
    gates = [o for o in ansatz(number, 4, 1).operations if len(o.qubits) == 2]
    assert ["".join(map(str, o.qubits)) for o in gates] == pairs.split()


@pytest.mark.parametrize("n_qubits", [1, 2, 5])
def test_strongly_entangling_layers_are_pennylanes(n_qubits):
    circuit = bq.circuits.strongly_entangling(n_qubits, 6)
    angles = random_angles(circuit, 1, 0).detach()
    template = qml.StronglyEntanglingLayers(angles.reshape(6, n_qubits, 3), range(n_qubits))
    torch.testing.assert_close(bq.Simulator().states(circuit, angles)[0], qml.matrix(template)[:, 0])


def test_every_angle_appears_in_one_factor_of_unit_span():
    for gate in GATES.values():
        with_angles = [factor for factor in gate.factors if factor.angle is not None]
        assert sorted(factor.angle for factor in with_angles) == list(range(gate.n_angles))
        assert all(factor.span == 1 for factor in with_angles)


def test_then_renumbers_the_later_slots():
    first, second = Circuit(1, [op("RX", 0, Slot(1))]), Circuit(2, [op("U3", 1, Slot(0), 0.5, Slot(0))])
    assert first.then(second) == Circuit(2, [op("RX", 0, Slot(1)), op("U3", 1, Slot(2), 0.5, Slot(2))])


def test_equal_circuits_hash_alike_even_after_pickling():
    circuit = ansatz(6, 3, 2)
    assert {circuit: "found"}[pickle.loads(pickle.dumps(ansatz(6, 3, 2)))] == "found"


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: op("Toffoli", (0, 1, 2)), "no gate 'Toffoli'"),
        (lambda: op("CNOT", (1, 1)), "2 distinct"),
        (lambda: op("RX", 0), "takes 1 angle"),
        (lambda: op("RX", 0, float("nan")), "finite"),
        (lambda: Slot(-1), "from 0"),
        (lambda: Circuit(2, [op("H", 2)]), "qubits are 0 to 1"),
        (lambda: Circuit(0, []), "from 1"),
        (lambda: ansatz(20, 4, 1), "no ansatz 20"),
        (lambda: ansatz(3, 4, 0), "at least one layer"),
        (lambda: check_observables("ZZ", 2), "a list"),
        (lambda: check_observables(["ZQZ"], 3), "I, X, Y or Z"),
        (lambda: check_observables(["Z"], 2), "each of 2 qubits"),
    ],
)
def test_mistakes_are_named(build, message):
    with pytest.raises(InputError, match=message):
        build()


@pytest.mark.parametrize(
    ("name", "n_qubits", "n_layers"), [(6, 32, 1024), (5, 10**9, 1), ("strongly-entangling", 8, 10**12)]
)
def test_an_absurd_size_is_refused_before_any_gate_is_built(name, n_qubits, n_layers):
    with pytest.raises(LimitError, match="200,000 gates"):
        ansatz(name, n_qubits, n_layers)
