from dataclasses import replace

import pytest
import torch
from sklearn.linear_model import Ridge
from torch import nn

import bulwarq as bq
from bulwarq.errors import TrainingError
from bulwarq.models.score import score
from bulwarq.models.seeds import seeded
from bulwarq.split import kernel_head
from bulwarq.training import check_learned
from bulwarq.training.balance import draw_epoch, row_weights
from bulwarq.training.collapse import local_view
from tests.small_data import blobs, same_weights, with_a_rare_class
from tests.split.providers import Provider

THREAT = bq.Linf(0.4)


def labels_of(counts):
    return torch.repeat_interleave(torch.as_tensor(counts))


def rare_accuracy(model, data):
    with torch.no_grad():
        return (model(data.x_test[data.y_test == 1]).argmax(1) == 1).float().mean()


class Lookup(nn.Module):
    """Answers the class that a row's first feature names, and cannot learn."""

    def __init__(self, n_classes):
        super().__init__()
        self.idle, self.n_classes = nn.Parameter(torch.zeros(())), n_classes

    def forward(self, x):
        return 3 * torch.eye(self.n_classes)[x[:, 0].long()] + 0 * self.idle


def answered(answers, counts):
    y = labels_of(counts)
    x = torch.stack([torch.as_tensor(answers).float(), torch.arange(len(y)).float()], 1)
    return Lookup(len(counts)), bq.Dataset.from_arrays(x, y, x[:2] + 0.5, y[:2])


@pytest.mark.parametrize("seed", range(20))
def test_an_epoch_keeps_its_length_and_draws_each_row_as_often_as_its_weight_says(seed):
    with seeded(seed):
        counts = torch.cat([torch.randint(1, 40, (seed % 4 + 1,)), torch.tensor([0, 300])])
        labels = labels_of(counts)
        weights = row_weights(labels)
        drawn = draw_epoch(len(labels), weights)
    assert len(drawn) == len(labels)
    assert (drawn.bincount(minlength=len(labels)) - weights).abs().max() < 1
    totals = labels.bincount(weights)
    assert torch.allclose(totals / totals[-1], (counts.double() / 10).clamp(max=1))


@pytest.mark.parametrize(
    ("counts", "balanced"),
    [([40, 20], False), ([9, 2], False), ([41, 20], True), ([50, 30, 20], False), ([51, 30, 20], True)],
)
def test_nearly_balanced_classes_train_exactly_as_they_are(counts, balanced):
    data = replace(blobs(n_classes=len(counts), n_rows=sum(counts)), y_train=labels_of(counts))
    models = [bq.models.fourier(data) for _ in range(2)]
    assert bq.train(models[0], data, epochs=2).balanced == balanced
    assert not bq.train(models[1], data, epochs=2, balance=False).balanced
    assert same_weights(*(model.state_dict() for model in models)) != balanced


@pytest.mark.parametrize(
    "defense",
    [
        None,
        bq.defenses.Adversarial(THREAT),
        bq.defenses.Trades(THREAT),
        bq.defenses.GaussianNoise(0.4),
        bq.defenses.Lipschitz(),
        bq.defenses.Certified(THREAT),
    ],
    ids=lambda defense: type(defense).__name__,
)
def test_every_defence_learns_a_rare_class(defense):
    data = with_a_rare_class()
    model = bq.models.reuploading(data, n_qubits=2, n_layers=4)
    assert bq.train(model, data, defense=defense, epochs=15).collapsed is False
    found = score(model, data)
    assert min(found.per_class.values()) > 0.6


def test_a_module_that_collapses_without_balance_learns_with_it():
    data = with_a_rare_class()
    for balance in False, True:
        with seeded(0):
            model = nn.Linear(3, 2)
        defense = bq.defenses.Adversarial(bq.Linf(0.8))
        history = bq.train(model, data, defense=defense, epochs=15, learning_rate=0.05, balance=balance)
        assert history.collapsed == (not balance)
        assert (rare_accuracy(model, data) > 0.6) == balance


@pytest.mark.parametrize(
    "options", [{"head": "kernel"}, {"head": "linear"}, {"method": "stiq", "epochs": 12}]
)
def test_split_models_learn_a_rare_class_unless_told_not_to(options):
    data = with_a_rare_class()
    on, off = (bq.train_split(data, n_qubits=3, n_layers=2, balance=b, **options) for b in (True, False))
    assert rare_accuracy(on, data) > max(0.55, rare_accuracy(off, data) + 0.15)


def test_a_sealed_models_providers_cannot_tell_which_rows_are_rare():
    data, hosts = with_a_rare_class(), [Provider(), Provider(), Provider()]
    labellings = torch.arange(len(data.y_train)) % 2, data.y_train.roll(1), data.y_train
    for host, labels in zip(hosts, labellings, strict=True):
        pair = bq.train_split(replace(data, y_train=labels), n_qubits=3, n_layers=2, backends=host)
    assert hosts[0].received == hosts[1].received == hosts[2].received != []
    sent = len(host.received)
    check_learned(pair, data)
    assert len(host.received) == sent


