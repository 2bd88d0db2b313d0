"""PennyLane's operations with angles or states from the input, against its own simulator."""

import inspect
from functools import partial

import numpy as np
import pennylane as qml
import pytest
import torch

import bulwarq as bq
from bulwarq.errors import UnsupportedError
from bulwarq.interop.pennylane.source import refusing_remote

RANDOM = np.random.default_rng(0)
ROWS = RANDOM.uniform(-2, 2, (6, 4))
BITS = RANDOM.integers(0, 2, (6, 3)).astype(float)
MIXING = RANDOM.uniform(0, 6, (2, 1, 6, 3))


def mix(layer, n_wires):
    qml.StronglyEntanglingLayers(MIXING[layer, :, :n_wires], range(n_wires))


def imported(body, rows=ROWS, measure=lambda: qml.probs([0, 1]), wires=None, **options):
    """Import a circuit, and compare it with the source on rows that the import did not see."""

    @qml.qnode(qml.device("default.qubit", wires=wires), **options)
    def source(x):
        return body(x) if measure is None else (body(x), measure())[1]

    model = bq.from_pennylane(source, rows[:4])
    wanted = [np.hstack(r) if isinstance(r, list | tuple) else np.ravel(r) for r in map(source, rows[4:])]
    found = model(rows[4:]).detach()
    np.testing.assert_allclose(found[:, -len(wanted[0]) :], wanted, atol=1e-7)
    return model


def with_angles(name):
    kind = getattr(qml, name, None)
    dimensions = inspect.getattr_static(kind, "ndim_params", None)
    return isinstance(dimensions, tuple) and {*dimensions} == {0} and isinstance(kind.num_wires, int)


def gate(name, x):
    kind = getattr(qml, name)
    return kind(*x[: kind.num_params], wires=range(kind.num_wires))


LISTED = {*qml.ops.qubit.__all__, *qml.ops.op_math.controlled_ops.__dict__}
GATES = {name: partial(gate, name) for name in sorted(LISTED) if with_angles(name)} | {
    "PauliRot": lambda x: qml.PauliRot(x[0], "XIY", [2, 0, 1]),
    "MultiRZ": lambda x: qml.MultiRZ(x[0], [0, 1, 2]),
    "PCPhase": lambda x: qml.PCPhase(x[0], 3, [0, 1]),
    "GlobalPhase": lambda x: qml.GlobalPhase(x[0]),
    "ArbitraryUnitary": lambda x: qml.ArbitraryUnitary(x[:3], [0]),
    "AngleEmbedding": lambda x: qml.AngleEmbedding(x[:2], [0, 1], "Y"),
    "evolve": lambda x: qml.evolve(qml.X(0) @ qml.Z(1), x[0]),
    "pow": lambda x: qml.pow(qml.IsingXY(x[0], [0, 1]), 2),
    "prod": lambda x: qml.RX(x[0], 0) @ qml.S(0) @ qml.U1(x[1], 1),
}


def test_the_gate_list_is_found():
    assert {"U2", "U3", "Rot", "CRot", "IsingXY", "PhaseShift", "DoubleExcitation"} <= {*GATES}


@pytest.mark.parametrize("name", GATES)
def test_every_gate_plain_inverted_and_controlled_stays_affine(name):
    apply = GATES[name]
    n = max(apply(ROWS[0]).wires, default=0) + 1

    def body(x):
        mix(0, n + 2)
        apply(x)
        qml.ctrl(apply, n)(2 * x[::-1])
        qml.adjoint(qml.ctrl(apply, n + 1, control_values=0))(x / 3)
        if n < 4:  # two controls on four wires take thousands of gates
            qml.ctrl(qml.ctrl(qml.adjoint(apply), n + 1, control_values=0), n)(x + 1)
        mix(1, n + 2)

    assert imported(body).encoding == "affine"


def reused(x):
    qml.AngleEmbedding(x[:3], range(3))
    first = qml.measure(0)
    qml.RY(x[3], 0)
    second = qml.measure(1, reset=True)
    qml.cond(first & ~second, qml.U3, qml.Rot)(*x[1:], wires=1)
    qml.cond(first + qml.measure(0) == 1, qml.IsingXX)(x[0], [1, 2])
    return first, second


MEASURED = {
    "probs": lambda first, second: qml.probs([2, 0, 1]),
    "a measured wire in another basis": lambda first, second: [qml.expval(qml.X(0)), qml.expval(qml.Y(1))],
    "outcomes": lambda first, second: qml.probs(op=[second, first]),
    "their arithmetic": lambda first, second: [qml.expval(3 * second - first), qml.var(first + second)],
}


@pytest.mark.parametrize("name", MEASURED)
def test_mid_circuit_measurements_agree_with_following_every_branch(name):
    model = imported(lambda x: MEASURED[name](*reused(x)), measure=None, wires=3, mcm_method="tree-traversal")
    assert (model.circuit.n_qubits, model.encoding) == (6, "affine")


def test_added_wires_stay_out_of_a_bare_probs_and_shots_are_recorded():
    source = qml.QNode(lambda x: (reused(x), qml.probs())[1], qml.device("default.qubit", wires=3), shots=50)
    model = bq.from_pennylane(source, ROWS)
    assert model(ROWS).shape == (6, 8)
    assert model.config.origin.shots == 50


def unit(x):
    return x / np.linalg.norm(x)


def two_states(x):
    qml.H(1)
    qml.AmplitudeEmbedding(x[:3], [3, 0], pad_with=0.5)
    qml.StatePrep(unit(x[2:]), 2)


