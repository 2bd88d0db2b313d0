"""The exact solution on states, against solvers and matrices that we did not write."""

import numpy as np
import pennylane as qml
import pytest
import torch
import torch.nn.functional as F
from scipy.optimize import minimize
from torch import nn

import bulwarq as bq
from bulwarq.backends.outcomes import measured
from bulwarq.certification.least_margin import LeastMargin
from bulwarq.circuits import Circuit, Slot, op
from bulwarq.circuits.outcomes import Outcomes
from bulwarq.errors import InputError, UnsupportedError
from bulwarq.results.certification import Certification


def random_states(n_rows, n_qubits, seed=0):
    x = torch.randn(n_rows, 2**n_qubits, dtype=torch.complex64, generator=torch.Generator().manual_seed(seed))
    return x / x.norm(dim=1, keepdim=True)


def infidelity(a, b):
    a, b = (F.normalize(v.to(torch.complex128)) for v in (a, b))
    return 1 - (a.conj() * b).sum(1).abs().square()


class Net(nn.Module):
    """A user's own module: rotations and a ring of CNOTs, twice, and a linear head."""

    def __init__(self, n_qubits, observables, n_outputs=3, front=lambda x: x, **backend):
        super().__init__()
        gates = []
        for layer in range(2):
            first = 2 * layer * n_qubits
            gates += [op("RX", q, Slot(first + q)) for q in range(n_qubits)]
            gates += [op("RY", q, Slot(first + n_qubits + q)) for q in range(n_qubits)]
            gates += [op("CNOT", (q, (q + 1) % n_qubits)) for q in range(n_qubits)]
        self.circuit, self.observables, self.front = Circuit(n_qubits, gates), observables, front
        self.backend = bq.Simulator(**backend)
        torch.manual_seed(n_qubits)
        self.weight = nn.Parameter(6 * torch.rand(self.circuit.n_slots))
        self.head = nn.Linear(len(observables), n_outputs)

    def forward(self, x):
        angles = self.weight.expand(len(x), -1)
        return self.head(measured(self.backend, self.circuit, angles, self.observables, state=self.front(x)))


def score_matrices(net, n_inputs, shrink=1.0):
    """Each class's observable on the input, from PennyLane. Extra qubits come first, and start at 0."""
    n, angles = net.circuit.n_qubits, net.weight.tolist()
    gates = [
        getattr(qml, o.gate)(*[angles[a.index] for a in o.angles], wires=o.qubits)
        for o in net.circuit.operations
    ]
    unitary = qml.matrix(qml.tape.QuantumScript(gates), wire_order=range(n))[:, : 2**n_inputs]
    letters = {"I": np.eye(2), "0": np.diag([1, 0]), "1": np.diag([0, 1])}
    letters |= {name: shrink * getattr(qml, name).compute_matrix() for name in "XYZ"}
    read = []
    for string in net.observables:
        matrix = np.eye(1)
        for letter in string:
            matrix = np.kron(matrix, letters[letter])
        read.append(unitary.conj().T @ matrix @ unitary)
    weight, bias = net.head.weight.detach().double().numpy(), net.head.bias.detach().double().numpy()
    return np.tensordot(weight, read, 1) + bias[:, None, None] * np.eye(2**n_inputs)


def least_by_scipy(matrix, state, eps):
    state, size = state / np.linalg.norm(state), len(state)

    def unit(v):
        return (v[:size] + 1j * v[size:]) / np.linalg.norm(v)

    near = {"type": "ineq", "fun": lambda v: abs(state.conj() @ unit(v)) ** 2 - (1 - eps)}
    starts = np.r_[state.real, state.imag] + 0.05 * np.random.default_rng(0).normal(size=(2, 2 * size))
    found = [
        minimize(lambda v: (unit(v).conj() @ matrix @ unit(v)).real, start, constraints=near, tol=1e-12)
        for start in starts
    ]
    return min(one.fun for one in found if near["fun"](one.x) > -1e-8)


def certified(model, x, eps, y=None):
    y = model(x).argmax(1) if y is None else y
    return bq.certify(model, x, y, bq.Infidelity(eps), progress=False)


CASES = {
    "Z strings": lambda: (Net(3, ("ZII", "IZZ", "IIZ")), 3),
    "one other basis": lambda: (Net(3, ("XIY", "XII", "IIY")), 3),
    "outcomes": lambda: (Net(3, Outcomes(3, (2, 0))), 3),
    "all zeros": lambda: (Net(2, Outcomes(2, (0, 1), zero_only=True)), 2),
    "several bases": lambda: (Net(2, ("XI", "ZY", "YY")), 2),
    "an extra qubit": lambda: (Net(3, ("ZII", "IZZ"), front=lambda x: F.pad(x, (0, 4))), 2),
    "noise": lambda: (Net(2, ("ZI", "ZZ"), noise=bq.Noise(readout=0.1)), 2),
}


