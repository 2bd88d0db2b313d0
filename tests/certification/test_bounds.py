"""Cases where a bound is tight, so that one a little too generous fails, and known ways to prove too much."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import bulwarq as bq
from bulwarq.certification.bounds import METHODS, corner_bound
from bulwarq.certification.form import read_form
from bulwarq.certification.margins import Margins
from bulwarq.certification.reach import Reach
from bulwarq.certification.recording import local_copy
from bulwarq.certification.spectra import spectrum
from bulwarq.circuits import GATES, Circuit, Slot, op
from bulwarq.circuits.gates import matrix_of
from bulwarq.models.outputs import LOGITS
from tests.certification.toys import Sum, Toy, lead, linear, lowest_on_grid, prove_one, rotation

NORMS = pytest.mark.parametrize("norm", [bq.Linf, bq.L2])


def bounds_of(model, x, threat):
    """Return each method's bound on class 0's lead, with no slack."""
    x = torch.tensor([x], dtype=torch.float64)
    form = read_form(local_copy(model), x.shape[1:], LOGITS)
    reach = Reach(form, threat.for_model(model, x).around(x))
    lower, _ = reach.bound(Margins.of(form, torch.tensor([0]), 0, 0.99), x.new_tensor([threat.eps]))
    return dict(zip(METHODS, lower[0].tolist(), strict=True))


def amplitudes(front, offset=0.0):
    return Toy(front, Circuit(1, [op("Z", 0)]), ["Z"], lead(offset), amplitude=True)


@NORMS
@pytest.mark.parametrize(
    ("method", "x", "eps"),
    [
        ("lipschitz", math.pi / 2, 0.05),
        ("angle", math.pi / 2, 0.7),
        ("angle", 0.0, 0.7),
        ("second order", 0.0, 0.05),
        ("second order", math.pi / 2, 0.002),
    ],
)
def test_bound_is_tight_on_one_rotation(norm, method, x, eps):
    drop = math.cos(x) - math.cos(x + eps)
    claimed = math.cos(x) - bounds_of(rotation(), [x], norm(eps))[method]
    assert drop <= claimed <= 1.002 * drop


@NORMS
@pytest.mark.parametrize("x", [0.0, math.pi / 2])
@pytest.mark.parametrize("budget", [0, None])
def test_outcome_and_radius_change_at_the_true_radius(norm, x, budget):
    model = rotation(-math.cos(x + 0.5))
    assert prove_one(model, [x], norm(0.499), budget=budget).outcomes == ("proved",)
    proof = prove_one(model, [x], norm(0.501), budget=budget)
    assert proof.outcomes != ("proved",)
    assert 0.499 < proof.radius < 0.5


@pytest.mark.parametrize("name", [name for name, gate in GATES.items() if gate.n_angles])
def test_no_gate_rotates_faster_than_its_span_allows(name):
    """From a state and an observable that make the gate as fast as it can be, the bound is met exactly."""
    gate = GATES[name]
    for factor in (factor for factor in gate.factors if factor.angle is not None):
        turned, before = factor.generator[-1], []
        if gate.n_qubits == 2 and factor.generator[0] == "1":
            before.append(op("X", 0))
        last = gate.n_qubits - 1
        if turned in "Z1":
            before.append(op("H", last))
        angles = [Slot(0) if i == factor.angle else 0.0 for i in range(gate.n_angles)]
        circuit = Circuit(gate.n_qubits, [*before, op(name, range(gate.n_qubits), *angles)])
        model = Toy(linear([[1.0]]), circuit, ["I" * last + ("X" if turned in "Z1" else "Z")], lead())
        truth = float(model(torch.tensor([[0.9]]))[0, 0].detach())
        assert bounds_of(model, [0.3], bq.Linf(0.6))["angle"] == pytest.approx(truth, abs=1e-6)


def test_a_slot_used_twice_counts_twice():
    bounds = bounds_of(rotation(repeats=2), [0.0], bq.Linf(0.9))
    assert max(bounds.values()) == pytest.approx(-0.227, abs=1e-3)  # counted once, 0.62


def test_expansion_is_at_the_centre_of_the_cut_box():
    bounds = bounds_of(rotation(rate=2.0), [0.0], bq.Linf(1.0, bounds=(0, 1)))
    assert max(bounds.values()) == pytest.approx(-0.416, abs=1e-3)  # at the row, 0.54


def test_observable_is_centred_before_the_arccos():
    projector = Toy(linear([[1.0]]), rotation().circuit, ["I", "Z"], linear([[0.5, 0.5], [0, 0]]))
    bounds = bounds_of(projector, [math.pi / 2], bq.Linf(0.5))
    assert max(bounds.values()) == pytest.approx(0.260, abs=1e-3)  # not centred, 0.44


def test_amplitudes_are_measured_after_the_front():
    bounds = bounds_of(amplitudes(linear(torch.eye(2), -10.0)), [11.0, 10.0], bq.L2(0.8))
    assert max(bounds.values()) == pytest.approx(-0.28)  # before it, 0.99


def test_amplitudes_have_no_bound_once_zero_is_within_reach():
    model = amplitudes(nn.Identity(), offset=0.5)
    assert max(bounds_of(model, [1.0, 0.0], bq.L2(1.0)).values()) == -math.inf
    assert prove_one(model, [1.0, 0.0], bq.L2(1.5)).outcomes == ("broken",)


def test_second_order_bound_for_amplitudes_changes_sign_with_the_margin():
    model, true_radius = amplitudes(nn.Identity()), 1.0  # at which [1, 0] can reach [1, 1]
    below, above = (
        bounds_of(model, [1.0, 0.0], bq.Linf(fraction * true_radius / 2, scale=[0, 1]))["second order"]
        for fraction in (0.02, 1.998)
    )
    assert below <= math.cos(2 * math.atan(0.01))
    assert 0 < above <= math.cos(2 * math.atan(0.999))


def test_shares_add_their_bounds():
    pair = Sum(rotation(gain=2.0), rotation(rate=3.0))
    bounds = bounds_of(pair, [0.0], bq.Linf(0.1))
    assert bounds["angle"] == pytest.approx(2 * math.cos(0.1) + math.cos(0.3))
    assert bounds["second order"] == pytest.approx(3 - 0.01 - 0.045)


@pytest.mark.parametrize(
    ("weight", "threat", "angle_shift"),
    [
        ([[3.0, 4.0]], bq.L2(0.1), 0.5),
        ([[3.0, 0.0], [0.0, 4.0]], bq.L2(0.1), 0.5),
        ([[1.0, 1.0], [1.0, -1.0]], bq.L2(0.1), 0.2),
        ([[1.0, 1.0], [1.0, 1.0]], bq.L2(0.1), 0.2 * 2**0.5),
        ([[3.0, 4.0]], bq.L2(0.1, scale=[0, 2]), 0.8),
        ([[3.0, -4.0]], bq.Linf(0.1, scale=[1, 0.5]), 0.5),
        (torch.eye(40), bq.L2(0.1), 0.1 * 40**0.5),
        (torch.eye(40).repeat(2, 1), bq.L2(0.1), 0.2 * 40**0.5),
        (torch.eye(40).repeat(1, 2), bq.L2(0.1), 0.1 * 80**0.5),
    ],
)
def test_angle_shift_is_the_true_one_when_rotations_add_up(weight, threat, angle_shift):
    front = linear(weight)
    circuit = Circuit(1, [op("RY", 0, Slot(i)) for i in range(front.out_features)])
    bounds = bounds_of(Toy(front, circuit, ["Z"], lead()), [0.0] * front.in_features, threat)
    assert bounds["angle"] == pytest.approx(math.cos(angle_shift), abs=1e-6)


def test_lipschitz_constants_are_in_input_units():
    model = Toy(linear([[3.0, 4.0]]), rotation().circuit, ["Z"], linear([[2.0], [-3.0]]))
    constants = prove_one(model, [0.0, 0.0], bq.Linf(0.0)).lipschitz
    assert (constants.linf, constants.l2) == pytest.approx((35, 25))


@given(st.integers(0, 1000))
def test_spectrum_holds_every_eigenvalue_and_is_exact_for_z_strings(seed):
    random = torch.Generator().manual_seed(seed)
    for strings, exact in (
        (("ZII", "IZZ", "ZZZ", "III", "ZII"), True),
        (("ZIX", "IZZ", "YYI", "ZII"), False),
    ):
        weights = torch.randn(len(strings), generator=random, dtype=torch.float64)
        values = torch.linalg.eigvalsh(
            sum(w * torch.tensor(matrix_of(s)) for w, s in zip(weights, strings, strict=True))
        )
        middle, half_range = spectrum(weights, strings)
        gaps = torch.stack([values[0] - (middle - half_range), middle + half_range - values[-1]])
        assert gaps.min() > -1e-12
        assert not exact or gaps.max() < 1e-12


@given(st.integers(0, 1000))
def test_corner_bound_is_exact_for_a_sum_of_parabolas(seed):
    random = torch.Generator().manual_seed(seed)
    curvature_gaps, slopes = torch.rand(2, 3, generator=random, dtype=torch.float64) - torch.tensor(
        [[0.0], [0.5]]
    )
    corners = torch.tensor([[2.0 * (i >> side & 1) - 1 for side in range(3)] for i in range(8)]).double()
    lowest = (-slopes / (2 * curvature_gaps)).clamp(-1, 1)
    bound, losses = corner_bound((corners @ slopes + curvature_gaps.sum())[None], curvature_gaps[None])
    assert float(bound) == pytest.approx(float(lowest @ slopes + lowest.square() @ curvature_gaps))
    assert (losses >= 0).all()


@pytest.mark.parametrize("depth", [1e-3, -1e-3])
def test_branch_and_bound_decides_a_dip_that_neither_centre_nor_corners_show(depth):
    front = linear(torch.eye(2), [0.0, 0.0])
    circuit = Circuit(2, [op("RY", 0, Slot(0)), op("RY", 1, Slot(1))])
    model = Toy(front, circuit, ["ZI", "IZ"], linear([[1.0, 1.0], [0, 0]], [2 + depth, 0]))
    x, threat = [2.0, 2.5], bq.Linf(1.5)
    proof = prove_one(model, x, threat)
    assert proof.outcomes == ("proved" if depth > 0 else "broken",)
    assert proof.margin <= depth
    assert lowest_on_grid(model, torch.tensor([x]), torch.tensor([0]), threat, points=3) > 0


@NORMS
def test_amplitudes_behind_a_sparse_front(norm):
    """One free amplitude of 32 rotates |00000> towards |10000> by the arctangent of its step."""
    model = Toy(linear(2 * torch.eye(32)), Circuit(5, [op("Z", 0)]), ["ZIIII"], lead(), amplitude=True)
    bounds = bounds_of(model, [1.0] + [0.0] * 31, norm(0.3, scale=torch.arange(32) == 16))
    assert bounds["second order"] == pytest.approx((1 - 0.3**2) / 1.3**2)
    assert bounds["angle"] == pytest.approx(math.cos(2 * math.asin(0.3)))
    assert max(bounds.values()) <= math.cos(2 * math.atan(0.3))
