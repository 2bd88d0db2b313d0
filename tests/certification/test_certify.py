"""`certify` on Bulwarq's own models, and at the edges: ties, rounding, shots and sizes."""

import copy
import math

import pytest
import torch
from scipy.stats import binom
from torch import nn

import bulwarq as bq
from benchmarks.verification import small_model
from bulwarq.circuits import Circuit, Slot, op
from bulwarq.results.certification import Certification
from tests.certification.toys import Toy, lead, linear, lowest_on_grid, margin_of, prove_one, rotation
from tests.toy_models import Wrapped


@pytest.fixture(scope="module")
def iris():
    return bq.load_data("iris")


def trained(model, data):
    bq.train(model, data, epochs=15, learning_rate=0.05)
    return model


@pytest.fixture(scope="module")
def hybrid(iris):
    return trained(bq.models.hybrid(iris, n_layers=2, n_components=3), iris)


BUILDERS = {
    "reuploading": lambda data: trained(bq.models.reuploading(data, n_layers=2), data),
    "amplitude": lambda data: trained(bq.models.amplitude(data, n_layers=4), data),
    "hybrid": lambda data: trained(bq.models.hybrid(data, n_layers=2, n_components=3), data),
    "stiq": lambda data: bq.train_split(data, method="stiq", n_layers=2, epochs=15),
    "sealed": lambda data: bq.train_split(data, method="sealed", n_layers=2, head="linear"),
}


@pytest.mark.parametrize("name", BUILDERS)
def test_every_kind_of_model_is_decided(name, iris):
    model, x, y = BUILDERS[name](iris), iris.x_test, iris.y_test
    for threat in (bq.Linf(0.1), bq.L2(0.15)):
        proof = bq.certify(model, x, y, threat)
        assert proof.certified_accuracy > 0.3
        assert not proof.undecided.any()
        assert (proof.margin <= lowest_on_grid(model, x, y, threat, points=3)).all()


def test_no_attack_of_the_evaluation_breaks_a_proved_row(hybrid, iris):
    arguments = hybrid, iris.x_test, iris.y_test, bq.Linf(0.2)
    proof = bq.certify(*arguments)
    assert 0 < proof.certified_accuracy < proof.clean_accuracy
    assert bq.evaluate(*arguments).robust[proof.certified].all()


def test_result_survives_json_and_gives_a_falling_curve(hybrid, iris):
    proof = bq.certify(hybrid, iris.x_test, iris.y_test, bq.Linf(0.1))
    again = Certification.model_validate_json(proof.model_dump_json())
    assert again.outcomes == proof.outcomes
    assert torch.equal(again.radius, proof.radius)
    assert torch.equal(again.robust_shots_needed, proof.robust_shots_needed)
    curve = [again.accuracy_at(eps) for eps in (0, 0.05, 0.1, 0.2, 9)]
    assert curve == sorted(curve, reverse=True)
    assert (curve[0], curve[2], curve[4]) == (proof.clean_accuracy, proof.certified_accuracy, 0)
    assert proof.certified_interval.low < proof.certified_accuracy < proof.certified_interval.high


def test_search_raises_the_curve_on_both_sides_of_eps(hybrid, iris):
    x, y = iris.x_test, iris.y_test
    closed, searched = (bq.certify(hybrid, x, y, bq.Linf(0.15), budget=budget) for budget in (0, None))
    assert searched.accuracy_at(0.25) > closed.accuracy_at(0.25) + 0.2
    assert searched.radius[searched.broken].sum() > closed.radius[searched.broken].sum()
    for eps in (0.1, 0.25):
        assert (lowest_on_grid(hybrid, x, y, bq.Linf(eps), points=3)[searched.certified_at(eps)] > 0).all()


