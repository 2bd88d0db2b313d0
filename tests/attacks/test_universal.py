import pytest
import torch

import bulwarq as bq
from bulwarq.attacks import Universal
from bulwarq.errors import InputError, UnsupportedError
from tests.toy_models import linear_task
from tests.toy_states import infidelity, random_states, state_task, with_phases


@pytest.mark.parametrize(("threat", "order"), [(bq.Linf(0.1), torch.inf), (bq.L2(0.3), 2)])
def test_on_a_linear_model_it_fools_as_many_as_the_best_shift(threat, order):
    model, x, y = linear_task(n_classes=2, n_rows=100)
    weight = (model[1].weight[0] - model[1].weight[1]).detach()
    best = threat.eps * (weight.sign() if order > 2 else weight / weight.norm())
    most = max((model(x + way * best).argmax(1) != y).sum() for way in (1, -1))
    found = Universal()(model, x, y, threat)
    assert (model(found).argmax(1) != y).sum() == most > 10
    assert torch.allclose(found - x, (found - x)[0], atol=1e-6)
    assert ((found - x).norm(order, dim=1) <= threat.eps * (1 + 1e-6)).all()


def test_one_shift_serves_more_rows_than_fit_in_a_block():
    model, x, y = linear_task(n_rows=2100)
    found = Universal(steps=3, restarts=0)(model, x, y, bq.Linf(0.1))
    assert torch.allclose(found - x, (found - x)[0], atol=1e-6)
    assert not found.equal(x)


def test_a_shift_keeps_to_bounds_and_frozen_features_on_new_rows():
    model, x, y = linear_task(shape=(3, 4))
    scale = torch.ones(3, 4).index_fill(0, torch.tensor(0), 0)
    perturbation = Universal().fit(model, x[:30], y[:30], bq.Linf(0.2, bounds=(0, 1), scale=scale))
    assert perturbation.shift.abs().amax(1).tolist() == pytest.approx([0, 0.2, 0.2])
    new = x[30:].double()
    assert torch.allclose(perturbation(new.numpy()), (new + perturbation.shift).clamp(0, 1))
    with pytest.raises(InputError, match="outside the bounds"):
        perturbation(x + 1)
    with pytest.raises(InputError, match=r"rows of shape \(3, 4\)"):
        perturbation(x[:, 0])
    with pytest.raises(UnsupportedError, match=r"Read \.shift"):
        _ = perturbation.unitary


@pytest.mark.parametrize("rank", [4, 64])
def test_one_unitary_keeps_every_state_within_the_threat(rank):
    model, x, y = state_task(n_qubits=4)
    perturbation = Universal(rank=rank).fit(model, x, y, bq.Infidelity(0.05))
    unitary, new = perturbation.unitary, random_states(20, 4, seed=5, dtype=torch.complex128)
    assert torch.allclose(unitary @ unitary.mH, torch.eye(16).to(unitary))
    assert torch.allclose(perturbation(new), new @ unitary.T)
    assert torch.linalg.eigvals(unitary).real.min() ** 2 >= 0.95
    assert (infidelity(x, perturbation(x)) <= 0.05).all()
    assert (model(perturbation(x)).argmax(1) != y).sum() > (3 if rank == 4 else 25)


@pytest.mark.parametrize("states", [False, True])
def test_a_score_counts_only_rows_that_it_was_not_fitted_on(states):
    model, x, y = state_task(n_rows=60) if states else linear_task()
    perturbation = Universal().fit(model, x[:40], y[:40], bq.Infidelity(0.1) if states else bq.Linf(0.2))
    again = with_phases(x) if states else x.double()
    score = perturbation.score(model, again, y)
    assert (score.n_samples, score.n_left_out, score.clean_accuracy) == (20, 40, 1)
    assert score.attacked_accuracy == (model(perturbation(x[40:])).argmax(1) == y[40:]).double().mean() < 0.9
    with pytest.raises(InputError, match="no row that the perturbation was not fitted on"):
        perturbation.score(model, again[:40], y[:40])
