"""Estimators in the style of scikit-learn that call QNodes in their own code."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pennylane as qml
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import MinMaxScaler
from sklearn.utils import check_array

import bulwarq as bq
from bulwarq.errors import BulwarqError, InputError, UnsupportedError
from bulwarq.interop.estimators import estimator_source
from bulwarq.interop.recording import import_source

X = np.random.default_rng(0).uniform(10, 30, (24, 2))
Y = (X[:, 0] > 20).astype(int)
DATA = bq.Dataset.from_arrays(X[:16], Y[:16], X[16:], Y[16:])


@qml.qnode(qml.device("default.qubit", wires=2))
def circuit(angles, x):
    qml.AngleEmbedding(x, range(2), rotation="Y")
    qml.CNOT([1, 0])
    qml.RY(angles[0], 0)
    return qml.expval(qml.Z(0))


class InNumPy(ClassifierMixin, BaseEstimator):
    def __init__(self, output_weight=2.0):
        self.output_weight, self.params_ = output_weight, None

    def fit(self, x, y):
        self.classes_, self.scaler = np.unique(y), MinMaxScaler((-1, 2)).fit(x)
        self.params_ = {"angles": np.array([0.4]), "bias": -0.1, "n_layers": 1}
        self.losses_ = np.array([0.7, 0.5])
        return self

    def forward(self, x):
        return np.array([circuit(self.params_["angles"], row) for row in x]) + self.params_["bias"]

    def predict_proba(self, x):
        self.last_rows = self.scaler.transform(check_array(x))
        z = self.forward(self.last_rows) / self.output_weight
        return np.c_[(1 - z) / 2, (1 + z) / 2]

    def predict(self, x):
        return self.classes_[self.predict_proba(x).argmax(1)]


class InJax(InNumPy):
    def fit(self, x, y):
        super().fit(x, y).params_.update(angles=jnp.array([0.4]), bias=jnp.array(-0.1))
        # It reads its weights from `self`, so a compiled copy goes stale.
        self.forward = jax.jit(jax.vmap(lambda x: circuit(self.params_["angles"], x) + self.params_["bias"]))
        return self


@pytest.mark.parametrize("kind", [InNumPy, InJax])
def test_an_estimator_is_imported_hardened_and_written_back(kind):
    estimator = kind().fit(X, 2 * Y - 1)
    before, attributes = estimator.predict_proba(X), dict(vars(estimator))
    model = bq.import_model(estimator, DATA)
    assert [(k, id(v)) for k, v in vars(estimator).items()] == [(k, id(v)) for k, v in attributes.items()]
    assert list(model.source_weights()) == ["params_.angles", "params_.bias"]
    assert model.encoding == "affine"
    rows = torch.tensor(X).to(model.like)
    assert_allclose(model(rows).detach(), before, atol=1e-5)

    bq.train(model, DATA, epochs=2, defense=bq.defenses.Adversarial(bq.Linf(0.5)))
    model.write_back(estimator)
    assert_allclose(model(rows).detach(), estimator.predict_proba(X), atol=1e-5)
    assert not np.allclose(before, estimator.predict_proba(X), atol=1e-4)


def test_the_decision_function_comes_first_and_must_agree_with_predict():
    class Scored(InNumPy):
        cut = 0.0

        def decision_function(self, x):
            return self.predict_proba(x)[:, 1] - 0.5 - self.cut

    estimator = Scored().fit(X, Y)
    found = bq.import_model(estimator, DATA)(torch.tensor(X)).detach()
    assert_allclose(found[:, 0], estimator.decision_function(X), atol=1e-9)
    estimator.cut = 0.2
    with pytest.raises(UnsupportedError, match="another class than the model's own predict"):
        import_source(estimator_source(estimator), DATA)


def test_the_estimators_own_exception_is_shown():
    estimator = InJax().fit(X, Y)
    estimator.forward = jax.vmap(lambda x: qml.removed_template(x))
    with pytest.raises(BulwarqError, match=r"AttributeError: .*removed_template"):
        bq.import_model(estimator, DATA)


def test_columns_in_another_order_than_its_scaler_saw_are_refused():
    estimator = InNumPy().fit(pd.DataFrame(X, columns=["width", "height"]), Y)
    data = bq.Dataset.from_arrays(X[:16], Y[:16], X[16:], Y[16:], feature_names=["height", "width"])
    with pytest.raises(InputError, match="fitted to the columns"):
        bq.import_model(estimator, data)


def test_an_unfitted_estimator_is_refused():
    with pytest.raises(InputError, match="This InJax is not fitted"):
        bq.import_model(InJax(), DATA)


def test_a_classical_estimator_is_left_to_the_fallback():
    with pytest.raises(UnsupportedError, match="runs no circuit"):
        import_source(estimator_source(LogisticRegression().fit(X, Y)), DATA)
