"""Ways of writing a model that could pass the checks on clean rows, or that once broke an import."""

import jax.numpy as jnp
import numpy as np
import pennylane as qml
import pytest
import torch
from numpy.testing import assert_allclose

import bulwarq as bq
from bulwarq.errors import InputError

X = np.c_[np.r_[np.linspace(0.2, 1, 8), np.linspace(2.1, 3, 8)], np.full(16, 0.1)]
Y = (X[:, 0] < np.pi / 2).astype(int)
DATA = bq.Dataset.from_arrays(X[::2], Y[::2], X[1::2], Y[1::2])
ROWS = torch.tensor(X)


@qml.qnode(qml.device("default.qubit", wires=1))
def circuit(x, w):
    qml.RY(x[0] + w[0] * x[1], 0)
    return qml.expval(qml.Z(0))


def imported(function, **options):
    return bq.import_model(function, DATA, weights={"w": np.array([0.3])}, **options)


def outputs(model):
    return model(ROWS).detach()[:, -1]


def test_compiled_code_gets_plain_arrays_beside_the_users_own():
    def function(x, w):
        angles = np.empty(2)
        angles[:] = x + np.random.default_rng(0).normal(0, 0.1, 2)  # this calls np.empty too
        return circuit(angles, w)

    model = imported(function)
    assert not model.declaration().untraced
    assert_allclose(outputs(model), [function(x, [0.3]) for x in X], atol=1e-9)


def test_an_option_that_tracing_lacks_does_not_pick_the_users_except_branch():
    def function(x, w):
        try:
            clipped = np.clip(x, -50, 50, dtype=float)
        except TypeError:
            clipped = x
        return circuit(clipped, w)

    assert "numpy.clip" in imported(function).declaration().untraced


@pytest.mark.parametrize("kind", [lambda above: above, int, bool])
def test_a_function_may_return_whether_it_is_class_1(kind):
    model = imported(lambda x, w: kind(circuit(x, w) > 0))
    assert outputs(model).tolist() == Y.tolist()


@pytest.mark.parametrize("kind", [np.asarray, float])
def test_labels_are_not_read_as_scores(kind):
    def function(x, w):
        return kind(np.where(circuit(x, w) > 0, 2.0, 1.0))

    with pytest.raises(InputError, match="class numbers, such as 2"):
        imported(function)
    model = imported(function, threshold=1.5)
    assert model.outputs.scores(model(ROWS)).argmax(1).tolist() == Y.tolist()


def test_a_direct_evaluation_refuses_labels_too():
    with pytest.raises(InputError, match="class numbers, such as 2"):
        bq.evaluate(lambda x: 1.0 + (x[:, 0] < np.pi / 2), ROWS, Y, bq.Linf(0.1))


def test_jax_may_add_at_an_index_and_round(tmp_path):
    def function(x, w):
        return circuit(x.at[jnp.array([0, 0, 1, 5])].add(jnp.r_[x, w, 9.0]), jnp.round(5 * w + 1))

    model = bq.import_model(function, DATA, weights={"w": jnp.array([0.25])})
    bq.save(model, tmp_path / "model.safetensors")
    assert_allclose(outputs(model), [function(jnp.array(x), jnp.array([0.25])) for x in X], atol=1e-5)


class Estimator:
    def __init__(self, cut):
        self.cut, self.classes_, self.w_, self.b_ = cut, [0, 1], np.array([0.3]), 0.0

    def decision_function(self, rows):
        return np.array([circuit(x, self.w_) for x in rows]) + self.b_

    def predict(self, rows):
        return (self.decision_function(rows) > self.cut).astype(int)


@pytest.mark.parametrize("cut", [0, 0.01, -0.1])
def test_a_tuned_threshold_is_kept_though_no_clean_row_shows_it(cut):
    estimator = Estimator(cut)
    model = bq.import_model(estimator, DATA)
    assert bool(model.declaration().untraced) == bool(cut)
    near = np.c_[np.linspace(1.4, 1.8, 60), np.zeros(60)]
    scores = model.outputs.scores(model(torch.tensor(near)))
    assert scores.argmax(1).tolist() == estimator.predict(near).tolist()


def test_weights_may_have_the_textbooks_names():
    assert list(bq.import_model(Estimator(0), DATA).source_weights()) == ["w_", "b_"]


def test_an_estimator_in_torch_is_not_blamed_for_our_arrays():
    class InTorch(Estimator):
        def decision_function(self, rows):
            return torch.stack([circuit(x, self.w_) for x in torch.as_tensor(rows)]).numpy()

    estimator = InTorch(0)
    estimator.w_ = torch.tensor([0.3])
    assert "between NumPy and torch" in bq.import_model(estimator, DATA).declaration().untraced


def test_a_branch_on_the_inputs_type_is_the_one_that_numpy_takes():
    def function(x, w):
        return circuit(np.clip(x, -50, 50) if isinstance(x, np.ndarray) else x, w)

    model, far = imported(function), np.array([[70.0, 0.1]])
    assert not model.declaration().untraced
    assert_allclose(model(far).detach()[0, -1], function(far[0], [0.3]), atol=1e-9)
