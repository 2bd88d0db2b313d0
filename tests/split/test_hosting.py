"""Views on backends: concurrency, failure, calibration and budgets."""

import copy
import threading
import warnings

import pytest
import torch

import bulwarq as bq
from bulwarq.errors import BackendError, InputError, LimitError
from bulwarq.models.calibration import UncalibratedWarning
from tests.split.providers import Provider, accuracy

pytestmark = pytest.mark.filterwarnings("error::bulwarq.models.calibration.UncalibratedWarning")


def shrinking():
    return Provider("a", scale=0.7), Provider("b", scale=0.25)


def test_a_view_shares_weights_and_leaves_the_model_where_it_was(pair, digits):
    hosts = Provider("a"), Provider("b")
    view = pair.on(*hosts)
    torch.testing.assert_close(view(digits.x_test), pair(digits.x_test))
    assert [len(host.received) for host in hosts] == [1, 1]
    assert list(map(id, view.parameters())) == list(map(id, pair.parameters()))
    assert not any(module.training for module in view.modules())


def test_shares_run_at_the_same_time_forward_and_in_reverse(stiq, digits):
    meeting = threading.Barrier(2, timeout=60)  # it opens only while both shares are inside their backends
    view = stiq.on(*(Provider(name, before=meeting.wait, before_gradient=meeting.wait) for name in "ab"))
    x, y = digits.x_test[:4].clone().requires_grad_(), digits.y_test[:4]
    measured, exact = (torch.autograd.grad(m.loss(x, y), [x, *stiq.parameters()]) for m in (view, stiq))
    torch.testing.assert_close(measured, exact, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_no_gradient_is_ordered_unless_one_is_wanted(pair, digits, mode):
    hosts = Provider("a"), Provider("b")
    with mode():
        torch.testing.assert_close(pair.on(*hosts)(digits.x_test), pair(digits.x_test))
    assert [host.received[0][-1] for host in hosts] == [False, False]


def test_the_local_simulator_starts_no_thread(pair, digits, monkeypatch):
    monkeypatch.setattr("bulwarq.split.concurrency.threading", None)
    assert accuracy(pair.on(bq.Simulator(shots=1000, seed=0), bq.Simulator()), digits) > 0.85


@pytest.mark.parametrize("failing", [0, 1])
def test_if_one_share_fails_the_call_fails(pair, digits, failing):
    def fail():
        raise BackendError("The machine is down.")

    hosts = [Provider("a"), Provider("b")]
    hosts[failing].before = fail
    with pytest.raises(BackendError, match="down"):
        pair.on(*hosts)(digits.x_test)


def test_two_stiq_shares_on_one_provider_take_an_explicit_choice(stiq, sealed, digits):
    provider = Provider()
    for attempt in (
        lambda: stiq.on(provider),
        lambda: stiq.on(provider, Provider()),
        lambda: bq.train_split(digits, "stiq", backends=[provider, provider]),
    ):
        with pytest.raises(InputError, match="allow_same_provider"):
            attempt()
    assert not provider.received
    for view in (stiq.on(provider, allow_same_provider=True), stiq.on(Provider(None)), sealed.on(provider)):
        assert accuracy(view, digits) > 0.9


@pytest.mark.parametrize("backends", [(), (bq.Simulator(),) * 3, ([bq.Simulator()] * 2,), ("ibm_brisbane",)])
def test_wrong_backends_are_refused(pair, backends):
    with pytest.raises(InputError, match="backend"):
        pair.on(*backends)


def test_calibration_undoes_uneven_noise_for_that_view_alone(pair, digits):
    exact, view, other = pair(digits.x_test), pair.on(*shrinking()), pair.on(*shrinking())
    with pytest.warns(UncalibratedWarning, match="calibrate"):
        assert (view(digits.x_test) - exact).abs().mean() > 0.5
    torch.testing.assert_close(view.calibrate(digits)(digits.x_test), exact, atol=1e-3, rtol=0)
    assert view.calibrated
    assert not other.calibrated
    assert torch.equal(pair(digits.x_test), exact)


def test_calibration_helps_under_gate_and_readout_noise(digits):
    model = bq.models.hybrid(digits)
    bq.train(model, digits, epochs=30)
    view = model.on(bq.Simulator(shots=2000, noise=bq.Noise(depolarizing=0.01, readout=0.05), seed=0))
    with pytest.warns(UncalibratedWarning):
        before = (view(digits.x_test) - model(digits.x_test)).abs().mean()
    assert (view.calibrate(digits)(digits.x_test) - model(digits.x_test)).abs().mean() < before / 2


def test_a_saved_calibration_applies_to_its_own_devices_only(pair, digits, tmp_path):
    bq.save(pair.on(*shrinking()).calibrate(digits), tmp_path / "pair.safetensors")
    loaded = bq.load(tmp_path / "pair.safetensors")
    assert torch.equal(loaded(digits.x_test), pair(digits.x_test))
    torch.testing.assert_close(loaded.on(*shrinking())(digits.x_test), pair(digits.x_test), atol=1e-3, rtol=0)
    assert not loaded.on(*shrinking()[::-1]).calibrated


def test_only_training_on_a_backend_silences_the_warning(stiq, digits):
    noisy = bq.Simulator(noise=bq.Noise(readout=0.1))
    with pytest.warns(UncalibratedWarning):
        copy.deepcopy(stiq).train().on(noisy)(digits.x_test)  # merely left in training mode
    attacked = copy.deepcopy(stiq).train().on(noisy)
    with pytest.warns(UncalibratedWarning):
        bq.attacks.FGSM()(attacked, digits.x_test[:2], digits.y_test[:2], bq.Linf(0.1))
    assert not attacked.calibrated
    view = copy.deepcopy(stiq).on(noisy)
    with warnings.catch_warnings(action="error", category=UncalibratedWarning):
        bq.train(view, digits, epochs=1)
    assert view.calibrated


@pytest.mark.parametrize(
    "options", [{"method": "sealed"}, {"method": "stiq", "epochs": 30, "batch_size": 20}]
)
def test_a_pair_trained_on_noisy_backends_is_right_there_and_on_the_simulator(options):
    iris = bq.load_data("iris", stratify=False)
    view = bq.train_split(iris, n_layers=1, backends=shrinking(), **options)
    assert accuracy(view, iris) > 0.8
    assert accuracy(view.on(bq.Simulator()), iris) == accuracy(view, iris)


def test_a_run_past_a_budget_is_refused_before_any_share_pays(tmp_path):
    qml = pytest.importorskip("pennylane")
    iris = bq.load_data("iris", stratify=False)
    one_pass = 10 * len(iris.x_train)
    rich, poor = (
        bq.backends.PennyLane(
            qml.device("default.qubit"), shots=10, budget=budget, provider=name, journal=tmp_path
        )
        for name, budget in (("a", 100 * one_pass), ("b", one_pass - 1))
    )
    with pytest.raises(LimitError, match=f"{one_pass:,} shots"):
        bq.train_split(iris, backends=[rich, poor])
    with pytest.raises(LimitError, match="sealed model"):
        bq.train_split(iris, "stiq", backends=[rich, bq.Simulator()])
    assert rich.spent.shots == poor.spent.shots == 0


@pytest.mark.filterwarnings("error::bulwarq.models.calibration.UncalibratedWarning")
def test_a_model_with_no_calibration_warns_until_it_is_trained_there():
    iris = bq.load_data("iris")
    model = bq.models.reuploading(iris, n_qubits=3, n_layers=2).eval()
    view = model.on(bq.Simulator(noise=bq.Noise(depolarizing=0.01)))
    with pytest.warns(UserWarning, match="not calibrated"):
        view(iris.x_test)
    bq.train(view, iris, epochs=1)
    view.eval()(iris.x_test)