@pytest.mark.parametrize("case", CASES)
def test_least_margins_are_those_that_scipy_finds(case):
    net, n_inputs = CASES[case]()
    x = random_states(2, n_inputs).to(torch.complex128)
    proof = certified(net.double(), x, 0.1)
    matrices = score_matrices(net, n_inputs, shrink=0.8 if case == "noise" else 1)
    for state, label, margin in zip(x.numpy(), proof.labels.tolist(), proof.margin, strict=True):
        rivals = [matrices[label] - matrices[rival] for rival in {0, 1, 2} - {label}]
        assert margin == pytest.approx(min(least_by_scipy(m, state, 0.1) for m in rivals), abs=1e-6)


@pytest.mark.parametrize(("n_qubits", "n_classes"), [(2, 2), (3, 4), (5, 2), (8, 3), (12, 2), (12, 4)])
def test_attacked_and_proved_accuracy_are_equal(n_qubits, n_classes):
    net, x = Net(n_qubits, bq.circuits.z_on_each(n_qubits), n_classes), random_states(12, n_qubits)
    net.head.bias.data.zero_()
    y = net(x).argmax(1)
    eps = float(certified(net, x, 0).radius.quantile(0.5))
    proof = certified(net, x, eps)
    assert proof.certified.sum() == proof.broken.sum() == 6
    assert proof.proved_by == {"exact": 6}
    assert (net(proof.counterexamples).argmax(1) != y[proof.broken]).all()
    assert (infidelity(proof.counterexamples, x[proof.broken]) <= eps).all()
    attacked = bq.evaluate(net, x, y, bq.Infidelity(eps), progress=False)
    assert attacked.robust_accuracy == proof.certified_accuracy


@pytest.mark.parametrize("case", [case for case in CASES if case != "all zeros"])
def test_the_radius_is_where_a_row_breaks(case):
    net, n_inputs = CASES[case]()
    net.head.bias.data.zero_()
    for x in random_states(2, n_inputs).split(1):
        radius = float(certified(net, x, 0.3).radius)
        assert certified(net, x, 0.99 * radius).outcomes == ("proved",)
        assert certified(net, x, min(1.01 * radius, 1)).outcomes == ("broken",)


@pytest.mark.parametrize("case", ["Z strings", "several bases"])
def test_a_global_phase_changes_nothing(case):
    net, n_inputs = CASES[case]()
    x = random_states(20, n_inputs)
    plain, turned = (
        certified(net, x, 0.03),
        certified(net, x * torch.exp(1j * torch.arange(20))[:, None], 0.03),
    )
    assert plain.outcomes == turned.outcomes
    assert torch.allclose(plain.margin, turned.margin, atol=1e-6)
    assert torch.allclose(plain.radius, turned.radius, atol=1e-6)


@pytest.mark.parametrize(
    ("chances", "eps", "least"),
    [
        ([0, 0, 1], 0.2, 0.8 * 3 - 0.2),  # all that moves goes to an outcome of probability 0
        ([0, 0.5, 0.5], 0.5, -1 + 0.5 / (0.5 / 2 + 0.5 / 4)),  # the maximum lies at mu = min(d)
        ([0.9, 0.1, 0], 0.2, -1),
        ([1, 0, 0], 0, -1),
        ([0, 0.5, 0.5], 0, 2),
        ([0, 0, 1], 1, -1),
    ],
)
def test_degenerate_cases(chances, eps, least):
    values, state = torch.tensor([[-1.0, 1, 3]]).double(), torch.tensor([chances]).double().sqrt() * 1j
    margin = LeastMargin(values, torch.arange(3), F.normalize(state))
    worst = margin.worst(eps)
    assert margin.within(eps).item() == pytest.approx(least, abs=1e-7)
    assert (worst.abs().square() * values).sum().item() == pytest.approx(least, abs=1e-7)
    assert infidelity(worst, state) <= eps + 1e-10


def test_bound_and_worst_state_meet_on_sparse_states():
    torch.manual_seed(0)
    values = torch.randint(-3, 4, (500, 8)).double()
    states = torch.randn(500, 8, dtype=torch.complex128) * 10.0 ** -torch.randint(0, 20, (500, 8)).double()
    states = F.normalize(states, eps=0)
    margins = LeastMargin(values, torch.arange(8), states)
    for eps in (0, 1e-9, 0.01, 0.5, 0.999, 1):
        worst = margins.worst(eps)
        assert torch.allclose((worst.abs().square() * values).sum(1), margins.within(eps), rtol=0, atol=1e-9)
        assert (infidelity(worst, states) <= eps + 1e-10).all()


def test_eps_0_and_1_and_a_tie():
    net, x = Net(2, ("ZI", "IZ"), 2), random_states(8, 2)
    net.head.bias.data.zero_()
    assert certified(net, x, 0).certified.all()
    assert certified(net, x, 1).broken.all()
    net.head.weight.data.zero_()
    assert certified(net, x, 0.1).undecided.all()
    net.head.bias.data[1] = 1
    assert (certified(net, x, 1).radius == 1).all()