def test_same_result_however_it_is_called_and_model_left_alone(hybrid, iris):
    model, threat = copy.deepcopy(hybrid).train(), bq.Linf(0.2)
    proof = bq.certify(model, iris.x_test, iris.y_test, threat)
    with torch.inference_mode():
        other = bq.certify(model, iris.x_test.double().numpy(), iris.y_test.numpy(), threat)
    assert other.outcomes == proof.outcomes
    assert torch.equal(other.radius, proof.radius)
    assert model.training
    assert all(w.requires_grad and w.grad is None and w.dtype == torch.float32 for w in model.parameters())


def test_blocks_of_rows_do_not_change_the_outcomes(hybrid, iris, monkeypatch):
    arguments = hybrid, iris.x_test, iris.y_test, bq.Linf(0.2)
    whole = bq.certify(*arguments)
    monkeypatch.setattr("bulwarq.certification.proof._ROWS_PER_BLOCK", 13)
    blocks = bq.certify(*arguments)
    assert blocks.outcomes == whole.outcomes
    assert torch.allclose(blocks.radius, whole.radius)


def test_budget_limits_the_search(hybrid, iris):
    none, some, ample = (
        bq.certify(hybrid, iris.x_test, iris.y_test, bq.Linf(0.2), budget=budget) for budget in (0, 10, None)
    )
    assert none.runs == 0 < some.runs < ample.runs
    assert none.undecided.sum() >= some.undecided.sum() > ample.undecided.sum()


@pytest.mark.parametrize("threat", [bq.Linf(0), bq.L2(0), bq.Linf(5, scale=0), bq.L2(5, scale=0)])
def test_without_reach_the_right_rows_are_proved(hybrid, iris, threat):
    proof = bq.certify(hybrid, iris.x_test, iris.y_test, threat)
    right = hybrid(iris.x_test).argmax(1) == iris.y_test
    assert torch.equal(proof.certified, right)
    assert torch.equal(proof.counterexamples, iris.x_test[~right])
    assert proof.radius[right].isinf().all() == (threat.eps > 0)


def test_radius_is_infinite_when_the_bounds_keep_a_row_safe():
    assert prove_one(rotation(), [0.5], bq.Linf(0.1, bounds=(0, 1))).radius == math.inf


@pytest.mark.parametrize("eps", [0, 0.1])
def test_a_tie_is_never_proved(eps):
    proof = bq.certify(rotation(gain=0.0), [[0.5], [0.5]], [0, 1], bq.Linf(eps))
    assert proof.outcomes == ("undecided", "broken")
    assert not proof.radius.any()


def test_a_constant_lead_is_proved_everywhere():
    assert prove_one(rotation(1.0, gain=0.0), [0.5], bq.L2(9)).radius == math.inf


@pytest.mark.parametrize(
    ("head", "radius"),
    [(Wrapped(lambda z: z - 0.5), math.pi / 3), (Wrapped(lambda z: (1 + z) / 2), math.pi / 2)],
)
def test_a_single_output_is_a_logit_or_a_probability(head, radius):
    model = nn.Sequential(Toy(nn.Identity(), rotation().circuit, ["Z"], nn.Identity()), head)
    proof = bq.certify(model, [[0.0], [3.0]], [1, 0], bq.Linf(0.1))
    assert proof.radius.tolist() == pytest.approx([radius, 3 - radius], rel=2e-3)


@pytest.mark.parametrize(
    ("shift", "gain", "repeats"), [(0.0, 1e6, 1), (3e4, 1.0, 1), (0.0, 1.0, 500), (100.0, 1e4, 20)]
)
def test_slack_covers_float32_right_up_to_the_radius(shift, gain, repeats):
    model = rotation(repeats=repeats, gain=gain, rate=0.7 / repeats)
    model.front.bias.data.fill_(-0.7 * shift / repeats)
    x = shift + torch.linspace(0.5, 2, 50)[:, None]
    y = torch.zeros(50, dtype=torch.long)
    proof = bq.certify(model, x, y, bq.Linf(0))
    assert proof.certified.all()
    assert (proof.margin <= margin_of(model, x, y)).all()
    assert (margin_of(model, (x + proof.radius[:, None]).float(), y) > 0).all()


