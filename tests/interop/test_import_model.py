"""What `import_model` does for a source from any library."""

from dataclasses import replace

import numpy as np
import pennylane as qml
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from qiskit.circuit.library import z_feature_map
from torch import nn
from torch.testing import assert_close

import bulwarq as bq
from bulwarq.errors import InputError, ThresholdError, UnsupportedError
from bulwarq.interop.classes import class_order
from bulwarq.interop.libraries import source_of
from bulwarq.interop.recording import import_source
from bulwarq.interop.sources import DecisionRule
from bulwarq.interop.weights import mapped, named_tensors, store
from bulwarq.models import Outputs

X = np.linspace(0.2, 2.9, 120)[np.random.default_rng(3).permutation(120), None]
Y = (X[:, 0] < np.pi / 2).astype(int)
DATA = bq.Dataset.from_arrays(X[:60], Y[:60], X[60:], Y[60:], class_names=["far", "near"])


@qml.qnode(qml.device("default.qubit", wires=1))
def circuit(inputs, turn):
    qml.RY(inputs[..., 0] + turn, 0)
    return qml.expval(qml.Z(0))


class Cosine(nn.Module):
    """Gives `scale * cos(x) + shift`, and a positive cosine is class 1."""

    def __init__(self, scale=1.0, shift=0.0):
        super().__init__()
        self.turn, self.scale, self.shift = nn.Parameter(torch.zeros(())), scale, shift

    def forward(self, x):
        return (self.scale * circuit(x, self.turn) + self.shift).float()


def with_rule(classes, predict, **changes):
    rule = DecisionRule(classes, predict)
    return replace(source_of(Cosine()), rule=rule, outputs=Outputs("score"), **changes)


def test_a_score_fitted_to_zeros_and_ones_stops_the_import_until_its_threshold_is_given():
    source = Cosine(0.9, 0.5)  # a third of class 0 lies below 0, so that threshold is not hopeless
    with pytest.raises(InputError, match=r"threshold=0\.5"):
        bq.import_model(source, DATA)
    assert bq.audit(source, DATA, threshold=0.5, theft=False).clean_accuracy == 1
    assert bq.audit(source, DATA, threshold=0, theft=False).clean_accuracy < 0.85


def test_a_threshold_is_refused_where_it_would_be_ignored():
    with pytest.raises(InputError, match="has 2 outputs"):
        bq.import_model(nn.Sequential(Cosine(), nn.Unflatten(0, (-1, 1)), nn.Linear(1, 2)), DATA, threshold=1)
    with pytest.raises(InputError, match="Bulwarq's own"):
        bq.import_model(bq.models.reuploading(DATA), DATA, threshold=0.5)


def test_an_estimators_labels_are_put_in_the_order_of_the_data():
    model = import_source(with_rule(["near", "far"], lambda x: (np.cos(x[:, 0]) > 0).astype(int)), DATA)
    assert (model(DATA.x_test).argmax(1) == 1 - DATA.y_test).all()


@pytest.mark.parametrize(
    ("names", "labels", "order"),
    [
        (["a", "b"], [0.0, 1.0], [0, 1]),
        (["a", "b"], np.array([1, -1]), [1, 0]),
        (["b", "a"], np.array(["a", "b"]), [1, 0]),
        (["0", "1"], np.array([True, False]), [1, 0]),
        (["1", "0"], [0, 1], "two ways"),
        (["a", "b"], [3, 5], "do not match"),
        (["a", "b"], [0, 1, 2], "do not match"),
    ],
)
def test_labels_are_matched_only_where_one_reading_fits(names, labels, order):
    schema = DATA.schema.model_copy(update={"class_names": tuple(names)})
    if isinstance(order, list):
        assert class_order(labels, schema) == order
    else:
        with pytest.raises(InputError, match=order):
            class_order(labels, schema)


def test_only_shots_excuse_a_verdict_that_differs_from_the_sources():
    def predict(x):
        return (np.cos(x[:, 0]) > 0.2).astype(int)

    with pytest.raises(UnsupportedError, match="another class than the model's own predict"):
        import_source(with_rule([0, 1], predict), DATA)
    with pytest.raises(UnsupportedError, match="another class"):
        import_source(with_rule([0, 1], predict, shots=lambda: 10**6), DATA)
    assert (
        import_source(with_rule([0, 1], predict, shots=lambda: 100), DATA).declaration().source_shots == 100
    )


