import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA
from sklearn.preprocessing import MinMaxScaler

import bulwarq as bq
from tests.split.providers import Provider, accuracy


def test_the_front_is_pca_then_scaling_on_the_training_rows_alone(digits):
    front = bq.models.hybrid(replace(digits, x_test=digits.x_test * 0)).front
    train, test = (x.flatten(1).double().numpy() for x in (digits.x_train, digits.x_test))
    pca = PCA(8, svd_solver="full").fit(train)
    expected = MinMaxScaler((0, math.pi)).fit(pca.transform(train)).transform(pca.transform(test))
    np.testing.assert_allclose(front(digits.x_test.flatten(1)), expected, atol=2e-3)


def test_components_with_no_variance_are_not_blown_up():
    x = torch.randn(60, 2, generator=torch.manual_seed(0)).repeat(1, 5)
    data = bq.Dataset.from_arrays(x, x[:, 0] > 0, x, x[:, 0] > 0)
    features = bq.models.hybrid(data).front(x + 0.01 * torch.randn_like(x))
    torch.testing.assert_close(features[:, 2:], torch.full((60, 6), math.pi / 2))


def test_columns_in_wildly_different_units_count_alike():
    wine = bq.load_data("wine")
    units = 10.0 ** torch.arange(-6, 7)
    scaled = bq.Dataset.from_arrays(wine.x_train * units, wine.y_train, wine.x_test * units, wine.y_test)
    plain, other = (bq.models.hybrid(data)(data.x_test) for data in (wine, scaled))
    torch.testing.assert_close(plain, other, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("encoding", "gates"), [("rz", "H RZ H RZ"), ("rx", "RX RY"), ("ry", "RY RX")])
def test_expectations_match_pennylane(digits, encoding, gates):
    qml = pytest.importorskip("pennylane")
    model = bq.models.hybrid(digits, encoding=encoding, n_layers=2).double()
    features = model.front(model.rows(digits.x_test[:5]))

    @qml.qnode(qml.device("default.qubit"))
    def reference():
        for qubit in range(4):
            own = iter(features[:, qubit::4].T)
            for gate in gates.split():
                qml.H(qubit) if gate == "H" else getattr(qml, gate)(next(own), qubit)
        qml.StronglyEntanglingLayers(model.weight.view(2, 4, 3), range(4))
        return [qml.expval(qml.Z(qubit)) for qubit in range(4)]

    torch.testing.assert_close(model.expectations(digits.x_test[:5]), torch.stack(reference(), 1))


@pytest.mark.parametrize("ansatz", bq.circuits.ANSATZES)
def test_every_ansatz_learns(digits, ansatz):
    model = bq.models.hybrid(digits, ansatz=ansatz, n_layers=2)
    bq.train(model, digits, epochs=10, batch_size=100)
    assert accuracy(model, digits) > 0.5


@pytest.mark.parametrize(
    ("inputs", "weights", "slots"), [(True, False, range(8)), (False, True, range(8, 20))]
)
def test_only_the_angles_that_need_a_gradient_are_paid_for(digits, inputs, weights, slots):
    model, provider = bq.models.hybrid(digits, n_layers=1).requires_grad_(weights), Provider()
    x = digits.x_test[:3].clone().requires_grad_(inputs)
    wanted = x if inputs else model.weight
    measured, exact = (torch.autograd.grad(m(x).sum(), wanted) for m in (model.on(provider), model))
    assert provider.received[0][-1] == list(slots)
    torch.testing.assert_close(measured, exact, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ansatz": 20}, "no ansatz 20"),
        ({"n_components": 65}, "only 64 features"),
        ({"n_qubits": 0}, "n_qubits is 0"),
        ({"encoding": "amplitude"}, "'rz', 'rx', 'ry' or"),
        ({"ansatz": 5, "n_qubits": 32, "n_layers": 1000}, "past the limit"),
    ],
)
def test_bad_settings_are_refused(digits, options, message):
    with pytest.raises(bq.BulwarqError, match=message):
        bq.models.hybrid(digits, **options)
