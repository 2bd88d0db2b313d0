"""The models that take states, on states and on ordinary data."""

from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from qiskit.quantum_info import Pauli, Statevector

import bulwarq as bq
from bulwarq.circuits import Circuit, Slot, ansatz, op
from bulwarq.circuits.convolutions import convolutional
from bulwarq.errors import InputError, LimitError, UnsupportedError
from tests.small_data import accuracy, blobs, state_clusters

STATES, TABLE = state_clusters(), blobs()
BUILDERS = {
    "amplitude": partial(bq.models.amplitude, n_layers=16, ansatz=14),
    "qcnn": bq.models.qcnn,
    "kernel": partial(bq.models.kernel, n_support=9),
    "mlp": bq.models.mlp,
    "custom": partial(bq.models.custom, circuit=ansatz(6, 3, 1), inputs=[]),
}
PAIRS = blobs((2,), n_classes=2)
UPLOADS = Circuit(
    2,
    [
        op("RY", 0, Slot(2)),
        op("RX", 1, Slot(0)),
        op("CRY", (0, 1), Slot(1)),
        op("RY", 0, Slot(2)),
        op("RX", 0, Slot(3)),
    ],
)


@pytest.mark.parametrize("data", [STATES, TABLE], ids=["states", "table"])
@pytest.mark.parametrize("kind", BUILDERS)
def test_a_model_learns_and_is_saved_and_retrained(kind, data, tmp_path):
    model = BUILDERS[kind](data)
    bq.train(model, data, epochs=15)
    assert accuracy(model, data.x_test, data.y_test) > 0.95
    bq.save(model, tmp_path / "m")
    loaded = bq.load(tmp_path / "m")
    assert loaded(data.x_test).equal(model(data.x_test))
    assert bq.retrain(loaded, data)(data.x_test).equal(model(data.x_test))


@pytest.mark.parametrize("kind", BUILDERS)
def test_relative_phases_count_and_the_global_phase_does_not(kind):
    model, x = BUILDERS[kind](STATES).double(), STATES.x_test.cdouble()
    torch.testing.assert_close(model(x * np.exp(0.7j)), model(x))
    assert not torch.allclose(model(x * torch.exp(1j * torch.arange(8))), model(x), atol=1e-3)
    assert model(x[:0]).shape == (0, 3)


@pytest.mark.parametrize(
    "build",
    [
        bq.models.reuploading,
        bq.models.hybrid,
        bq.models.convnet,
        bq.models.fourier,
        partial(bq.train_split, method="sealed"),
        partial(bq.train_split, method="stiq"),
    ],
)
def test_models_of_real_features_refuse_states(build):
    with pytest.raises(InputError, match="qcnn, amplitude, kernel, mlp or custom"):
        build(STATES)


@pytest.mark.parametrize("build", [bq.models.amplitude, bq.models.qcnn])
def test_states_and_real_unit_vectors_enter_as_they_are(build):
    real = torch.nn.functional.normalize(STATES.x_train.real)
    for data in STATES, bq.Dataset.from_arrays(real, STATES.y_train, real, STATES.y_train):
        assert build(data).encode(data.x_train)[1].equal(data.x_train)
    with pytest.raises(InputError, match="must have 3, not 4"):
        build(STATES, n_qubits=4)


@pytest.mark.parametrize("build", [bq.models.amplitude, bq.models.reuploading])
def test_a_layered_model_takes_an_ansatz(build):
    assert build(TABLE, n_qubits=3, n_layers=2, ansatz=9).circuit == ansatz(9, 3, 2)
    with pytest.raises(InputError, match="no ansatz 20"):
        build(TABLE, ansatz=20)


@pytest.mark.parametrize("n_qubits", range(2, 13))
def test_a_qcnn_shares_its_weights_and_never_touches_a_pooled_qubit(n_qubits):
    circuit, left = convolutional(n_qubits, 1, 2)
    n_poolings = (n_qubits - 1).bit_length() - 1
    assert (len(left), circuit.n_slots) == (2, 15 + 18 * n_poolings)
    pooled = set()
    for operation in circuit.operations:
        if operation.gate.startswith("CR"):
            pooled.add(operation.qubits[0])
        else:
            assert pooled.isdisjoint(operation.qubits)
    assert pooled == set(range(n_qubits)) - set(left)


@pytest.mark.parametrize("name", ["ising", "cluster"])
def test_a_qcnn_tells_the_phases_apart(name):
    data = bq.load_data(name)
    model = bq.models.qcnn(data)
    bq.train(model, data)
    assert accuracy(model, data.x_test, data.y_test) >= 0.98


