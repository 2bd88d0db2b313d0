from itertools import combinations

import numpy as np
import pandas as pd
import pennylane as qml
import pytest
import squlearn
import torch
from qiskit import QuantumCircuit
from qiskit.circuit import Parameter
from qiskit.circuit.library import z_feature_map, zz_feature_map
from qiskit.primitives import StatevectorSampler
from qiskit_aer.noise import NoiseModel, depolarizing_error
from qiskit_aer.primitives import SamplerV2
from qiskit_machine_learning.algorithms import QSVC, PegasosQSVC
from qiskit_machine_learning.circuit.library import raw_feature_vector
from qiskit_machine_learning.kernels import (
    FidelityQuantumKernel,
    FidelityStatevectorKernel,
    TrainableFidelityStatevectorKernel,
)
from qiskit_machine_learning.state_fidelities import ComputeUncompute
from sklearn.decomposition import PCA
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from sklearn.svm import SVC, NuSVC

import bulwarq as bq
from bulwarq.errors import InputError, UnsupportedError
from bulwarq.interop.libraries import source_of
from bulwarq.interop.recording import import_source
from bulwarq.interop.sklearn.votes import vote_margins

RANDOM = np.random.default_rng(1)
X, UNSEEN = RANDOM.random((24, 2)) * 2, RANDOM.random((200, 2)) * 2
Y = (X[:, 0] > X[:, 1]).astype(int)


def imported(source, x=X, y=Y):
    """Import with no fallback, so that a refusal shows."""
    return import_source(source_of(source), bq.Dataset.from_arrays(x, y, x, y))


def statevector_kernel(feature_map=None, **options):
    return FidelityStatevectorKernel(feature_map=feature_map or z_feature_map(2, reps=1), **options)


def verdicts(model, rows):
    return model(rows).argmax(1).numpy()


def assert_same_decisions(model, source, rows=UNSEEN[:6]):
    np.testing.assert_allclose(
        model(np.array(rows)).detach()[:, 1], source.decision_function(rows), atol=1e-8
    )


@qml.qnode(qml.device("default.qubit", wires=2))
def overlap(a, b):
    qml.AngleEmbedding(a, [0, 1])
    qml.adjoint(qml.AngleEmbedding)(b, [0, 1])
    return qml.probs()


def pairwise(left, right):
    return np.array([[overlap(a, b)[0] for b in right] for a in left])


