import pytest
import torch

import bulwarq as bq
from bulwarq.arguments.states import complex_rows, real_rows
from tests.toy_states import infidelity, random_states, with_phases


def every_kind_of_point(x, eps, vectors):
    ball, vectors = bq.Infidelity(eps).around(x), real_rows(vectors)
    inside = ball.sample(torch.Generator().manual_seed(0))
    points = [
        inside,
        ball.sample_edge(torch.Generator().manual_seed(0)),
        ball.project(vectors),
        ball.furthest(vectors),
        ball.step(inside, vectors, 2 * eps),
        *ball.probes(vectors),
    ]
    return [complex_rows(rows) for rows in points]


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
@pytest.mark.parametrize("n_qubits", [1, 3, 9])
@pytest.mark.parametrize("eps", [0, 1e-9, 1e-4, 0.05, 0.6, 0.999, 1])
def test_every_point_is_a_state_within_the_infidelity(dtype, n_qubits, eps):
    x, others = (random_states(30, n_qubits, seed, dtype) for seed in (0, 1))
    x[:2] = torch.eye(2**n_qubits)[:2]
    for vectors in (
        others,
        1e-30 * others,
        1e30 * others,
        0 * x,
        -x,
        1j * x,
        x.roll(1, 0),
        x + 1e-7 * others,
    ):
        for points in every_kind_of_point(x, eps, vectors):
            assert points.dtype == dtype
            assert (
                (points.to(torch.complex128).norm(dim=1) - 1).abs() < 2 * torch.finfo(dtype).eps + 1e-14
            ).all()
            assert (infidelity(x, points) <= eps + 1e-14).all()


def test_a_global_phase_passes_through():
    x, others = (random_states(20, 3, seed, torch.complex128) for seed in (0, 1))
    plain, turned = (
        every_kind_of_point(x, 0.1, others),
        every_kind_of_point(with_phases(x), 0.1, with_phases(others)),
    )
    for one, other in zip(plain, turned, strict=True):
        assert torch.allclose(with_phases(one), other)


def test_projection_keeps_states_inside_and_takes_others_to_the_nearest_on_the_edge():
    x, others, threat = random_states(50, 2), random_states(50, 2, seed=1), bq.Infidelity(0.5)
    projected, before = threat.project(x, others), infidelity(x, others)
    assert 0 < (before < 0.5).sum() < 50
    assert torch.allclose(infidelity(x, projected), before.clamp(max=0.5), atol=1e-6)
    way_left = (before.sqrt().asin() - torch.pi / 4).clamp(min=0)
    assert torch.allclose(infidelity(others, projected), way_left.sin().square(), atol=1e-6)
    assert torch.allclose(threat.around(x).distance(real_rows(others)).double(), before, atol=1e-6)


def test_samples_are_spread_like_random_states():
    x = random_states(1, 2).expand(4000, -1)
    drawn = bq.Infidelity(1).sample(x, torch.Generator().manual_seed(0))
    assert infidelity(x, drawn).mean() == pytest.approx(3 / 4, abs=0.02)