@pytest.mark.parametrize("data", [STATES, TABLE], ids=["states", "table"])
def test_the_circuits_of_a_kernel_give_its_fidelities(data):
    model, x = bq.models.kernel(data, n_support=6), data.x_test[:4]
    sampled = model.on(bq.Simulator(shots=10**10, seed=0))
    torch.testing.assert_close(sampled.expectations(x), model.expectations(x), atol=1e-4, rtol=0)


def test_a_kernel_measures_fidelities_with_rows_of_every_class():
    model = bq.models.kernel(STATES, n_support=6)
    rows = model.expectations(STATES.x_train).argmax(0)
    assert Counter(STATES.y_train[rows].tolist()) == {0: 2, 1: 2, 2: 2}
    expected = abs(STATES.x_test.numpy().conj() @ STATES.x_train[rows].numpy().T) ** 2
    np.testing.assert_allclose(model.expectations(STATES.x_test), expected, atol=1e-5)


def test_a_kernel_refuses_exports_and_wide_inputs():
    for export in bq.to_pennylane, bq.to_qiskit, bq.to_qasm, bq.draw:
        with pytest.raises(UnsupportedError, match="runs one circuit"):
            export(bq.models.kernel(STATES))
    with pytest.raises(LimitError, match="at most 12"):
        bq.models.kernel(state_clusters(13, n_rows=6))


@pytest.mark.parametrize("kind", ["amplitude", "qcnn", "custom"])
def test_exports_of_a_model_of_states_agree_with_it(kind):
    model, x = BUILDERS[kind](STATES), STATES.x_test[:3]
    torch.testing.assert_close(bq.to_pennylane(model)(x), model(x), atol=1e-3, rtol=0)
    circuit = bq.to_qiskit(model, x[0])
    values = [Statevector(circuit).expectation_value(Pauli(p)) for p in circuit.metadata["observables"]]
    np.testing.assert_allclose(values, model.expectations(x)[0].detach(), atol=1e-4)
    assert "OPENQASM" in bq.to_qasm(model, x[0])
    assert all("Ψ" in bq.draw(model, row) for row in (None, x[0]))
    with pytest.raises(UnsupportedError, match="Give one input"):
        bq.to_qiskit(model)
    with pytest.raises(InputError, match="norm 2"):
        bq.to_qiskit(model, 2 * x[0])


def test_a_custom_model_puts_features_in_the_slots_named():
    model = bq.models.custom(PAIRS, UPLOADS, inputs=[Slot(2), 0], observables=["ZZ", "XI"], span=None)
    (a, b), (v, w) = PAIRS.x_test[0].tolist(), model.weight.tolist()
    expected = bq.Simulator().expectations(UPLOADS, [[b, v, a, w]], ["ZZ", "XI"])
    torch.testing.assert_close(model.expectations(PAIRS.x_test[:1]), expected.float())


def test_a_custom_model_is_proved_exported_and_audited(tmp_path):
    model, x, y = bq.models.custom(PAIRS, UPLOADS, inputs=[2, 0]), PAIRS.x_test[:8], PAIRS.y_test[:8]
    bq.train(model, PAIRS, epochs=15)
    bq.save(model, tmp_path / "m")
    loaded = bq.load(tmp_path / "m")
    assert bq.retrain(loaded, PAIRS)(x).equal(model(x))
    assert bq.certify(loaded, x, y, bq.Linf(1e-3)).certified_accuracy == 1
    torch.testing.assert_close(bq.to_pennylane(loaded)(x), model(x), atol=1e-3, rtol=0)
    assert bq.to_qiskit(loaded).num_parameters == 2
    assert len(bq.audit_theft(loaded, PAIRS, draws=2).shares) == 1


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        (PAIRS, {}, "where the features enter"),
        (PAIRS, {"inputs": 2}, "list of slots"),
        (PAIRS, {"inputs": [0, 0]}, "each once"),
        (PAIRS, {"inputs": [0, 4]}, "that gates use"),
        (PAIRS, {"inputs": [0, 1, 2]}, "data has 2 features"),
        (PAIRS, {"inputs": [0], "span": None}, "must list 2"),
        (PAIRS, {"inputs": [0], "span": -1}, "span is -1"),
        (PAIRS, {"inputs": [0], "observables": ["Z"]}, "each of 2 qubits"),
        (STATES, {"inputs": [0]}, "fill no slot"),
        (STATES, {}, "Give a circuit on 3"),
    ],
)
def test_a_custom_model_refuses_what_does_not_fit(data, settings, message):
    with pytest.raises(InputError, match=message):
        bq.models.custom(data, UPLOADS, **settings)


def test_the_theft_audit_finds_the_rows_that_a_kernel_sends():
    model = bq.models.kernel(TABLE, n_support=6)
    bq.train(model, TABLE, epochs=5)
    assert bq.audit_theft(model, TABLE, draws=2).training_rows_sent == 6