def test_a_lone_score_has_its_threshold():
    net, x = Net(2, ("ZI",), 1), random_states(30, 2)
    net.head.weight.data.fill_(1), net.head.bias.data.zero_()
    net.outputs = bq.models.Outputs("score", threshold=0.3)
    score = net(x)[:, 0].detach().double()
    proof = certified(net, x, 0.02, y=(score > 0.3).long())
    assert torch.allclose(proof.radius, ((score.acos() - np.arccos(0.3)) / 2).sin().square(), atol=1e-4)


def test_inference_mode_changes_nothing():
    for net, n_inputs in (CASES["Z strings"](), CASES["several bases"]()):
        x = random_states(6, n_inputs)
        with torch.inference_mode():
            inside = certified(net, x, 0.1)
        assert inside == certified(net, x, 0.1)


def test_shots_and_json():
    net, x = Net(2, ("ZI", "IZ"), 2), random_states(30, 2)
    net.head.bias.data.zero_()
    y = net(x).argmax(1)
    exact = certified(net, x, 0.02)
    assert (exact.robust_shots_needed >= exact.shots_needed).all()
    read = Certification.model_validate_json(exact.model_dump_json())
    assert len(read.counterexamples)
    assert torch.equal(read.counterexamples, exact.counterexamples)
    net.backend = bq.Simulator(shots=200)
    sampled = certified(net, x, 0.02, y)
    assert 0 < sampled.certified.sum() < exact.certified.sum()
    assert torch.equal(sampled.certified, exact.robust_shots_needed <= 200)


class Changed(Net):
    def __init__(self, after):
        super().__init__(2, ("ZI", "IZ"))
        self.after = after

    def forward(self, x):
        return self.after(super().forward(x), x)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (Net(2, ("ZI",), front=lambda x: x.where(x.abs() < 0.999, 0.5)), "changes the state"),
        (Net(2, ("ZI",), front=lambda x: x * x), "changes the state"),
        (Net(2, ("ZI",), front=lambda x: x.conj()), "unchanged"),
        (Net(2, ("ZI",), front=lambda x: x * torch.arange(1, 5)), "unchanged"),
        (Net(3, ("ZII",), front=lambda x: F.pad(x, (0, 4), value=1)), "unchanged"),
        (Changed(lambda out, x: out.clamp(max=50)), "head is not linear"),
        (Changed(lambda out, x: out + (x.abs()[:, :1] > 0.999)), "amplitudes themselves"),
        (Changed(lambda out, x: -out if (x.abs() > 0.999).any() else out), "reads out"),
        (Changed(lambda out, x: -out if len((x.abs() > 0.999).nonzero()) else out), "reads out"),
    ],
)
def test_other_models_are_refused_with_the_reason(model, reason):
    with pytest.raises(UnsupportedError, match=f"{reason}.*evaluate"):
        certified(model, random_states(4, 2), 0.01)


def test_limits():
    with pytest.raises(UnsupportedError, match="states of 10 qubits"):
        certified(Net(11, ("X" * 11, "Z" * 11)), random_states(2, 11), 0.01)
    with pytest.raises(UnsupportedError, match="Infidelity"):
        bq.certify_smoothed(Net(2, ("ZI",)), random_states(2, 2), [0, 1], sigma=0.1)
    with pytest.raises(InputError, match="sharpness"):
        bq.defenses.Certified(bq.Infidelity(0.1), sharpness=10)


@pytest.mark.parametrize("case", ["Z strings", "noise"])
def test_the_training_loss_has_the_gradient_of_the_exact_margins(case):
    net, n_inputs = CASES[case]()
    net, x, y = net.double(), random_states(4, n_inputs).to(torch.complex128), torch.tensor([0, 1, 2, 0])
    defense, step = bq.defenses.Certified(bq.Infidelity(0.1)), torch.randn_like(net.weight) * 1e-6
    before = defense(net, x, y)
    before.backward()
    net.weight.data += step
    assert (defense(net, x, y) - before).item() == pytest.approx((net.weight.grad @ step).item(), rel=1e-3)


def clusters(n_qubits=3, n_classes=3):
    y = torch.arange(90) % n_classes
    x = F.normalize(random_states(n_classes, n_qubits, seed=1)[y] + 0.3 * random_states(90, n_qubits))
    return bq.Dataset.from_arrays(x[:60], y[:60], x[60:], y[60:])


@pytest.mark.parametrize("kind", ["amplitude", "qcnn", "kernel"])
def test_built_in_models_are_hardened_and_decided(kind):
    data, threat = clusters(), bq.Infidelity(0.05)
    model = getattr(bq.models, kind)(
        data, **{"amplitude": {"n_layers": 8}, "kernel": {"n_support": 12}}.get(kind, {})
    )
    before = bq.certify(model, data.x_test, data.y_test, threat, progress=False)
    bq.train(
        model,
        data,
        defense=bq.defenses.Certified(threat),
        epochs=25,
        batch_size=60,
        learning_rate=0.1,
        progress=False,
    )
    after = bq.certify(model, data.x_test, data.y_test, threat, progress=False)
    assert not after.undecided.any()
    assert after.certified_accuracy > before.certified_accuracy + 0.3
