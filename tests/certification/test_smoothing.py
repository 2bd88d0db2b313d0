import pytest
import torch
from scipy.stats import binomtest, norm
from torch import nn

import bulwarq as bq
from bulwarq.errors import InputError
from bulwarq.results.certification import Certification, SmoothedCertification
from tests.certification.toys import linear, rotation

PLANE = linear([[0.6, 0.8]])  # smoothing leaves it as it is, so the true radius is the distance to it


def at_distance(distances):
    return torch.tensor(distances)[:, None] * PLANE.weight.detach()


def test_radius_approaches_the_distance_to_a_plane_from_below():
    distances = [0.1, 0.3, 0.5, -0.4]
    result = bq.certify_smoothed(PLANE, at_distance(distances), [1, 1, 1, 0], sigma=0.25, n_certify=20_000)
    fractions = result.radius / torch.tensor(distances).abs()
    assert ((fractions > 0.88) & (fractions <= 1)).all()
    for votes, radius in zip(result.votes.tolist(), result.radius.tolist(), strict=True):
        low = binomtest(votes, 20_000, alternative="greater").proportion_ci(0.999, "exact").low
        assert radius == pytest.approx(0.25 * norm.ppf(low))


def test_too_large_a_radius_is_no_more_common_than_the_confidence_allows():
    result = bq.certify_smoothed(
        PLANE, at_distance([0.2] * 2000), [1] * 2000, sigma=0.25, n_certify=100, confidence=0.9
    )
    assert 0.03 < (result.radius > 0.2).double().mean() < 0.1


def test_the_class_is_chosen_on_other_draws():
    """On the plane, choosing the winner of the certifying draws would double the false certificates."""
    result = bq.certify_smoothed(
        PLANE, at_distance([0.0] * 2000), [1] * 2000, sigma=1, n_certify=101, confidence=0.8
    )
    assert 0.1 < (~result.abstained).double().mean() < 0.2


def test_abstentions_and_wrong_answers_are_not_certified():
    result = bq.certify_smoothed(PLANE, at_distance([0.0, 1.0, 1.0]), [1, 0, 1], sigma=0.25)
    assert result.predictions.tolist() == [-1, 1, 1]
    assert result.certified_at(0).tolist() == [False, False, True]


def test_result_says_what_it_covers_and_is_no_exact_proof():
    result = bq.certify_smoothed(rotation(), [[0.0]], [0], sigma=0.5, confidence=0.99)
    assert not isinstance(result, Certification)
    assert "the smoothed model" in str(result)
    assert "confidence 0.99" in str(result)
    assert torch.equal(
        SmoothedCertification.model_validate_json(result.model_dump_json()).radius, result.radius
    )


def test_scale_stretches_the_noise_and_zero_freezes_a_feature():
    result = bq.certify_smoothed(PLANE, at_distance([0.4]), [1], sigma=0.25, scale=[0, 2], n_certify=20_000)
    assert 0.22 < result.radius <= 0.25


def test_seeded_and_in_eval_mode():
    model, x = nn.Sequential(nn.Dropout(0.9), PLANE), at_distance([0.2, 0.3])
    state = torch.get_rng_state()
    first, other = (bq.certify_smoothed(model, x, [1, 1], sigma=0.25, seed=seed) for seed in (0, 1))
    assert torch.equal(first.votes, bq.certify_smoothed(PLANE, x.numpy(), [1, 1], sigma=0.25).votes)
    assert not torch.equal(first.votes, other.votes)
    assert model.training
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sigma": 0}, "sigma is 0"),
        ({"n_certify": 0}, "n_certify is 0"),
        ({"confidence": 95}, "confidence is 95"),
        ({"y": [0, 1]}, "one label for each"),
        ({"x": [[1e9, 0.0]]}, "too fine"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(InputError, match=message):
        bq.certify_smoothed(PLANE, **{"x": [[0.0, 1.0]], "y": [1], "sigma": 0.25} | change)


def test_alpha_given_as_the_confidence_and_an_empty_batch_are_refused():
    with pytest.raises(bq.BulwarqError, match=r"confidence is 0\.001.*0\.999"):
        bq.certify_smoothed(rotation(), [[0.0]], [0], sigma=0.5, confidence=0.001)
    iris = bq.load_data("iris")
    with pytest.raises(bq.BulwarqError, match="no rows"):
        bq.certify_smoothed(bq.models.fourier(iris), iris.x_test[:0], iris.y_test[:0], sigma=0.5)
