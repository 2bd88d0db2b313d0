import math
from functools import reduce

import numpy as np
import pytest
import torch
from scipy.linalg import expm
from scipy.optimize import minimize

import bulwarq as bq
from bulwarq.attacks import APGD, FGSM, PGD, SPSA, Boundary, LocalUnitary, Margin, MinimumNorm, Noise, Square
from bulwarq.errors import InputError
from tests.toy_models import Wrapped, margins
from tests.toy_states import infidelity, least_margins, random_states, state_task, with_phases

THREAT = bq.Infidelity(0.01)
STRONG = [
    PGD(),
    APGD(steps=20),
    Margin(),
    MinimumNorm(),
    SPSA(steps=20),
    Square(queries=800),
    Boundary(steps=6),
]
PAULIS = np.array([[[0, 1], [1, 0]], [[0, -1j], [1j, 0]], [[1, 0], [0, -1]]])


def each(values):
    return pytest.mark.parametrize("attack", values, ids=lambda value: type(value).__name__)


@each([FGSM(), *STRONG])
def test_attacks_come_close_to_the_known_optimum(attack):
    model, x, y = state_task()
    breakable = (least_margins(model.observables, x, y, THREAT.eps) < 0).sum()
    found = attack(model, x, y, THREAT)
    assert 15 < breakable < 35
    assert 0.85 * breakable <= (model(found).argmax(1) != y).sum() <= breakable
    assert (infidelity(x, found) <= THREAT.eps).all()


def test_margin_reaches_the_least_margin():
    model, x, y = state_task(n_qubits=4)
    found = margins(model(Margin()(model, x, y, THREAT)), y)
    assert torch.allclose(found.double(), least_margins(model.observables, x, y, THREAT.eps), atol=1e-3)


@each([FGSM(), PGD(steps=5), APGD(steps=5), Noise(), LocalUnitary(steps=5), bq.attacks.Universal(steps=5)])
def test_a_global_phase_changes_nothing(attack):
    model, x, y = state_task(n_rows=10)
    model, x = model.double(), random_states(10, 3, seed=1, dtype=torch.complex128)
    plain, turned = (attack(model, states, y, THREAT) for states in (x, with_phases(x)))
    assert (infidelity(plain, turned) < 1e-9).all()


@each([PGD(), LocalUnitary(), bq.attacks.Universal()])
def test_a_target_is_reached_and_numpy_states_keep_their_precision(attack):
    model, _, _ = state_task()
    x = random_states(8, 3, dtype=torch.complex128)
    found = attack(model, x.numpy(), torch.zeros(8), bq.Infidelity(0.7), target=2)
    assert found.dtype == torch.complex128
    assert (model(found.to(torch.complex64)).argmax(1) == 2).all()
    assert (infidelity(x, found) <= 0.7).all()


@each([PGD(), LocalUnitary(steps=3), bq.attacks.Universal(steps=3)])
def test_no_budget_means_no_change(attack):
    model, x, y = state_task(n_rows=5)
    assert attack(model, x, y, bq.Infidelity(0)).equal(x)


def layer(angles):
    return reduce(np.kron, [expm(-0.5j * np.tensordot(each, PAULIS, 1)) for each in angles.reshape(-1, 3)])


def test_a_local_unitary_leaves_entanglement_as_it_was():
    model, x, y = state_task(n_qubits=4, n_rows=12)
    found = LocalUnitary()(model, x, y, bq.Infidelity(0.2))
    assert ((infidelity(x, found) > 0.1) & (infidelity(x, found) <= 0.2)).all()
    for qubit in range(1, 5):
        for width in (2, 4):
            before, after = (
                torch.linalg.svdvals(states.view(-1, 2, 2, 2, 2).movedim(qubit, 1).reshape(12, width, -1))
                for states in (x, found)
            )
            assert torch.allclose(before, after, atol=1e-5)


def test_a_local_unitary_matches_a_constrained_solver():
    model, x, y = state_task(n_qubits=2, n_classes=2, n_rows=6)
    found = margins(model(LocalUnitary()(model, x, y, bq.Infidelity(0.05))), y)
    observables = model.observables.detach().numpy()
    for state, label, ours in zip(x.numpy(), y.tolist(), found.tolist(), strict=True):
        margin = observables[label] - observables[1 - label]
        solved = minimize(
            lambda angles, s=state, m=margin: np.vdot(layer(angles) @ s, m @ layer(angles) @ s).real,
            np.full(6, 0.01),
            constraints={"type": "ineq", "fun": lambda a, s=state: abs(np.vdot(s, layer(a) @ s)) ** 2 - 0.95},
        )
        assert ours <= solved.fun + 0.01


@pytest.mark.parametrize(("max_angle", "eps", "angle"), [(0.2, 1, 0.2), (None, 0.25, math.pi / 3), (0, 1, 0)])
def test_a_rotation_stops_at_the_tighter_bound(max_angle, eps, angle):
    z_of_first_qubit = Wrapped(
        lambda x: (x.abs().square() @ torch.tensor([1.0, 1, -1, -1]))[:, None] * torch.tensor([1, -1])
    )
    x = torch.tensor([[1, 0, 0, 0j]])
    found = LocalUnitary(max_angle=max_angle)(z_of_first_qubit, x, [0], bq.Infidelity(eps))
    assert z_of_first_qubit(found)[0, 0] == pytest.approx(math.cos(angle), abs=1e-3)


def test_a_local_unitary_refuses_real_features():
    with pytest.raises(InputError, match="LocalUnitary rotates the qubits of a state"):
        LocalUnitary()(torch.nn.Linear(4, 2), torch.rand(3, 4), [0, 1, 0], bq.L2(0))