def test_an_audit_also_reports_at_the_shots_of_the_source_and_holds_thresholds_to_them(tmp_path):
    bq.save(import_source(replace(source_of(Cosine()), shots=lambda: 3), DATA), tmp_path / "m.safetensors")
    audit = bq.audit(bq.load(tmp_path / "m.safetensors"), DATA, bq.Linf(0.01), theft=False)
    assert audit.robust_accuracy > 0.95 > audit.at_source_shots.evaluation.robust_accuracy
    assert "At the 3 shots of its source" in str(audit)
    with pytest.raises(ThresholdError, match="At the source's 3 shots"):
        audit.require(min_robust_accuracy=0.95)


def test_the_next_step_hardens_the_users_own_model():
    source, threat = Cosine(), bq.Linf(1.0)
    code = bq.audit(source, DATA, threat, theft=False).answers[0].step.command
    scope = {"bq": bq, "model": source, "data": DATA, "threat": threat}
    exec(code, scope)
    assert source.turn != 0
    assert_close(source(DATA.x_test), scope["imported"](DATA.x_test)[:, 0])


def test_weights_go_back_only_into_a_model_that_they_fit():
    other = nn.Sequential(nn.Linear(1, 1), Cosine())
    before = other[0].weight.clone()
    with pytest.raises(InputError, match="'turn' is \\(\\) in the import and absent"):
        bq.import_model(Cosine(), DATA).write_back(other)
    assert other[0].weight.equal(before)


def test_a_functions_weights_go_back_into_their_dict():
    def classifier(w, bias, x):
        return circuit(x, w["layers"][0][1]) + bias

    layers = [np.zeros(2), (torch.ones(1), 2.0)]
    weights = {"w": {"layers": layers}, "bias": 0.4}
    model = bq.import_model(classifier, DATA, weights=weights, threshold=0)
    bq.train(model, DATA, epochs=2)
    model.write_back(weights)
    assert layers[0][1] != 0
    assert weights["bias"] != 0.4
    np.testing.assert_allclose(classifier(x=X, **weights), model(X)[:, 0].detach(), atol=1e-9)


ARRAYS = st.sampled_from([lambda: np.ones((2, 1)), lambda: torch.ones(3), lambda: 1.0]).map(lambda new: new())
NESTS = st.recursive(
    ARRAYS,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(st.sampled_from("abc"), inner, min_size=1)
    ),
    max_leaves=6,
)


@settings(max_examples=40)
@given(NESTS)
def test_any_nest_of_weights_takes_new_values_and_keeps_its_shape(nest):
    weights = {"w": nest}
    layout = mapped(weights, lambda name, _: name)
    new = {name: torch.rand_like(old) for name, old in named_tensors(weights).items()}
    store(weights, new)
    assert mapped(weights, lambda name, _: name) == layout
    assert_close(named_tensors(weights), new)


def test_a_bare_circuit_is_audited_only_once_its_observables_are_chosen():
    features, data = z_feature_map(1), DATA
    with pytest.raises(InputError, match="bare circuit"):
        bq.audit(features, data)
    with pytest.raises(InputError, match="bare circuit"):
        bq.audit(bq.from_qiskit(features, data, inputs=features.parameters), data)
    chosen = bq.from_qiskit(features, data, inputs=features.parameters, observables=["Z"], threshold=0)
    assert bq.audit(chosen, data, theft=False).model.source == "QuantumCircuit"


def test_an_error_shows_the_sources_own_exception_and_not_only_that_of_a_batch():
    def classifier(x):
        assert x.ndim == 1
        return qml.removed_in_this_version(x)

    with pytest.raises(InputError, match=r"as one sample, it raises AttributeError.*removed_in_this_version"):
        bq.from_pennylane(classifier, DATA)


def audit_at(shots):
    model = import_source(replace(source_of(Cosine()), shots=lambda: shots), DATA)
    return bq.audit(model, DATA, bq.Linf(0.005), theft=False)


def test_a_model_that_is_safe_only_with_exact_values_is_not_called_safe():
    assert audit_at(None).answers[0].tone == "good"
    answer = audit_at(3).answers[0]
    assert (answer.word, answer.tone, answer.step.code) == ("Yes, at its shots.", "bad", "shots")


def test_the_suggested_threshold_holds_at_the_shots_of_the_source():
    audit = audit_at(300)
    assert audit.at_source_shots.proof.certified_accuracy < 0.93 < audit.certified_accuracy
    least = audit.answers[0].step.command.partition("min_certified_accuracy=")[2].rstrip(")")
    audit.require(min_certified_accuracy=float(least))