@pytest.mark.parametrize("n_classes", range(3, 8))
@pytest.mark.parametrize("break_ties", [False, True])
def test_only_the_winner_of_the_vote_has_a_positive_margin(n_classes, break_ties):
    pairs = list(combinations(range(n_classes), 2))
    decisions = torch.randn(500, len(pairs), generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    votes, sums = torch.zeros(2, 500, n_classes, dtype=torch.float64)
    for value, (i, j) in zip(decisions.T, pairs, strict=True):
        votes[:, i] += value > 0
        votes[:, j] += value <= 0
        sums[:, i] += value
        sums[:, j] -= value
    winners = (votes + break_ties * sums / 1000).argmax(1)
    margins = vote_margins(decisions.requires_grad_(), n_classes, break_ties=break_ties)
    assert torch.equal(margins > 0, torch.arange(n_classes) == winners[:, None])
    (slopes,) = torch.autograd.grad(margins.amax(1).sum(), decisions)
    assert slopes.any(1).all()


@pytest.mark.parametrize(("n_classes", "break_ties"), [(3, False), (5, False), (4, True)])
def test_several_classes_vote_as_in_libsvm_also_in_a_file(n_classes, break_ties, tmp_path):
    labels = np.arange(len(X)) % n_classes  # labels that make no sense give many tied votes
    svm = QSVC(quantum_kernel=statevector_kernel(zz_feature_map(2)), break_ties=break_ties, C=10)
    bq.save(imported(svm.fit(X, labels), X, labels), tmp_path / "svm.safetensors")
    np.testing.assert_array_equal(
        verdicts(bq.load(tmp_path / "svm.safetensors"), UNSEEN), svm.predict(UNSEEN)
    )
    votes = np.sort(svm.decision_function(UNSEEN).round())
    assert (votes[:, -1] == votes[:, -2]).any()


def test_attacks_on_a_vote_find_what_a_grid_finds():
    labels = (X[:, 0] > 0.7).astype(int) + (X.sum(1) > 2.4)
    svm = QSVC(quantum_kernel=statevector_kernel(), C=10).fit(X, labels)
    model, rows = imported(svm, X, labels), UNSEEN[:40]
    grid = torch.cartesian_prod(*[torch.linspace(-0.15, 0.15, 15, dtype=torch.float64)] * 2).numpy()
    own = verdicts(model, rows)
    held = (verdicts(model, (rows[:, None] + grid).reshape(-1, 2)).reshape(40, -1) == own[:, None]).all(1)
    assert 0.2 < held.mean() < 0.9
    assert bq.evaluate(model, rows, own, bq.Linf(0.15)).robust_accuracy <= held.mean() + 1e-6


@pytest.mark.parametrize(
    "function",
    [pairwise, lambda left, right: qml.kernels.kernel_matrix(left, right, lambda a, b: overlap(a, b)[0])],
)
def test_a_pennylane_kernel_is_one_circuit_step_and_can_be_proved(function):
    pipeline = make_pipeline(StandardScaler(), NuSVC(kernel=function)).fit(X[:8], Y[:8])
    model = imported(pipeline, X[:8], Y[:8])
    assert_same_decisions(model, pipeline, UNSEEN[:3])
    assert [step.operation for step in model.config.steps].count("circuit") == 1
    assert bq.certify(model, X[:8], Y[:8], bq.Linf(0.01)).certified_accuracy > 0.5


def test_a_kernel_that_takes_statistics_of_its_tables_is_refused():
    svm = SVC(kernel=lambda left, right: pairwise(left / right.max(), right / right.max())).fit(X[:5], Y[:5])
    with pytest.raises(UnsupportedError, match="depends on the other rows"):
        imported(svm)


def test_a_kernel_whose_gates_depend_on_the_support_vector_imports_with_its_shots():
    @qml.qnode(qml.device("default.qubit", wires=1))
    def unloaded(a, b):
        qml.AmplitudeEmbedding(a, [0], normalize=True)
        qml.adjoint(qml.AmplitudeEmbedding)(b, [0], normalize=True)
        return qml.probs()

    svm = SVC(kernel=lambda left, right: np.array([[unloaded(a, b)[0] for b in right] for a in left]))
    assert_same_decisions(imported(svm.fit(X[:6], Y[:6]), X[:6], Y[:6]), svm)
    unloaded = qml.set_shots(unloaded, 50)
    assert imported(svm, X[:6], Y[:6]).config.origin.shots == 50


def every_kind_of_gate():
    circuit, (a, b) = QuantumCircuit(3), map(Parameter, "ab")
    circuit.sx(0)
    circuit.u(a, b, a * b, 1)
    circuit.cry(a, 1, 2)
    circuit.t(2)
    circuit.ryy(b, 2, 0)
    circuit.ry(0.4, 0)
    return circuit


@pytest.mark.parametrize("feature_map", [every_kind_of_gate, lambda: raw_feature_vector(2)])
def test_the_exact_simulator_runs_one_circuit_per_row_and_agrees_with_whole_circuits(
    feature_map, monkeypatch
):
    class WholeCircuits(bq.Simulator):
        pass

    def derivatives(model):
        x = torch.tensor(UNSEEN[:5], requires_grad=True)
        (slope,) = torch.autograd.grad((output := model(x)).sum(), x, create_graph=True)
        return output, slope, torch.autograd.grad(slope.square().sum(), x)

    model = imported(QSVC(quantum_kernel=statevector_kernel(feature_map())).fit(X, Y))
    assert not torch.equal(*(model.on(bq.Simulator(shots=9, seed=seed))(X) for seed in (0, 1)))
    for _ in range(2):
        wanted = derivatives(model.on(WholeCircuits()))
        with monkeypatch.context() as patch:
            patch.delattr(bq.Simulator, "expectations")
            torch.testing.assert_close(derivatives(model), wanted)
        model.program.constants.mul_(0.9)  # as load_state_dict may do
    assert model.float()(X[:0]).shape == (0, 2)


def trained_kernel():
    circuit, angle = QuantumCircuit(2), Parameter("a")
    circuit.ry(angle, [0, 1])
    kernel = TrainableFidelityStatevectorKernel(
        feature_map=circuit.compose(zz_feature_map(2)), training_parameters=[angle]
    )
    kernel.assign_training_parameters([0.8])
    return kernel


@pytest.mark.parametrize(
    "svm",
    [
        lambda: QSVC(quantum_kernel=FidelityQuantumKernel(feature_map=zz_feature_map(2))),
        lambda: QSVC(quantum_kernel=trained_kernel()),
        lambda: QSVC(quantum_kernel=statevector_kernel(raw_feature_vector(2))),
        lambda: SVC(kernel=statevector_kernel().evaluate),
        lambda: SVC(kernel=lambda a, b, kernel=statevector_kernel(): kernel.evaluate(x_vec=a, y_vec=b)),  # noqa: B008
        lambda: GridSearchCV(
            make_pipeline(
                PCA(whiten=True), "passthrough", MinMaxScaler(), QSVC(quantum_kernel=statevector_kernel())
            ),
            {"qsvc__C": [1, 5]},
            cv=2,
        ),
    ],
)
def test_a_qiskit_kernel_gives_the_sources_decision_function(svm):
    source = svm().fit(X[:10], Y[:10])
    assert_same_decisions(imported(source), source)


@pytest.mark.parametrize(
    ("svm", "labels"),
    [
        (lambda kernel: make_pipeline(StandardScaler(), QSVC(quantum_kernel=kernel)), Y),
        (lambda kernel: QSVC(quantum_kernel=kernel), Y + (X[:, 0] > 1.4)),
        (lambda kernel: PegasosQSVC(kernel, C=100, num_steps=20, seed=0), Y),
    ],
)
def test_hardened_weights_go_back_into_the_source(svm, labels):
    source = svm(statevector_kernel()).fit(X, labels)
    model, before = imported(source, X, labels), source.predict(UNSEEN[:60])
    np.testing.assert_array_equal(verdicts(model, UNSEEN[:60]), before)
    other = bq.Dataset.from_arrays(X, labels.max() - labels, X, labels)  # so that the verdicts must change
    bq.train(
        model,
        other,
        epochs=4,
        learning_rate=0.5,
        progress=False,
        defense=bq.defenses.Adversarial(bq.Linf(0.05)),
        seed=0,
    )
    model.write_back(source)
    np.testing.assert_array_equal(verdicts(model, UNSEEN[:60]), source.predict(UNSEEN[:60]))
    assert (source.predict(UNSEEN[:60]) != before).any()


def test_shots_are_recorded_and_the_sampler_is_left_alone():
    sampler = StatevectorSampler(default_shots=64, seed=0)
    kernel = FidelityQuantumKernel(feature_map=z_feature_map(2), fidelity=ComputeUncompute(sampler))
    svm = QSVC(quantum_kernel=kernel).fit(X[:6], Y[:6])
    sampler.run = None
    assert imported(svm).config.origin.shots == 64
    assert imported(QSVC(quantum_kernel=statevector_kernel(shots=99)).fit(X, Y)).config.origin.shots == 99


def sampled_kernel(sampler, **options):
    return FidelityQuantumKernel(feature_map=z_feature_map(2), fidelity=ComputeUncompute(sampler, **options))


def noisy_sampler():
    noise = NoiseModel()
    noise.add_all_qubit_quantum_error(depolarizing_error(0.1, 1), "h")
    return SamplerV2(options={"backend_options": {"noise_model": noise}})


@pytest.mark.parametrize(
    ("svm", "cause"),
    [
        (lambda: SVC(), "classical kernel 'rbf'"),
        (lambda: SVC(kernel=lambda a, b: a @ b.T), "no circuit"),
        (lambda: SVC(kernel=lambda a, b: statevector_kernel().evaluate(a, b) ** 2), "changes"),
        (lambda: QSVC(quantum_kernel=sampled_kernel(noisy_sampler())), "nois"),
        (lambda: QSVC(quantum_kernel=sampled_kernel(StatevectorSampler(), local=True)), "local"),
    ],
)
def test_other_kernels_are_refused_with_the_reason(svm, cause):
    source = svm().fit(X[:5], Y[:5])
    with pytest.raises(UnsupportedError, match=cause):
        imported(source)


def test_a_precomputed_kernel_and_an_unfitted_model_are_refused():
    with pytest.raises(UnsupportedError, match="precomputed"):
        imported(SVC(kernel="precomputed").fit(X @ X.T, Y))
    for unfitted in (SVC(), GridSearchCV(SVC(), {}), PegasosQSVC(statevector_kernel())):
        with pytest.raises(InputError, match="not fitted"):
            imported(unfitted)


def test_data_must_have_the_columns_in_the_order_of_fitting():
    def data(*names):
        return bq.Dataset.from_arrays(X, Y, X, Y, feature_names=names)

    table = pd.DataFrame(X, columns=["mass", "age"])
    pipeline = make_pipeline(StandardScaler(), QSVC(quantum_kernel=statevector_kernel())).fit(table, Y)
    assert_same_decisions(bq.import_model(pipeline, data("mass", "age")), pipeline, table)
    for source in (pipeline, QSVC(quantum_kernel=statevector_kernel()).fit(table, Y)):
        with pytest.raises(InputError, match="same order"):
            bq.import_model(source, data("age", "mass"))


def test_squlearns_qsvc_imports_with_its_kernels_parameters():
    encoding = squlearn.encoding_circuit.ChebyshevPQC(num_qubits=2, num_layers=1)
    svm = squlearn.kernel.QSVC(squlearn.kernel.FidelityKernel(encoding, squlearn.Executor())).fit(X / 2, Y)
    assert_same_decisions(imported(svm, X / 2), svm, UNSEEN[:6] / 2)


def test_a_predict_of_ones_own_decides_even_where_no_given_row_shows_it():
    class Cautious(QSVC):
        def predict(self, x):
            return (self.decision_function(x) > 1e-3).astype(int)

    source = Cautious(quantum_kernel=statevector_kernel()).fit(X, Y)
    assert np.array_equal(source.predict(X), QSVC.predict(source, X))
    assert "replaces its library's predict" in bq.import_model(source, X).declaration().untraced


@pytest.mark.parametrize("kernel", [statevector_kernel().evaluate, "rbf"], ids=["imported", "as it is"])
def test_numbers_that_stand_for_names_out_of_sorted_order_stop_the_import(kernel, tmp_path):
    x = np.linspace(0, 1.5, 60)[:, None].repeat(2, 1) + UNSEEN[:60] / 50
    kind = np.repeat(["a", "b", "c"], 20)
    pd.DataFrame({"u": x[:, 0], "v": x[:, 1], "kind": kind}).to_csv(tmp_path / "rows.csv", index=False)
    data = bq.load_data(tmp_path / "rows.csv", label="kind")
    sorted_order, other = (SVC(kernel=kernel).fit(x[::4], np.repeat(y, 5)) for y in ([0, 1, 2], [0, 2, 1]))
    assert bq.import_model(sorted_order, data).declaration().class_names == ("a", "b", "c")
    with pytest.raises(InputError, match="'b' would be 1, but the model gives such rows 2"):
        bq.import_model(other, data)


def test_a_column_that_the_model_never_saw_does_not_stand_in_for_one_of_its_own():
    source = make_pipeline(MinMaxScaler(), QSVC(quantum_kernel=statevector_kernel()))
    source.fit(pd.DataFrame(X, columns=["mass", "colour_red"]), Y)
    fitting, other = (
        bq.Dataset.from_arrays(X, Y, X, Y, feature_names=["mass", name]) for name in ("colour=red", "age")
    )
    assert not bq.import_model(source, fitting).declaration().untraced
    with pytest.raises(InputError, match="fitted to the columns"):
        bq.import_model(source, other)


def test_weights_do_not_go_into_a_machine_with_other_support_vectors(tmp_path):
    def fitted(x):  # with so small a C, every row is a support vector
        return QSVC(quantum_kernel=statevector_kernel(), C=0.01).fit(x, [0, 1] * 4)

    bq.save(imported(fitted(X[:8])), tmp_path / "m.safetensors")
    model, other = bq.load(tmp_path / "m.safetensors"), fitted(X[8:16])
    model.write_back(fitted(X[:8]))
    assert other.dual_coef_.shape == model.source_weights()["dual_coef_"].shape
    with pytest.raises(InputError, match="other support vectors"):
        model.write_back(other)
