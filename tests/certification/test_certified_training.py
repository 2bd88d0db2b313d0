from dataclasses import replace

import pytest
import torch

import bulwarq as bq
from bulwarq.certification.form import read_form
from bulwarq.certification.reach import extent
from bulwarq.certification.recording import local_copy
from bulwarq.certification.training_bounds import half_ranges_and_shifts
from bulwarq.defenses import Certified, Lipschitz
from bulwarq.errors import InputError, UnsupportedError
from bulwarq.models.outputs import LOGITS
from bulwarq.training import Objective
from tests.certification.toys import random_model


@pytest.fixture(scope="module")
def wine():
    return bq.load_data("wine")


def share_of_range(data, eps, norm=bq.Linf):
    return norm(eps, scale=data.ranges[1] - data.ranges[0])


def proved(model, data, threat):
    return bq.certify(model, data.x_test, data.y_test, threat, budget=0)


@pytest.mark.parametrize(("norm", "eps"), [(bq.Linf, 0.05), (bq.L2, 0.15)])
def test_retraining_makes_a_table_model_provable(wine, norm, eps, tmp_path):
    model, threat = bq.models.reuploading(wine, n_layers=6), share_of_range(wine, eps, norm)
    bq.train(model, wine, epochs=30)
    before = proved(model, wine, threat)
    bq.train(model, wine, defense=Certified(threat), epochs=80)
    bq.save(model, tmp_path / "model.safetensors")
    after = proved(bq.load(tmp_path / "model.safetensors"), wine, threat)
    assert after.certified_accuracy >= max(0.75, before.certified_accuracy + 0.2)
    assert after.clean_accuracy >= 0.9


def test_a_softer_loss_needs_fewer_shots(wine):
    threat, shots = share_of_range(wine, 0.03), []
    for sharpness in (30, 1000):
        model = bq.models.reuploading(wine, n_layers=4)
        bq.train(model, wine, defense=Certified(threat, sharpness=sharpness), epochs=50)
        shots.append(proved(model, wine, threat).robust_shots_needed.median())
    assert 10 * shots[0] < shots[1] < torch.inf


@pytest.mark.parametrize("build", [bq.models.hybrid, bq.models.amplitude])
def test_a_fixed_encoding_can_be_trained(wine, build):
    model, threat = build(wine, n_layers=4), share_of_range(wine, 0.01)
    bq.train(model, wine, defense=Certified(threat), epochs=60)
    assert bq.certify(model, wine.x_test, wine.y_test, threat).certified_accuracy >= 0.85


def test_classes_with_no_margin_between_them_are_not_merged():
    iris = bq.load_data("iris")
    model, threat = bq.models.amplitude(iris), share_of_range(iris, 0.1)
    bq.train(model, iris, defense=Certified(threat))
    assert proved(model, iris, threat).clean_accuracy >= 0.9


def test_eps_zero_and_another_defence(wine):
    model = bq.models.reuploading(wine, n_layers=4)
    bq.train(model, wine, defense=Certified(bq.Linf(0)) + Lipschitz(0.01))
    assert proved(model, wine, bq.Linf(0)).certified_accuracy >= 0.9


def test_training_ends_by_mending_the_offsets_that_a_short_run_leaves(wine, monkeypatch):
    def after_a_short_run():
        model, threat = bq.models.reuploading(wine), share_of_range(wine, 0.05)
        bq.train(model, wine, defense=Certified(threat, sharpness=1500), epochs=15)
        return proved(model, wine, threat)

    mended = after_a_short_run()
    monkeypatch.setattr(Certified, "finish", Objective.finish)
    assert mended.certified_accuracy >= after_a_short_run().certified_accuracy + 0.1
    assert mended.clean_accuracy >= 0.9