STATES = {
    "two": (two_states, "other"),
    "after a fixed one": (
        lambda x: (qml.BasisState([1], 2), qml.AmplitudeEmbedding(x, [0, 1], normalize=True)),
        "amplitude",
    ),
    "Mottonen": (lambda x: qml.MottonenStatePreparation(unit(x), [1, 0]), "other"),
    "on used wires": (lambda x: (mix(0, 4), qml.MottonenStatePreparation(unit(x), [1, 0])), "other"),
    "inverted": (
        lambda x: (mix(0, 4), qml.adjoint(qml.AmplitudeEmbedding)(x[:2], [0, 2], pad_with=0)),
        "other",
    ),
}


@pytest.mark.parametrize("name", STATES)
def test_state_preparations(name, tmp_path):
    prepare, encoding = STATES[name]
    model = imported(lambda x: (prepare(x), mix(1, 4)))
    assert model.encoding == encoding
    bq.save(model, tmp_path / "model")
    x = torch.tensor(ROWS[:1], requires_grad=True)
    assert torch.autograd.gradcheck(bq.load(tmp_path / "model"), x)


BASIS_STATES = {
    "bits": (lambda x: qml.BasisState(x[:2], wires=[2, 0]), BITS, (0, 1)),
    "signs": (lambda x: qml.BasisEmbedding(features=(x + 1) / 2, wires=range(3)), 2 * BITS - 1, (0, 1, 2)),
    "thresholds": (lambda x: qml.BasisEmbedding(x[:3] > 0.3, range(3)), ROWS, ()),
    "a number": (lambda x: qml.BasisEmbedding((2 * x[0] + 4).astype(int), range(3)), ROWS, ()),
}


@pytest.mark.parametrize("name", BASIS_STATES)
def test_basis_states_fix_the_features_that_the_source_takes_only_as_bits(name, tmp_path):
    prepare, rows, fixed = BASIS_STATES[name]
    bq.save(imported(lambda x: (prepare(x), mix(1, 3)), rows), tmp_path / "model")
    assert bq.load(tmp_path / "model").fixed_features == fixed


def test_no_attack_hands_back_a_broken_bit():
    def body(x):
        qml.BasisState(x[:2], [0, 1])
        qml.RY(3 * x[2], 1)

    model = imported(body, BITS)
    result = bq.evaluate(model, BITS, model(BITS).argmax(1), bq.Linf(0.7))
    assert result.robust_accuracy == 0
    np.testing.assert_array_equal(result.adversarial[:, :2], BITS[:, :2])


MATRIX = RANDOM.normal(size=(4, 4)) + 1j * RANDOM.normal(size=(4, 4))
OBSERVED = {
    "Hermitian": lambda: qml.expval(qml.Hermitian(MATRIX + MATRIX.conj().T, [2, 0])),
    "diagonal": lambda: qml.expval(qml.Hermitian(np.diag([2.0, 0, -1, 3]), [2, 0])),
    "basis projector": lambda: qml.expval(qml.Projector([1, 0], [2, 1])),
    "state projector": lambda: qml.var(qml.Projector(unit(MATRIX[0]), [2, 1])),
    "product": lambda: qml.expval(qml.Projector([1], 2) @ qml.X(0)),
    "several": lambda: (qml.probs([2, 0]), qml.expval(qml.X(1)), qml.expval(qml.Projector([1, 0], [0, 1]))),
}


@pytest.mark.parametrize("name", OBSERVED)
def test_observables(name):
    model = imported(lambda x: (qml.AngleEmbedding(x[:3], range(3)), mix(0, 3)), measure=OBSERVED[name])
    assert model.single_circuit


@pytest.mark.parametrize("measure", [qml.probs, lambda: qml.expval(qml.Projector([0] * 12, range(12)))])
def test_a_kernel_computes_only_the_probability_that_it_reads(measure):
    @qml.qnode(qml.device("default.qubit"))
    def overlap(x):
        qml.AngleEmbedding(np.tile(x, 3) / 4, range(12))
        return measure()

    model = bq.from_pennylane(lambda x: np.ravel(overlap(x))[0], ROWS, threshold=0.5)
    assert list(model.observables) == ["0" * 12]
    np.testing.assert_allclose(model(ROWS).detach()[:, 0], np.cos(ROWS / 8).prod(1) ** 6)


def rotation_matrix(x):
    qml.H(0)
    qml.QubitUnitary(np.array([[np.cos(x[0]), -np.sin(x[0])], [np.sin(x[0]), np.cos(x[0])]]), 0)


def test_a_refusal_names_the_operation_and_its_line_and_blames_no_if():
    line = rotation_matrix.__code__.co_firstlineno + 2
    with pytest.raises(
        UnsupportedError, match=rf"operations.py, line {line}\..* in qml.QubitUnitary"
    ) as caught:
        imported(rotation_matrix, wires=2)
    assert "where" not in str(caught.value)


def test_a_remote_device_is_refused_before_it_gets_a_circuit():
    class Remote(qml.devices.Device):
        def execute(self, circuits, execution_config=None):
            raise SystemExit("this would cost money")

    def run(device):
        return qml.QNode(lambda: qml.expval(qml.Z(0)), device)()

    with refusing_remote():
        assert run(qml.device("default.qubit")) == 1
        with pytest.raises(UnsupportedError, match="Remote"):
            run(Remote())
    with pytest.raises(UnsupportedError, match="Remote"):
        bq.from_pennylane(lambda x: qml.execute([qml.tape.QuantumScript()], Remote()), ROWS)


def test_samples_are_refused_as_such_and_not_for_want_of_the_shots_that_the_check_removes():
    with pytest.raises(UnsupportedError, match=r"sample.*no exact value"):
        imported(reused, measure=lambda: qml.sample(qml.Z(0)), shots=10)
