"""What a model's outputs mean is decided once, and is the same for every batch and every tool."""

import copy

import pennylane as qml
import pytest
import torch
from qiskit.circuit import Parameter, QuantumCircuit
from torch import nn

import bulwarq as bq
from bulwarq.errors import InputError
from bulwarq.models import Outputs
from bulwarq.models.declaration import outputs_of
from bulwarq.models.seeds import seeded
from tests.toy_models import Wrapped

X = torch.linspace(0, 1, 24).view(12, 2)


def layer(measure):
    """A circuit whose <Z> lies between 0.3 and 0.7 on any input, until its weights change."""

    @qml.qnode(qml.device("default.qubit", wires=2))
    def circuit(inputs, w):
        qml.RY(w[0] * torch.tanh(8 * inputs[..., 0] - 4) + w[1], 0)
        qml.RX(inputs[..., 1], 1)
        return measure()

    return qml.qnn.TorchLayer(circuit, {"w": (2,)}, {"w": torch.tensor([-0.2, 1.047])})


def signed():
    return layer(lambda: qml.expval(qml.Z(0)))


@pytest.mark.parametrize(
    ("model", "meaning"),
    [
        (nn.Linear(2, 3), "logits"),
        (nn.Identity(), "logits"),
        (nn.Sequential(nn.Linear(2, 3), nn.Sigmoid()), "logits"),
        (nn.Sequential(nn.Linear(2, 3), nn.Softmax(1)), "probabilities"),
        (nn.Sequential(nn.Linear(2, 1), nn.Sigmoid()), "probabilities"),
        (lambda x: 0.5 + 1e-3 * x[:, 0], "score"),
        (signed(), "score"),
        (layer(lambda: qml.probs(wires=[0, 1])), "probabilities"),
    ],
)
def test_the_meaning_follows_from_the_structure_and_not_from_the_rows(model, meaning):
    for rows in X, torch.tensor([[0.25, 0.75]]):
        assert outputs_of(copy.deepcopy(model), rows).meaning == meaning


def test_a_function_is_read_as_the_module_that_it_calls():
    module = signed()
    assert outputs_of(lambda x: module(x), X).meaning == "score"
    assert outputs_of(lambda x: (1 + module(x)) / 2, X).meaning == "probabilities"
    assert module.w.equal(signed().w)


def test_a_probe_leaves_weights_statistics_and_generators_alone_and_runs_once():
    model, calls = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Softmax(1)), []
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    state, rng = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert outputs_of(model, X).meaning == "probabilities"
    assert all(value.equal(state[name]) for name, value in model.state_dict().items())
    assert torch.get_rng_state().equal(rng)
    calls.clear()
    outputs_of(model, X[:1])
    assert not calls


def test_a_softmax_that_acts_only_in_eval_mode_trains_as_its_logits_do():
    data = bq.load_data("iris")
    with seeded(0):
        plain = nn.Linear(4, 3)
    inner = copy.deepcopy(plain)
    switching = Wrapped(lambda x: inner(x) if inner.training else inner(x).softmax(1), inner)
    defense = bq.defenses.Adversarial(bq.Linf(0.1))
    first, second = (bq.train(model, data, defense=defense, epochs=2).loss for model in (plain, switching))
    assert second == pytest.approx(first, abs=1e-3)


def test_a_small_positive_score_is_class_1_to_proofs_too_even_inside_a_module(tmp_path):
    circuit = QuantumCircuit(1)
    circuit.ry(1e-4 * (angle := Parameter("x")) + 1.2, 0)  # <Z> stays near 0.36
    model, x = bq.from_qiskit(circuit, inputs=[angle], observables=["Z"]), X[:, :1].double()
    bq.save(model, tmp_path / "m")
    for each in model, bq.load(tmp_path / "m"), nn.Sequential(model):
        assert [bq.certify(each, x, [y] * len(x), bq.Linf(0.1)).certified_accuracy for y in (0, 1)] == [0, 1]


def test_labels_that_fit_a_threshold_of_a_half_stop_an_assumed_zero():
    model, y = signed(), (X[:, 0] > 0.5).long()
    with pytest.raises(InputError, match=r"threshold=0\.5"):
        bq.evaluate(model, X, y, bq.Linf(0.01))
    for threshold, accuracy in (0.5, 1), (0, 0.5):
        model.outputs = Outputs("score", threshold=threshold)
        assert bq.evaluate(model, X, y, bq.Linf(0)).clean_accuracy == accuracy


def test_a_stated_threshold_is_proved_against_and_saved(tmp_path):
    circuit = QuantumCircuit(1)
    circuit.ry(angle := Parameter("x"), 0)
    model, x = (
        bq.from_qiskit(circuit, inputs=[angle], observables=["Z"]),
        torch.tensor([[0.9], [1.04], [1.3]]),
    )
    model.outputs = Outputs("score", threshold=0.5)  # cos x crosses it at 1.047
    bq.save(model, tmp_path / "m")
    proof = bq.certify(bq.load(tmp_path / "m"), x, [1, 1, 0], bq.Linf(0.05))
    assert proof.outcomes == ("proved", "broken", "proved")


def test_a_row_has_the_same_probabilities_in_any_batch():
    outputs = bq.from_pennylane(layer(lambda: qml.probs(wires=[0, 1])), X).outputs
    rows = torch.tensor([[0.5, 0.25, 0.25, 0], [1.0, -1e-8, 0, 0]])
    assert outputs.probabilities(rows).tolist() == [[0.5, 0.25, 0.25, 0], [1, 0, 0, 0]]
    assert Outputs("logits").probabilities(rows[:1]).equal(rows[:1].double().softmax(1))


def test_only_a_score_takes_a_threshold():
    for arguments in {"meaning": "logits", "threshold": 0.5}, {"meaning": "odds"}:
        with pytest.raises(InputError):
            Outputs(**arguments)