@pytest.mark.parametrize(
    ("answers", "counts", "words"),
    [
        ([0] * 100, [96, 4], "answers '0' for nearly every"),
        ([1] * 99 + [0], [50, 50], "answers '1' for nearly every"),
        ([0, 1] * 50, [90, 10], "is 50% on training rows"),
        (
            [1] * 30 + [2] * 30 + [0] * 30,
            [30, 30, 30],
            "is 0% on training rows, and a fixed answer's is 33.3%",
        ),
    ],
)
def test_a_model_no_better_than_a_fixed_answer_has_collapsed(answers, counts, words):
    model, data = answered(answers, counts)
    assert bq.train(model, data, epochs=10).collapsed is True
    with pytest.raises(TrainingError, match=f"{words}.*smaller eps="):
        check_learned(model, data)


def test_finding_half_of_a_very_rare_class_is_no_collapse():
    assert check_learned(*answered([0] * 2998 + [1] * 2, [2996, 4])) is None


def test_a_short_run_is_excused_unless_its_accuracy_flatters_it():
    assert check_learned(*answered([0] * 100, [50, 50]), epochs=1).unfinished
    for counts in [96, 4], [2000, 2000]:
        with pytest.raises(TrainingError):
            check_learned(*answered([0] * sum(counts), counts), epochs=1)
    iris = bq.load_data("iris")
    assert bq.train(bq.models.reuploading(iris), iris, epochs=1).collapsed is False


def test_training_rows_of_one_class_are_named_as_the_cause():
    model, data = answered([0] * 20, [10, 10])
    with pytest.raises(TrainingError, match="at least two classes"):
        check_learned(model, replace(data, y_train=0 * data.y_train), epochs=1)


def test_the_check_sends_a_provider_nothing():
    data, host = blobs(n_rows=12), Provider()
    model = bq.models.hybrid(data, n_qubits=2, n_layers=1).on(host)
    assert bq.train(model, data, epochs=1).collapsed is False
    assert len(host.received) == 1
    host.received.clear()
    assert bq.train(nn.Sequential(model), data, epochs=1).collapsed is None
    assert len(host.received) == 2  # two rows to see the outputs' shape, and the batch


@pytest.mark.parametrize(("name", "collapsed"), [("default.qubit", False), ("acme.machine", None)])
def test_a_pennylane_layer_is_checked_only_on_a_local_device(name, collapsed):
    qml = pytest.importorskip("pennylane")
    device = type("Device", (qml.devices.DefaultQubit,), {"name": name})(wires=2)

    @qml.qnode(device)
    def circuit(inputs, w):
        qml.AngleEmbedding(inputs, wires=[0, 1])
        qml.RY(w[0], 0)
        return [qml.expval(qml.Z(wire)) for wire in (0, 1)]

    layer = qml.qnn.TorchLayer(circuit, {"w": (1,)})
    assert bq.train(layer, blobs((2,), n_classes=2, n_rows=8), epochs=1).collapsed is collapsed


def test_the_check_draws_no_shots_from_a_seeded_simulator():
    data = blobs()
    model = bq.models.hybrid(data, n_qubits=2, n_layers=1)
    checked, fresh = (model.on(bq.Simulator(shots=8, seed=0)) for _ in range(2))
    check_learned(checked, data, epochs=1)
    assert torch.equal(checked(data.x_test), fresh(data.x_test))


@pytest.mark.filterwarnings("ignore")
def test_a_qiskit_network_is_run_only_on_a_primitive_known_to_be_local():
    pytest.importorskip("qiskit_machine_learning")
    from qiskit.circuit.library import real_amplitudes
    from qiskit.primitives import BackendEstimatorV2, StatevectorEstimator
    from qiskit.providers.basic_provider import BasicSimulator
    from qiskit_machine_learning.connectors import TorchConnector
    from qiskit_machine_learning.neural_networks import EstimatorQNN

    circuit = real_amplitudes(2, reps=1)
    slots = {"input_params": circuit.parameters[:2], "weight_params": circuit.parameters[2:]}
    local, unknown = (
        TorchConnector(EstimatorQNN(circuit=circuit, estimator=estimator, **slots))
        for estimator in (StatevectorEstimator(), BackendEstimatorV2(backend=BasicSimulator()))
    )
    assert local_view(local) is local
    assert local_view(unknown) is None


def test_a_weighted_kernel_fit_agrees_with_scikit_learn_refitted_without_each_row():
    data = with_a_rare_class()
    rows, labels = data.x_train[:80].double(), data.y_train[:80]
    targets, emphasis = torch.eye(2).double()[labels], row_weights(labels)
    fit = kernel_head._Fit(rows, targets, emphasis, rows[:8], 1.0)
    features = kernel_head.gaussian_kernel(rows, rows[:8]) @ fit.basis

    def left_out_error(ridge, row):
        others = torch.arange(80) != row
        peer = Ridge(ridge).fit(features[others], targets[others], emphasis[others].numpy())
        return emphasis[row].item() * ((peer.predict(features[[row]]) - targets[row].numpy()) ** 2).mean()

    best = min(sum(left_out_error(ridge, row) for row in range(80)) / 80 for ridge in kernel_head._RIDGES)
    assert fit.loss == pytest.approx(best)
