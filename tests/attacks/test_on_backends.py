"""Attacks on noisy and remote backends. The remote one is a local device that is named as a provider's."""

import pytest
from torch import nn

import bulwarq as bq

THREAT = bq.Linf(0.3)


@pytest.fixture(scope="module")
def iris():
    return bq.load_data("iris")


@pytest.fixture
def remote(tmp_path):
    device = pytest.importorskip("pennylane").device("default.qubit", seed=0)
    return bq.backends.PennyLane(device, shots=1000, budget=10**7, provider="cloud", journal=tmp_path)


def test_an_attack_on_a_remote_machine_is_as_good_as_on_the_simulator(iris, remote):
    model = bq.models.reuploading(iris, n_qubits=2, n_layers=2)
    bq.train(model, iris, epochs=10)
    x, y = iris.x_test[:3], iris.y_test[:3]
    clean, measured, exact = (
        nn.functional.cross_entropy(model(inputs), y)
        for inputs in (x, *(bq.attacks.FGSM()(each, x, y, THREAT) for each in (model.on(remote), model)))
    )
    assert remote.spent.shots > 0
    assert measured - clean > 0.9 * (exact - clean) > 0


@pytest.mark.parametrize(
    "change", [{"y": [0, 3]}, {"target": 7}, {"threat": bq.Linf(0.1, bounds=(0, 1))}, {"seed": -1}], ids=str
)
def test_bad_input_is_refused_before_a_shot_is_spent(iris, remote, change):
    view = bq.models.hybrid(iris).on(remote)
    with pytest.raises(bq.BulwarqError):
        bq.attacks.FGSM()(**{"model": view, "x": iris.x_test[:2], "y": [0, 1], "threat": THREAT} | change)
    assert remote.spent.shots == 0


def test_wrapping_a_sealed_model_does_not_let_an_attack_reach_the_provider(iris, remote):
    pair = bq.train_split(bq.load_data("iris", stratify=False))
    wrapped = nn.Sequential(nn.Flatten(), pair.on(remote, bq.Simulator()))
    with pytest.raises(bq.BulwarqError, match="depend on the labels"):
        bq.attacks.Noise(samples=2)(wrapped, iris.x_test[:2], iris.y_test[:2], THREAT)
    assert remote.spent.shots == 0


@pytest.mark.filterwarnings("ignore::bulwarq.models.calibration.UncalibratedWarning")
def test_an_attack_does_not_mark_a_noisy_view_as_calibrated(iris):
    view = bq.models.hybrid(iris).on(bq.Simulator(noise=bq.Noise(depolarizing=0.05)))
    bq.attacks.FGSM()(view, iris.x_test[:2], iris.y_test[:2], THREAT)
    view(iris.x_test[:2])
    assert view.training
    assert not view.calibrated
