"""Whatever cannot be imported is attacked as its author wrote it."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pennylane as qml
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from qiskit import QuantumCircuit
from qiskit.primitives import BackendSamplerV2
from qiskit.providers import BackendV2, Options
from qiskit.providers.basic_provider import BasicSimulator
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier
from torch import nn
from torch.testing import assert_close

import bulwarq as bq
from bulwarq.errors import BulwarqError, InputError, UnsupportedError
from bulwarq.models.calling import find_calling
from bulwarq.models.seeds import seeded
from tests.toy_models import Wrapped

X = np.random.default_rng(0).random((66, 3))
Y = (X[:, 0] > X[:, 1]).astype(int)
DATA = bq.Dataset.from_arrays(X[:60], Y[:60], X[60:], Y[60:], bounds=(0, 1), class_names=["low", "high"])
ROWS, LABELS, THREAT = DATA.x_test, DATA.y_test, bq.Linf(0.1)
W = np.array([[-2.0, 2.0], [2.0, -2.0], [0.0, 0.0]])
ROBUST = (ROWS[:, 0] - ROWS[:, 1]).abs() > 2 * THREAT.eps  # for the logits x @ W


def linear():
    layer = nn.Linear(3, 2, bias=False)
    layer.weight.data = torch.tensor(W.T).float()
    return layer


def one_sample(layer, x):
    assert x.ndim == 1
    return layer(x)


HABITS = {
    "squeeze": lambda layer, x: layer(x).squeeze().log_softmax(dim=1),
    "view": lambda layer, x: layer(x.view(1, -1)),
    "first row only": lambda layer, x: layer(x[:1, :]),
    "first row for all": lambda layer, x: layer(x[0, :]).expand(len(x), 2),
    "one sample": one_sample,
}


def with_habit(name):
    layer = linear()
    return Wrapped(lambda x: HABITS[name](layer, x), layer)


@pytest.mark.parametrize("habit", HABITS)
def test_a_module_needs_no_wrapper_and_no_batch_size_however_it_takes_rows(habit):
    source = with_habit(habit)
    assert 0 < ROBUST.sum() < len(ROWS)
    result = bq.evaluate(source, ROWS, LABELS, THREAT)
    assert result.robust.equal(ROBUST)
    assert ("batch-dependent" in {found.code for found in result.findings}) == (habit == "first row for all")
    assert (linear()(bq.attacks.FGSM()(source, ROWS, LABELS, THREAT)).argmax(1) == LABELS).equal(ROBUST)
    votes = [
        bq.certify_smoothed(model, ROWS[:1], LABELS[:1], sigma=1, n_select=10, n_certify=50).votes
        for model in (source, linear())
    ]
    assert votes[0].equal(votes[1])
    assert_close(bq.import_model(source, DATA)(ROWS).softmax(1), linear()(ROWS).softmax(1))


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.sampled_from([*HABITS]), st.integers(1, 6), st.none() | st.integers(1, 5))
def test_any_number_of_rows_gets_the_answers_of_a_loop(habit, n_rows, batch_size):
    source = with_habit(habit)
    calling = find_calling(source, ROWS[:n_rows], batch_size)
    assert_close(calling(source, ROWS[:n_rows]).softmax(1), linear()(ROWS[:n_rows]).softmax(1))


def test_shots_neither_pass_for_mixed_rows_nor_hide_them():
    def sampled(chance):
        return torch.binomial(torch.full_like(chance, 100), chance.contiguous()) / 100

    for rows in DATA.x_train.split(6):
        assert not find_calling(lambda x: sampled(x[:, :1]), rows).mixes_rows
    assert find_calling(lambda x: sampled(x[:1, :1]).expand(len(x), 1), DATA.x_train).mixes_rows


def test_a_model_with_no_answer_for_a_row_alone_or_with_two_is_refused():
    with pytest.raises(UnsupportedError, match="answer of its own"):
        bq.audit(nn.Sequential(nn.BatchNorm1d(3, track_running_stats=False), linear()), DATA)

    def first(x):
        return x[0].sum() - 1

    with pytest.raises(InputError, match="one sample differently from a batch of one"):
        bq.evaluate(first, ROWS, LABELS, THREAT)


@pytest.mark.parametrize(
    ("backward", "code"), [(lambda slope: -slope, "wrong-gradients"), (lambda _: int("x"), "no-gradients")]
)
def test_a_hand_written_gradient_is_not_trusted(backward, code):
    class Step(torch.autograd.Function):
        @staticmethod
        def forward(_, x):
            return torch.tensor([x[0, :].tolist()])

        @staticmethod
        def backward(_, slope):
            return backward(slope)

    layer, broken = linear(), ~ROBUST
    result = bq.evaluate(Wrapped(lambda x: layer(Step.apply(x)), layer), ROWS[broken], LABELS[broken], THREAT)
    assert code in {found.code for found in result.findings}
    assert result.robust_accuracy == 0


def test_a_classical_module_is_audited_as_it_is_and_left_as_found(tmp_path):
    with seeded(0):
        source = nn.Sequential(linear(), nn.Dropout(0.5), nn.Softmax(1))
    audit = bq.audit(source, DATA, THREAT)
    direct = bq.evaluate(source, ROWS, LABELS, bq.Linf(0.1, bounds=(0, 1)))
    assert audit.robustness.evaluation.adversarial.equal(direct.adversarial)
    assert (audit.model.kind, audit.model.n_weights, audit.model.saveable) == ("Sequential", 6, False)
    assert "no circuit" in audit.robustness.no_proof
    assert all(part.training for part in source.modules())
    with pytest.raises(UnsupportedError, match="No model file can hold this Sequential"):
        bq.save(bq.import_model(source, DATA), tmp_path / "m.safetensors")


def test_a_quantum_module_that_fails_on_one_row_falls_back_and_says_so():
    @qml.qnode(qml.device("default.qubit"))
    def circuit(inputs):
        qml.AngleEmbedding(inputs, range(3))
        return qml.probs(0)

    declared = bq.import_model(Wrapped(lambda x: circuit(x).squeeze().log_softmax(1)), DATA).declaration()
    assert "on one row, with IndexError" in declared.untraced


def test_training_changes_the_module_itself_and_write_back_fills_another():
    source, other = with_habit("view"), with_habit("view")
    model = bq.import_model(source, DATA)
    bq.train(model, DATA, defense=bq.defenses.Adversarial(THREAT), epochs=1)
    assert not torch.allclose(source(ROWS[:1]), other(ROWS[:1]))
    for target in source, other:
        model.write_back(target)
        assert_close(target(ROWS[:1]), model(ROWS[:1]))
    with pytest.raises(InputError, match="does not have the weights"):
        model.write_back(nn.Linear(3, 3))


def test_a_lone_score_fitted_to_zeros_and_ones_needs_its_threshold():
    source = Wrapped(lambda x: 0.5 + (x[:, 0] - x[:, 1]) / 4)
    with pytest.raises(InputError, match=r"with threshold=0\.5"):
        bq.import_model(source, DATA)
    assert bq.audit(source, DATA, THREAT, threshold=0.5).robustness.evaluation.robust.equal(ROBUST)


@pytest.mark.parametrize("array", [np.array, jnp.array, lambda w: torch.tensor(w).float()])
def test_a_function_gets_the_arrays_of_its_own_library(array):
    def classifier(x, w, bias, n_used):
        assert isinstance(w["layers"][0], type(x))
        assert x.ndim == 1
        return [x[:n_used] @ w["layers"][0][:n_used, k] + bias for k in (0, 1)]

    weights = {"w": {"layers": [array(W)]}, "bias": 0.5, "n_used": 2}
    model = bq.import_model(classifier, DATA, weights=weights)
    assert_close(model(ROWS), linear()(ROWS) + 0.5)
    assert model.declaration().source == "classifier"
    if not isinstance(weights["w"]["layers"][0], torch.Tensor):
        with pytest.raises(UnsupportedError, match="nothing to write back"):
            model.write_back(weights)
        return
    bq.train(model, DATA, epochs=1)
    assert weights["w"]["layers"][0].equal(array(W))
    model.write_back(weights)
    assert not weights["w"]["layers"][0].equal(array(W))
    assert_close(torch.stack(classifier(ROWS[0], **weights)), model(ROWS)[0])


def test_a_signed_score_of_numpy_weights_is_not_taken_for_a_probability():
    model = bq.import_model(lambda x, w: w[0] + w[1] * np.sin(x[:, 2]), DATA, weights={"w": [0.5, 0.1]})
    assert model.declaration().outputs.meaning == "score"


class Signs:
    """It has no `classes_`, and scores that are of no use."""

    def predict(self, x):
        return np.where(x[:, :1] > x[:, 1:2], 1, -1)

    def decision_function(self, x):
        return x[:, 1] - x[:, 0]


def test_predict_decides_every_row_whatever_the_scores_say():
    names = np.array(["b", "c", "a"])[X[:60].argmax(1)]
    points = torch.rand(2000, 3, generator=torch.Generator().manual_seed(0))
    for estimator in SVC(), SVC(decision_function_shape="ovo"), DecisionTreeClassifier(random_state=0):
        predicted = estimator.fit(X[:60], names).predict(points.double().numpy())
        model = bq.import_model(estimator, X[:60])
        assert model.declaration().class_names == ("a", "b", "c")
        assert (estimator.classes_[model(points).argmax(1)] == predicted).all()

    class Cautious(LogisticRegression):
        def predict(self, x):
            return (self.predict_proba(x)[:, 1] > 0.53).astype(int)

    cautious = Cautious().fit(X, Y)
    scores = bq.import_model(cautious, DATA)(points)
    parted = cautious.predict(points.numpy()) != cautious.predict_proba(points.numpy()).argmax(1)
    assert parted.any()
    assert (scores.argmax(1).numpy() == cautious.predict(points.double().numpy())).all()
    assert len(scores.unique()) > 100  # so they still guide a search


def test_an_estimator_goes_into_every_direct_call():
    assert bq.evaluate(Signs(), ROWS, LABELS, THREAT).robust.equal(ROBUST)
    fitted = LogisticRegression(C=100).fit(X[:60], 2 * Y[:60] + 5)
    found = bq.attacks.Square()(fitted, ROWS, LABELS, THREAT)
    exact = np.abs(fitted.decision_function(ROWS.numpy())) > THREAT.eps * np.abs(fitted.coef_).sum()
    assert ((fitted.predict(found.numpy()) == 2 * LABELS.numpy() + 5) == exact).all()
    matrix = bq.transfer_matrix([fitted, linear()], ROWS, LABELS, THREAT, attack=bq.attacks.Square())
    assert matrix.accuracy[0][0] == pytest.approx(exact.mean())
    smoothed = bq.certify_smoothed(fitted, ROWS[ROBUST], LABELS[ROBUST], sigma=0.05, n_certify=100)
    assert smoothed.predictions.equal(LABELS[ROBUST])
    with pytest.raises(UnsupportedError, match="could not be imported"):
        bq.certify(fitted, ROWS, LABELS, THREAT)


def test_labels_and_columns_are_matched_by_name():
    table = pd.DataFrame(X, columns=["a", "b", "c"])
    picking = make_column_transformer((StandardScaler(), ["a", "b"]))
    fitted = make_pipeline(picking, LogisticRegression())
    labels = np.array(["low", "high"])[Y]
    data = replace(DATA, schema=DATA.schema.model_copy(update={"feature_names": ("a", "b", "c")}))
    assert bq.import_model(fitted.fit(table, labels), data)(ROWS).argmax(1).equal(LABELS)
    with pytest.raises(InputError, match="same order"):
        bq.import_model(fitted.fit(table[["c", "b", "a"]], labels), data)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (LogisticRegression(), "not fitted"),
        (LinearRegression().fit(X, Y), "does not show what its classes are"),
        (LogisticRegression().fit(X[:, :2], Y), "expecting 2 features"),
        (nn.Linear(5, 2), "cannot be multiplied"),
        (lambda x: np.removed(x), "AttributeError.*removed"),
    ],
)
def test_a_source_that_cannot_run_shows_its_own_exception(source, message):
    with pytest.raises(BulwarqError, match=message):
        bq.audit(source, DATA)


class Billed(BackendV2):
    target, max_circuits, jobs = BasicSimulator().target, None, 0

    @classmethod
    def _default_options(cls):
        return Options()

    def run(self, *_, **__):
        Billed.jobs += 1


class BilledDevice(qml.devices.Device):
    def execute(self, *_, **__):
        Billed.jobs += 1


@pytest.mark.parametrize(
    "spend",
    [
        lambda: Billed().run(QuantumCircuit(1)),
        lambda: BackendSamplerV2(backend=Billed()).run([QuantumCircuit(1, 1)]).result(),
        lambda: qml.QNode(lambda: qml.probs(0), BilledDevice(wires=1))(),
    ],
)
def test_nothing_is_sent_to_a_remote_device(spend):
    class Spending(Signs):
        def predict(self, x):
            spend()
            return super().predict(x)

    for source in Spending(), Wrapped(lambda x: (x.tolist(), spend(), x[:, :2])[-1]):
        with pytest.raises(UnsupportedError, match="may be remote"):
            bq.audit(source, DATA)
    assert Billed.jobs == 0
