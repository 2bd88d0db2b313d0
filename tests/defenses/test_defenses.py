import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bulwarq as bq
from bulwarq.attacks import ascend
from bulwarq.attacks.problem import Goal, cross_entropy_loss
from bulwarq.defenses import Adversarial, Certified, GaussianNoise, Lipschitz, Trades
from bulwarq.errors import InputError, UnsupportedError
from bulwarq.models.recipe import Schedule
from bulwarq.models.seeds import seeded
from bulwarq.training import Objective
from tests.small_data import blobs
from tests.toy_models import Wrapped, limited

DATA = blobs(bounds=(0, 1))
X, Y = DATA.x_train, DATA.y_train


def linear(n_outputs=1):
    with seeded(0):
        return nn.Linear(5, n_outputs)


def circuit():
    return bq.models.reuploading(DATA, n_layers=2, init_scale=1)


def loss_of(defense, model):
    with seeded(0):
        return defense(model, X, Y)


@pytest.mark.parametrize(("threat", "dual"), [(bq.Linf(0.2), 1), (bq.L2(0.2), 2)])
def test_on_a_linear_model_the_loss_is_the_known_worst_case(threat, dual):
    model, y = linear(), Y % 2
    worst = F.softplus((1 - 2 * y) * model(X)[:, 0] + 0.2 * model.weight.norm(dual)).mean()
    with seeded(0):
        assert Adversarial(threat)(model, X, y).item() == pytest.approx(worst.item(), rel=0.005)


def test_adversarial_training_climbs_the_loss_that_the_attacks_do():
    model, threat = circuit(), bq.L2(0.3)
    with seeded(0):
        worst = ascend(
            model,
            X,
            threat.for_model(model, X),
            lambda logits: cross_entropy_loss(logits, Goal(Y)),
            steps=2,
            step_size=0.3,
        )
    torch.testing.assert_close(loss_of(Adversarial(threat, steps=2), model), F.cross_entropy(model(worst), Y))


def test_trades_adds_the_divergence_to_the_clean_loss():
    model, y, seen = linear(), Y % 2, []
    model.register_forward_hook(lambda _, inputs, output: seen.append(output.detach()))
    loss = Trades(bq.Linf(0.5), beta=3)(model, X, y)
    clean, attacked = (torch.distributions.Bernoulli(logits=z[:, 0]) for z in seen[-1].chunk(2))
    expected = 3 * torch.distributions.kl_divergence(clean, attacked) - clean.log_prob(y.float())
    assert loss.item() == pytest.approx(expected.mean().item(), rel=1e-5)
    assert (clean.logits - attacked.logits).abs().min() == pytest.approx(0.5 * model.weight.norm(1).item())


@pytest.mark.parametrize("kind", [Adversarial, Trades])
@pytest.mark.parametrize(("progress", "reach"), [(0, 0), (0.25, 0.1), (0.9, 0.2)])
def test_the_attack_keeps_to_the_ramp_the_bounds_and_the_fixed_features(kind, progress, reach):
    model, seen = linear(3), []
    model = limited(model, (0, 1), (2,))
    model.outputs = bq.models.Outputs("logits")  # or the first call would run it to find out
    model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach()[-len(X) :]))
    kind(bq.Linf(0.2), ramp=0.5)(model, X, Y, progress)
    points = torch.stack(seen)
    assert (points - X).abs().amax((0, 1)).tolist() == pytest.approx(
        [reach, reach, 0, reach, reach], abs=1e-6
    )
    assert torch.equal(points, points.clamp(0, 1))


@pytest.mark.parametrize("defense", [Adversarial(bq.Linf(0.1)), Trades(bq.L2(0.1)), GaussianNoise(0.1)])
def test_in_ones_own_loop_only_the_last_pass_touches_the_model(defense):
    model = nn.Sequential(nn.BatchNorm1d(5), linear(3))
    loss = defense(model, X, Y)
    assert model.training
    assert model[0].num_batches_tracked == 1
    assert all(weight.grad is None for weight in model.parameters())
    loss.backward()
    assert all(weight.grad.any() for weight in model.parameters())


@pytest.mark.parametrize(
    "defense", [Adversarial(bq.Linf(0.1)), Trades(bq.Linf(0.1)), GaussianNoise(0.1) + Adversarial(bq.L2(0.1))]
)
def test_in_ones_own_loop_a_lone_probability_has_the_loss_of_its_logit(defense):
    model, losses = nn.Sequential(linear()), []
    for _ in range(2):
        with seeded(0):
            losses.append(defense(model, X, Y % 2).item())
        assert model(X).shape == (len(X), 1)
        model.append(nn.Sigmoid())
    assert losses[1] == pytest.approx(losses[0], rel=1e-4)


def test_a_scripted_probability_is_read_as_one():
    model = nn.Sequential(linear(), nn.Sigmoid())
    loss = Objective()(torch.jit.script(model), X, Y % 2)
    assert loss.item() == pytest.approx(F.binary_cross_entropy(model(X)[:, 0], (Y % 2).float()).item())


def test_noise_has_its_size_in_input_units_and_is_not_clipped():
    model, seen, x = linear(3), [], torch.zeros(20_000, 5)
    model = limited(model, (0, 1), (4,))
    model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    with seeded(0):
        GaussianNoise(0.5, scale=[1, 2, 0, 1, 1])(model, x, x[:, 0].long())
    assert seen[-1].std(0).tolist() == pytest.approx([0.5, 1, 0, 0.5, 0], rel=0.03)


