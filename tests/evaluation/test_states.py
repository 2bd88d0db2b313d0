import pytest
import torch
from torch import nn

import bulwarq as bq
from bulwarq.arguments.states import real_rows
from bulwarq.errors import InputError, UnsupportedError
from bulwarq.results.evaluation import Evaluation
from tests.toy_models import Wrapped
from tests.toy_states import Observables, infidelity, least_margins, random_states, state_task, with_phases

THREAT = bq.Infidelity(0.01)


def evaluate(model, x, y, threat=THREAT, **options):
    return bq.evaluate(model, x, y, threat, progress=False, **options)


def codes(result):
    return [finding.code for finding in result.findings]


def circuit_task():
    """Return a circuit, and data that it classifies without error."""
    x = random_states(40, 3)
    unlabelled = bq.Dataset.from_arrays(x[:30], torch.arange(30) % 2, x[30:], torch.arange(10) % 2)
    model = bq.models.amplitude(unlabelled, n_layers=2, init_scale=3)
    return model, x, model(x).argmax(1)


@pytest.mark.parametrize(("n_qubits", "n_classes", "eps"), [(2, 2, 0.03), (3, 3, 0.01), (5, 4, 0.001)])
def test_attacked_accuracy_is_the_exact_one_under_any_global_phase(n_qubits, n_classes, eps):
    model, x, y = state_task(n_qubits, n_classes)
    exact = least_margins(model.observables, x, y, eps) > 0
    assert 0 < exact.sum() < len(x)
    for states in (x, with_phases(x)):
        result = evaluate(model, states, y, bq.Infidelity(eps))
        assert result.robust.equal(exact)
        assert codes(result) == []


def test_the_curve_the_fidelities_and_the_stored_states():
    model, x, y = state_task()
    result = evaluate(model, x, y)
    for point in result.curve[4::8]:
        exact = (least_margins(model.observables, x, y, point.eps) > 0).double().mean()
        assert exact <= point.accuracy <= exact + 1.01 / len(x)
    assert torch.allclose(result.fidelity, 1 - infidelity(x, result.adversarial))
    assert result.fidelity.min() >= 1 - THREAT.eps
    assert Evaluation.model_validate_json(result.model_dump_json()).adversarial.equal(result.adversarial)


@pytest.mark.parametrize(("eps", "last"), [(0, 0), (0.7, 0.98), (1, 1)])
def test_the_curve_stops_at_an_infidelity_of_one(eps, last):
    result = evaluate(*state_task(n_rows=8), bq.Infidelity(eps))
    assert result.curve[-1].eps == pytest.approx(last)
    assert result.robust_accuracy == (eps == 0)


def test_candidates_are_judged_as_states():
    model, x, y = state_task()
    found = evaluate(model, x, y)
    again = evaluate(model, x, y, candidates=with_phases(found.adversarial).numpy())
    assert {again.broken_by[row] for row in found.fooled_rows} == {"verifier"}
    with pytest.raises(InputError, match="same kind as x"):
        evaluate(nn.Linear(8, 3), x.real, y, bq.L2(0.1), candidates=x)


def test_a_model_without_gradients_is_still_broken():
    model, x, y = state_task(n_rows=12)
    result = evaluate(Wrapped(lambda states: model(states).detach(), model), x, y)
    assert codes(result) == ["no-gradients"]
    assert result.robust.equal(least_margins(model.observables, x, y, THREAT.eps) > 0)


def test_faults_of_a_model_of_states_are_found():
    _, x, y = state_task(n_rows=8, n_classes=2)
    linear = nn.Linear(16, 2)
    assert "phase-dependent" in codes(
        evaluate(Wrapped(lambda states: linear(real_rows(states)), linear), x, y)
    )
    norm = Wrapped(lambda states: states.abs().square().sum(1, keepdim=True) * torch.tensor([2.0, -1]))
    assert "constant" in codes(evaluate(norm, x, y))


def test_a_model_on_shots_is_attacked_nearly_as_well():
    model, x, y = circuit_task()
    exact = evaluate(model, x, y)
    on_shots = evaluate(model.on(bq.Simulator(shots=20_000)), x, y)
    assert codes(exact) == []
    assert codes(on_shots) == ["random"]
    assert 0.1 < exact.robust_accuracy < 0.9
    assert on_shots.robust_accuracy == pytest.approx(exact.robust_accuracy, abs=0.06)
    assert on_shots.curve[5].accuracy == pytest.approx(exact.curve[5].accuracy, abs=0.06)


def test_real_amplitudes_are_said_to_be_attacked_with_real_changes_only():
    x, y = torch.rand(20, 4, generator=torch.Generator().manual_seed(0)), torch.arange(20) % 2
    model = bq.models.amplitude(bq.Dataset.from_arrays(x[:15], y[:15], x[15:], y[15:]), n_layers=1)
    assert "real-changes-only" in codes(evaluate(model, x, y, bq.L2(0.1)))
    assert "real changes only" in str(bq.certify(model, x, y, bq.L2(0.1), budget=0))


def test_transfer_and_fidelity():
    model, x, y = circuit_task()
    transfer = bq.transfer_matrix([model, Observables(3, 2)], x, y, THREAT, progress=False)
    found = bq.attacks.PGD()(model, x, y, THREAT)
    assert transfer.accuracy[0][0] == (model(found).argmax(1) == y).double().mean() < 1
    assert torch.allclose(
        bq.state_fidelity(model, x, with_phases(found)), 1 - infidelity(x, found), atol=1e-6
    )
    with pytest.raises(InputError, match="must match"):
        bq.state_fidelity(model, x, found[:3])


@pytest.mark.parametrize("defense", [bq.defenses.Adversarial, bq.defenses.Trades])
def test_a_defence_trains_on_attacked_states(defense):
    model, x, y = circuit_task()
    torch.manual_seed(0)
    weak, strong = (defense(bq.Infidelity(eps))(model, x, y) for eps in (0, 0.05))
    strong.backward()
    assert weak.item() == pytest.approx(nn.functional.cross_entropy(model(x), y).item(), abs=1e-4)
    assert strong > weak + 1
    assert model.weight.grad.any()


@pytest.mark.parametrize("defense", [bq.defenses.GaussianNoise(0.1), bq.defenses.Lipschitz()])
def test_defences_without_a_meaning_on_states_name_those_that_have_one(defense):
    model, x, y = circuit_task()
    with pytest.raises(UnsupportedError, match="Use Adversarial or Trades"):
        bq.train(model, bq.Dataset.from_arrays(x[:15], y[:15], x[15:], y[15:]), defense=defense, epochs=1)


def test_a_module_with_only_complex_weights_runs_in_their_precision():
    torch.manual_seed(0)
    layer = nn.Linear(8, 2, bias=False, dtype=torch.complex128)
    model, x = Wrapped(lambda states: layer(states).abs().square(), layer), random_states(10, 3)
    result = evaluate(model, x, model(x.to(torch.complex128)).argmax(1), bq.Infidelity(0.2))
    assert (result.clean_accuracy, result.robust_accuracy, result.adversarial.dtype) == (1, 0, x.dtype)


def test_eigenstates_are_broken_from_an_infidelity_of_one_half():
    model = Wrapped(lambda x: (x.abs().square() / x.abs().square().sum(1, keepdim=True))[:, :2] - 1)
    x, y = torch.eye(4, dtype=torch.complex64)[:2], [0, 1]
    below, above = (evaluate(model, x, y, bq.Infidelity(eps)) for eps in (0.49, 0.51))
    assert (below.robust_accuracy, above.robust_accuracy, codes(below)) == (1, 0, [])