def test_the_default_for_a_table_needs_few_shots(real_data):
    penguins = bq.load_data(real_data / "tables" / "penguins.csv", label="species")
    model, threat = bq.models.reuploading(penguins), share_of_range(penguins, 0.1)
    bq.train(model, penguins, defense=Certified(threat))
    proof = proved(model, penguins, threat)
    assert proof.certified_accuracy >= 0.9
    assert proof.robust_shots_needed.median() < 20_000


@pytest.mark.parametrize("n_layers", [1, 5, None])
def test_training_counts_the_same_angle_shift_as_the_proof(wine, n_layers):
    model = bq.models.reuploading(wine, n_qubits=2, n_layers=n_layers) if n_layers else random_model(0, 13)
    x = wine.x_train[:3]
    ball = share_of_range(wine, 0.1).for_model(model, x).around(x)
    angle_shift = half_ranges_and_shifts(model, ball, x.shape[1:], wine.y_train[:3])[1]
    rates = read_form(local_copy(model), x.shape[1:], LOGITS).rates
    assert angle_shift.requires_grad
    assert torch.allclose(angle_shift, extent(ball)[1] @ rates.T.float())


def test_rescaling_shrinks_the_slopes_and_keeps_the_angles_at_one_row(wine):
    model, row = bq.models.reuploading(wine, n_layers=2, init_scale=1.0).double(), wine.x_train[:1].double()
    angles, rates, moves = model.encode(row)[0], model.feature_rates(), torch.ones_like(row[0])
    step = model.shift_per_step(moves, 0.01)
    model.rescalable().rescale_encoding(size=0.25, speed=0.1, around=row)
    assert torch.allclose(model.encode(row)[0], angles)
    assert torch.allclose(model.feature_rates(), 0.25 * rates)
    assert model.shift_per_step(moves, 0.01) == pytest.approx(0.1 * step)
    model.weight.requires_grad_(False)
    assert model.rescalable() is None


def test_a_refusal_leaves_the_model_as_it_was(wine):
    model = bq.models.reuploading(wine, n_layers=2)
    before = model(wine.x_test)
    with pytest.raises(InputError, match="epochs is 0"):
        bq.train(model, wine, defense=Certified(bq.Linf(0.1)), epochs=0)
    with pytest.raises(InputError, match="outside the bounds"):
        bq.train(model, wine, defense=Certified(bq.Linf(0.1, bounds=(0, 1))))
    assert torch.equal(model(wine.x_test), before)


def test_what_cannot_be_proved_is_not_trained(wine):
    with pytest.raises(UnsupportedError, match="runs no circuit"):
        bq.train(bq.models.fourier(wine), wine, defense=Certified(bq.Linf(0.1)))
    with pytest.raises(UnsupportedError, match="backend has shots"):
        bq.train(bq.models.hybrid(wine).on(bq.Simulator(shots=99)), wine, defense=Certified(bq.Linf(0.1)))
    with pytest.raises(InputError, match="sharpness is 0"):
        replace(Certified(bq.Linf(0.1)), sharpness=0)


def test_plus_minus_with_default_settings(real_data):
    data, threat = bq.load_data(real_data / "plus-minus.h5"), bq.Linf(0.1)
    model = bq.models.reuploading(data)
    bq.train(model, data, defense=Certified(threat))
    proof = bq.certify(model, data.x_test, data.y_test, threat)
    assert proof.certified_accuracy >= 0.9
    assert proof.clean_accuracy >= 0.94


def test_overlapping_classes_with_useless_features_do_not_leave_a_constant_model():
    y = torch.arange(600) % 2
    x = torch.randn(600, 3, generator=torch.Generator().manual_seed(0)) + 2.5 * y[:, None] * torch.eye(3)[0]
    data = bq.load_data((x, y))
    model, threat = bq.models.reuploading(data), bq.auditing.relative_threat(data.schema)
    assert not bq.train(model, data, defense=bq.defenses.Certified(threat), epochs=30).collapsed
    assert bq.certify(model, data.x_test, data.y_test, threat, budget=0).certified_accuracy > 0.5