def test_lipschitz_has_the_penalty_and_the_bound_of_the_paper():
    model = circuit()
    expected = F.cross_entropy(model(X), Y) + 0.3 * (model.weight / 2).square().sum()
    torch.testing.assert_close(Lipschitz(0.3)(model, X, Y), expected)
    assert Lipschitz.bound(model) == pytest.approx(model.weight.abs().sum().item())


def test_the_bound_counts_each_use_of_an_angle():
    data = blobs((1,), n_classes=2)
    model = bq.models.reuploading(data, n_qubits=1, n_layers=1, init_scale=1)
    model.circuit = bq.circuits.Circuit(1, [bq.circuits.op("RY", 0, bq.circuits.Slot(2))] * 2)
    features = torch.linspace(0, 20, 2000)[:, None].requires_grad_()
    (slope,) = torch.autograd.grad(model.measure(features).sum(), features)
    assert Lipschitz.bound(model) == pytest.approx(slope.abs().max().item(), rel=1e-3)


@pytest.mark.parametrize(("build", "strength"), [(bq.models.reuploading, 0.2), (bq.models.hybrid, 0)])
def test_the_bound_is_tracked_for_each_epoch(build, strength):
    model = build(DATA, n_layers=2)
    bounds = bq.train(model, DATA, defense=GaussianNoise(0.1) + Lipschitz(strength), epochs=3).tracked[
        "lipschitz_bound"
    ]
    assert len(bounds) == 3
    assert bounds[-1] == Lipschitz.bound(model)


def test_a_stronger_penalty_gives_a_lower_bound():
    runs = [bq.train(circuit(), DATA, defense=Lipschitz(strength), epochs=15) for strength in (0, 0.1, 1)]
    plain, weak, strong = (run.tracked["lipschitz_bound"][-1] for run in runs)
    assert plain > weak > strong


def test_a_sum_averages_the_losses_and_adds_the_penalties():
    model, attack, clean, penalty = circuit(), Adversarial(bq.Linf(0.1)), GaussianNoise(0), Lipschitz(0.5)
    expected = (loss_of(attack, model) + loss_of(clean, model)) / 2 + penalty.penalty(model)
    for total in (attack + clean + penalty, attack + (penalty + clean), penalty + attack + clean):
        torch.testing.assert_close(loss_of(total, model), expected)
        assert total.prepare(model, Schedule()) == attack.prepare(model, Schedule())
    torch.testing.assert_close(loss_of(penalty + penalty, model), loss_of(Lipschitz(1), model))


@pytest.mark.parametrize("build", [bq.models.amplitude, bq.models.fourier, bq.models.hybrid])
def test_lipschitz_refuses_a_model_without_encoding_weights(build):
    with pytest.raises(UnsupportedError, match="Use Adversarial"):
        bq.train(build(DATA), DATA, defense=GaussianNoise(0.1) + Lipschitz())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Adversarial(0.1), "threat is 0.1"),
        (lambda: Adversarial(bq.Linf(0.1), steps=0, ramp=2), "steps is 0.*ramp is 2"),
        (lambda: Trades(bq.Linf(0.1), beta=-1), "beta is -1"),
        (lambda: GaussianNoise(torch.nan), "sigma is nan"),
        (lambda: Lipschitz(-1), "strength is -1"),
        (lambda: Lipschitz(bq.Linf(0.1)), "strength is Linf"),
        (lambda: GaussianNoise(bq.Linf(0.1)), "sigma is Linf"),
        (lambda: Adversarial(bq.Linf(0.1))(circuit(), X, Y, 3), "progress is 3"),
        (lambda: Certified(bq.Linf(0.1))(circuit(), X, Y, 3), "progress is 3"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises(InputError, match=message):
        make()


def test_settings_are_kept_in_the_types_that_were_checked():
    written = Trades(bq.Linf(0.1), steps=4.0, beta="2")
    assert loss_of(written, circuit()) == loss_of(Trades(bq.Linf(0.1), steps=4, beta=2), circuit())


def test_certified_refuses_a_classical_model_in_ones_own_loop():
    with pytest.raises(UnsupportedError, match="runs no circuit"):
        Certified(bq.Linf(0.1))(linear(3), X, Y)


@pytest.mark.parametrize("kind", [Adversarial, Trades])
def test_retraining_withstands_a_fresh_attack(kind):
    data, threat = bq.load_data("digits", classes=[3, 5, 8]), bq.Linf(0.15)
    model = bq.models.reuploading(data, n_qubits=4, n_layers=16)

    def robust():
        worst = bq.attacks.Margin()(model, data.x_test, data.y_test, threat)
        return (model(worst).argmax(1) == data.y_test).float().mean()

    bq.train(model, data, epochs=10)
    before = robust()
    bq.train(model, data, defense=kind(threat), epochs=15)
    assert robust() > max(0.6, before + 0.2)


def test_the_defaults_harden_a_trained_model_on_plus_minus(real_data):
    data, threat = bq.load_data(real_data / "plus-minus.h5"), bq.Linf(0.1)
    model = bq.models.reuploading(data)
    bq.train(model, data)
    bq.train(model, data, defense=Adversarial(threat))
    result = bq.evaluate(model, data.x_test, data.y_test, threat)
    assert result.clean_accuracy >= 0.98
    assert result.robust_accuracy >= 0.95


def test_adversarial_training_refuses_a_model_without_an_input_gradient():
    inner = linear(3)
    with pytest.raises(UnsupportedError, match="no gradient"):
        Adversarial(bq.Linf(0.1))(Wrapped(lambda x: inner((x > 0).float()), inner), X, Y)
