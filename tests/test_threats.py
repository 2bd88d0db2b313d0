import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize

import bulwarq as bq
from tests.toy_models import limited

THREATS = [bq.Linf, bq.L2]


def random_ball(kind, seed, eps, dtype=torch.float64, size=1.0):
    generator = torch.Generator().manual_seed(seed)
    x = size * (1.4 * torch.rand(3, 6, generator=generator, dtype=dtype) - 0.2).clamp(0, 1)
    scale = torch.rand(6, generator=generator) + 0.2
    scale[seed % 6] = 0
    ball = kind(eps, bounds=(0, size), scale=scale).for_model(None, x).around(x)
    return ball, torch.randn(3, 6, generator=generator, dtype=dtype), generator


@given(st.sampled_from(THREATS), st.integers(0, 999), st.floats(0, 3), st.sampled_from([1.0, 1e5]))
def test_every_point_stays_in_the_threat_despite_rounding(kind, seed, eps, size):
    ball, noise, generator = random_ball(kind, seed, eps, torch.float32, size)
    for points in (
        ball.project(ball.centre + 5 * noise),
        ball.furthest(noise),
        ball.furthest(noise * 1e-30),
        ball.step(ball.centre, noise, 10.0),
        ball.sample(generator),
        ball.sample_edge(generator),
    ):
        assert (ball.distance(points) <= eps * (1 + 1e-5)).all()
        assert points.clamp(0, size).equal(points)
        assert points[:, seed % 6].equal(ball.centre[:, seed % 6])


@pytest.mark.parametrize("seed", range(6))
def test_l2_projection_and_linear_optimum_match_a_general_solver(seed):
    eps = 0.3 * (seed + 1)
    ball, noise, _ = random_ball(bq.L2, seed, eps)
    free = ball.stretch > 0
    x, scale, wish = (values[free].numpy() for values in (ball.centre[0], ball.stretch, noise[0]))

    def solve(cost):
        limits = list(zip(-x / scale, (1 - x) / scale, strict=True))
        inside = {"type": "ineq", "fun": lambda u: eps**2 - u @ u}
        return x + scale * minimize(cost, 0 * x, bounds=limits, constraints=inside, tol=1e-13).x

    nearest = solve(lambda u: np.sum((u - wish / scale) ** 2))
    assert ball.project(ball.centre + noise)[0, free].numpy() == pytest.approx(nearest, abs=1e-4)
    assert ball.furthest(noise)[0, free].numpy() == pytest.approx(
        solve(lambda u: -wish @ (scale * u)), abs=1e-4
    )


@pytest.mark.parametrize("kind", THREATS)
def test_no_gradient_means_no_move_and_inner_points_stay(kind):
    ball, noise, generator = random_ball(kind, 1, 0.3)
    assert ball.furthest(0 * noise).equal(ball.centre)
    inner = ball.sample(generator)
    assert torch.allclose(ball.project(inner), inner, atol=1e-12)


def test_omitted_bounds_are_the_models_and_none_means_none():
    model, x = limited(torch.nn.Identity(), (0, 1), (1,)), torch.tensor([[0.95, 0.5]])
    assert bq.Linf(0.1).for_model(model, x).around(x).box[1][0].tolist() == [1, 0.5]
    assert bq.Linf(0.1, bounds=None).for_model(model, x).around(x).box[1][0].tolist() == pytest.approx(
        [1.05, 0.5]
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"eps": -1}, "eps is -1"),
        ({"eps": math.nan}, "eps is nan"),
        ({"eps": [0.1, 0.2]}, "scale="),
        ({"eps": 1, "bounds": 1}, "a pair"),
        ({"eps": 1, "bounds": "none"}, "a pair"),
        ({"eps": 1, "bounds": (1, 0)}, "at most"),
        ({"eps": 1, "bounds": (0, 0.25)}, "Feature 0 of row 0 is 0.5"),
        ({"eps": 1, "scale": [1, -1]}, "-1 for feature 1"),
        ({"eps": 1, "scale": [1, 1, 1]}, "does not fit"),
    ],
)
def test_bad_threats_are_refused(arguments, message):
    with pytest.raises(bq.BulwarqError, match=message):
        bq.Linf(**arguments).for_model(None, torch.full((1, 2), 0.5))


def test_a_threat_projects_steps_and_samples():
    x, far = torch.zeros(1, 2), torch.tensor([[3.0, 4.0]])
    threat = bq.L2(1).for_model(None, x)
    assert threat.project(x, far)[0].tolist() == pytest.approx([0.6, 0.8])
    assert threat.direction(far)[0].tolist() == pytest.approx([0.6, 0.8])
    assert threat.around(x).distance(far) == 5
    assert 0 < threat.around(x).distance(threat.sample(x)) <= 1


def test_a_threat_needs_a_model_only_for_the_bounds_that_it_leaves_out():
    x = torch.tensor([[0.95, 0.5]])
    assert bq.Linf(0.25, bounds=(0, 1)).project(x, x + 1).tolist() == [[1, 0.75]]
    with pytest.raises(bq.BulwarqError, match="for_model"):
        bq.Linf(0.25).project(x, x + 1)


@given(st.sampled_from(THREATS), st.integers(0, 999))
def test_some_rows_of_a_ball_keep_their_own_boxes(kind, seed):
    ball, rows = random_ball(kind, seed, 0.3)[0], torch.tensor([2, 2, 0])
    fresh, smaller = ball[rows].box, ball.resized(ball.radius / 2).box
    assert all(map(torch.equal, fresh, (side[rows] for side in ball.box)))
    assert all(map(torch.equal, fresh, ball[rows].box))
    assert all(map(torch.equal, smaller, ball.resized(ball.radius / 2).box))


def test_a_plain_modules_attribute_is_not_taken_for_its_bounds():
    module = torch.nn.Linear(2, 2)
    module.bounds, module.fixed_features = (-1, 1), (0,)
    x = torch.ones(1, 2)
    assert bq.Linf(0.5).for_model(module, x).around(x).box[1].tolist() == [[1.5, 1.5]]