def test_a_margin_inside_the_slack_is_undecided_in_float32_alone():
    model = rotation(-1 + 1e-6)
    assert prove_one(model, [0.0], bq.Linf(0)).outcomes == ("undecided",)
    assert prove_one(model.double(), [0.0], bq.Linf(0)).outcomes == ("proved",)


@pytest.mark.parametrize("confidence", [0.9, 0.999])
def test_shots_needed_suffice_and_are_not_far_too_many(confidence):
    proof = prove_one(rotation(), [1.3], bq.Linf(0.2), confidence=confidence)
    for shots, angle in ((proof.shots_needed, 1.3), (proof.robust_shots_needed, 1.5)):
        enough, chance = int(shots), (1 + math.cos(angle)) / 2
        assert (
            binom.cdf(enough // 2, enough, chance)
            < 1 - confidence
            < binom.cdf(enough // 8, enough // 4, chance)
        )
    assert (proof.accuracy_with_shots(enough - 1), proof.accuracy_with_shots(enough)) == (0, 1)


def test_on_a_backend_with_shots_a_proof_allows_for_them():
    model = rotation()
    needed = int(prove_one(model, [1.3], bq.Linf(0.2)).robust_shots_needed)
    for shots, outcome in ((needed, "proved"), (needed - 5, "undecided")):
        model.backend = bq.Simulator(shots=shots, seed=0)
        proof = prove_one(model, [1.3], bq.Linf(0.2))
        assert (proof.outcomes, proof.shots, int(proof.robust_shots_needed)) == ((outcome,), shots, needed)
    assert (model(torch.full((2000, 1), 1.5)).argmax(1) == 0).float().mean() > 0.99


def test_a_row_may_run_its_circuit_once_a_patch():
    class Patches(Toy):
        def forward(self, x):
            values = self.backend.expectations(self.circuit, x.reshape(-1, 1), self.observables)
            return self.head(values.view(len(x), 2).sum(1, keepdim=True))

    proof = prove_one(Patches(None, rotation().circuit, ["Z"], lead()), [0.0, 1.0], bq.Linf(0.5))
    assert proof.margin == pytest.approx(math.cos(0.5) + math.cos(1.5), abs=1e-4)


def test_many_features_and_few_free_ones():
    rows = torch.rand(4, 150, 150, generator=torch.Generator().manual_seed(0))
    data = bq.Dataset.from_arrays(rows, [0, 1, 0, 1], rows, [0, 1, 0, 1], bounds=(0, 1))
    model = bq.models.reuploading(data, n_qubits=2, n_layers=20)
    model.weight.data[:3] = 2
    y, scale = model(rows).argmax(1), torch.arange(150**2) < 3
    proof = bq.certify(model, rows, y, bq.Linf(0.2, scale=scale))
    assert not proof.undecided.any()
    assert proof.counterexamples.shape[1:] == (150, 150)


def test_a_point_in_the_box_of_components_is_no_counterexample():
    """Both components reach 1, but never at once, and only there is the margin negative."""
    circuit = Circuit(2, [op("RY", 0, Slot(0)), op("RY", 1, Slot(1))])
    front = linear([[0.25, 0.25, 0.25, 0.25], [0.25, 0.25, -0.25, -0.25]])
    model = Toy(front, circuit, ["ZI", "IZ"], linear([[1.0, 1.0], [0, 0]], [-1.5, 0]))
    proof = prove_one(model, [0.0] * 4, bq.Linf(1.0))
    assert proof.methods == ("branch and bound",)
    assert proof.outcomes == ("proved",)


def test_small_fashion_model_is_decided(real_data):
    model, data = small_model(real_data / "fashion-mnist")
    for fraction, undecided in ((0.03, 0), (0.05, 2)):
        proof = bq.certify(model, data.x_test[:100], data.y_test[:100], bq.Linf(fraction * math.pi))
        assert proof.undecided.sum() <= undecided
        assert proof.certified_accuracy > 0.5
