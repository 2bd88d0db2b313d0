import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from qiskit import ClassicalRegister, QuantumCircuit, transpile
from qiskit.circuit import ParameterVector
from qiskit.circuit.library import real_amplitudes, z_feature_map, zz_feature_map
from qiskit.primitives import BackendSamplerV2, BaseSamplerV2, StatevectorEstimator, StatevectorSampler
from qiskit.providers.fake_provider import GenericBackendV2
from qiskit.quantum_info import SparsePauliOp
from qiskit.transpiler import CouplingMap, generate_preset_pass_manager
from qiskit_aer import AerSimulator
from qiskit_aer import primitives as aer
from qiskit_aer.noise import NoiseModel, depolarizing_error
from qiskit_ibm_runtime import SamplerV2
from qiskit_ibm_runtime.fake_provider import FakeManilaV2
from qiskit_machine_learning.algorithms import VQC, NeuralNetworkClassifier
from qiskit_machine_learning.circuit.library import raw_feature_vector
from qiskit_machine_learning.connectors import TorchConnector
from qiskit_machine_learning.neural_networks import EstimatorQNN, SamplerQNN
from qiskit_machine_learning.optimizers import OptimizerResult
from qiskit_machine_learning.primitives import QMLSampler
from torch import nn
from torch.testing import assert_close

import bulwarq as bq
from bulwarq.errors import InputError, UnsupportedError
from bulwarq.interop.qiskit.source import refusing_remote
from tests.interop.tutorial import value_and_gradients

X = np.random.default_rng(1).uniform(0, 3, (12, 3))
WEIGHTS = np.random.default_rng(2).normal(size=6)
BASIS = ["rz", "sx", "x", "cx"]


class Remote(BaseSamplerV2):
    default_shots = 300

    def run(self, pubs, *, shots=None):
        pytest.fail("A job was sent.")


def parts(feature_map=zz_feature_map):
    features, layers = feature_map(3), real_amplitudes(3, reps=1)
    parameters = {"input_params": features.parameters, "weight_params": layers.parameters}
    return {"circuit": features.compose(layers), **parameters}


def parity(number):
    return number.bit_count() % 2


def no_training(fun, x0, jac):
    result = OptimizerResult()
    result.x = WEIGHTS[: len(x0)].copy()
    return result


def vqc(y, **options):
    layers = real_amplitudes(3, reps=1)
    return VQC(feature_map=z_feature_map(3), ansatz=layers, optimizer=no_training, **options).fit(X, y)


def classifier(qnn, y, **options):
    return NeuralNetworkClassifier(qnn, optimizer=no_training, **options).fit(X, y)


def assert_same_outputs(qnn, x=X[:3], weights=WEIGHTS, tolerance=1e-9):
    model = bq.from_qiskit(qnn, weights=weights)
    wanted = [qnn.forward(row, weights).ravel() for row in x]
    np.testing.assert_allclose(model(x).detach(), wanted, atol=tolerance)
    return model


TWO, THREE = np.arange(12) % 2, np.arange(12) % 3
NAMES = np.array(["pear", "apple", "fig"])
EACH_Z = [SparsePauliOp(label) for label in ("IIZ", "IZI", "ZII")]
CLASSIFIERS = {
    "numbers": lambda: vqc(TWO * 4 + 3),
    "strings": lambda: vqc(NAMES[THREE], output_shape=3),
    "one-hot": lambda: vqc(np.eye(2)[TWO]),
    "signs": lambda: classifier(EstimatorQNN(**parts()), 2 * TWO - 1),
    "largest": lambda: classifier(EstimatorQNN(**parts(), observables=EACH_Z), NAMES[THREE], one_hot=True),
    "parity": lambda: classifier(SamplerQNN(**parts(), interpret=parity, output_shape=2), TWO),
    "named parity": lambda: classifier(SamplerQNN(**parts(), interpret=parity, output_shape=2), NAMES[TWO]),
}


def labels(model, x=X):
    return [model.schema.class_names[place] for place in model.outputs.scores(model(x)).argmax(1)]


@pytest.mark.parametrize("kind", CLASSIFIERS)
def test_a_classifier_keeps_its_labels_and_decision_rule(kind):
    source = CLASSIFIERS[kind]()
    model, wanted = bq.from_qiskit(source), source.predict(X)
    wanted = wanted.argmax(1) if kind == "one-hot" else wanted.ravel()
    assert labels(model) == [str(label).removesuffix(".0") for label in wanted]
    assert len(set(wanted)) > 1
    np.testing.assert_allclose(model(X).detach(), source.predict_proba(X), atol=1e-9)


def test_a_vqc_is_saved_hardened_and_written_back(tmp_path):
    source, data = vqc(TWO), bq.Dataset.from_arrays(X, TWO, X[:4], TWO[:4])
    bq.save(bq.import_model(source, data), tmp_path / "model")
    model, before = bq.load(tmp_path / "model"), source.weights
    assert model.encoding == "affine"
    bq.train(model, data, epochs=2, defense=bq.defenses.Adversarial(bq.Linf(0.1)))
    model.write_back(source)
    assert np.array_equal(before, WEIGHTS)
    assert not np.allclose(source.weights, WEIGHTS)
    np.testing.assert_allclose(model(X).detach(), source.predict_proba(X), atol=1e-9)


@pytest.mark.filterwarnings("ignore:A column-vector")
def test_a_classifier_that_cannot_predict_is_refused():
    with pytest.raises(InputError, match="VQC is not fitted"):
        bq.import_model(VQC(feature_map=z_feature_map(3), ansatz=real_amplitudes(3)), X)
    with pytest.raises(UnsupportedError, match="8 outputs for 2 labels"):
        bq.from_qiskit(classifier(SamplerQNN(**parts()), NAMES[TWO]))
    with pytest.raises(UnsupportedError, match="predict raises"):  # the library decodes -1 as a place
        bq.from_qiskit(classifier(EstimatorQNN(**parts()), NAMES[TWO]), X)
    with pytest.raises(UnsupportedError, match=r"interpret\(\d\).*IndexError"):
        bq.from_qiskit(SamplerQNN(**parts(), interpret=abs, output_shape=2), weights=WEIGHTS)


def test_a_classifier_that_pools_the_counts_of_a_batch_is_refused():
    arguments = parts()
    arguments["circuit"].add_register(ClassicalRegister(1, "c"))
    arguments["circuit"].measure(1, 0)
    source = classifier(SamplerQNN(**arguments, interpret=parity, output_shape=2), TWO)
    assert np.ptp(source.predict_proba(X), axis=0).max() == 0  # once the library mends this, import it
    with pytest.raises(UnsupportedError, match="register named 'meas'"):
        bq.from_qiskit(source)


def test_an_import_leaves_a_seeded_sampler_as_it_was():
    one, other = (vqc(TWO, sampler=StatevectorSampler(seed=np.random.default_rng(0))) for _ in range(2))
    assert bq.from_qiskit(one, X).config.origin.shots == 1024
    assert np.array_equal(one.predict_proba(X), other.predict_proba(X))


def test_nothing_reaches_a_remote_sampler():
    source = vqc(TWO, sampler=Remote())
    assert bq.from_qiskit(source, X).config.origin.shots == 300
    assert bq.from_qiskit(TorchConnector(source.neural_network)).config.origin.shots == 300
    with refusing_remote():
        with pytest.raises(UnsupportedError, match="may be remote"):
            source.predict(X)
        with pytest.raises(UnsupportedError, match="may be remote"):
            source.neural_network.backward(X, WEIGHTS)
        assert len(vqc(TWO, sampler=aer.SamplerV2()).predict(X)) == len(X)


@pytest.mark.parametrize(
    ("network", "shots"),
    [
        (lambda: EstimatorQNN(**parts()), None),
        (lambda: EstimatorQNN(**parts(), estimator=StatevectorEstimator()), 4096),
        (lambda: EstimatorQNN(**parts(), estimator=aer.EstimatorV2(), default_precision=0.1), 100),
        (lambda: EstimatorQNN(**parts(), estimator=StatevectorEstimator(), default_precision=0), None),
        (lambda: SamplerQNN(**parts()), None),
        (lambda: SamplerQNN(**parts(), sampler=QMLSampler(shots=50)), 50),
        (lambda: SamplerQNN(**parts(), sampler=BackendSamplerV2(backend=AerSimulator())), 1024),
        (lambda: SamplerQNN(**parts(), sampler=SamplerV2(AerSimulator(), {"default_shots": 70})), 70),
    ],
)
def test_the_shots_are_recorded(network, shots):
    assert bq.from_qiskit(network(), weights=WEIGHTS).config.origin.shots == shots


def noise():
    model = NoiseModel()
    model.add_all_qubit_quantum_error(depolarizing_error(0.1, 2), "cx")
    return model


@pytest.mark.parametrize(
    "sampler",
    [
        lambda: aer.SamplerV2(options={"backend_options": {"noise_model": noise()}}),
        lambda: aer.SamplerV2(options={"run_options": {"noise_model": noise()}}),
        lambda: BackendSamplerV2(backend=GenericBackendV2(3, seed=0)),
        lambda: SamplerV2(FakeManilaV2()),
    ],
)
def test_noise_is_not_dropped_and_weights_still_go_back(sampler):
    noisy = vqc(TWO, sampler=sampler())
    with pytest.raises(UnsupportedError, match=r"simulates noise.*Noise.from_qiskit"):
        bq.from_qiskit(noisy)
    noisy.weights[:] = 0
    bq.from_qiskit(vqc(TWO)).write_back(noisy)
    assert np.array_equal(noisy.weights, WEIGHTS)


def test_a_noisy_estimator_in_a_connector_is_refused():
    estimator = aer.EstimatorV2.from_backend(AerSimulator(noise_model=noise()))
    with pytest.raises(UnsupportedError, match="simulates noise"):
        bq.from_qiskit(TorchConnector(EstimatorQNN(**parts(), estimator=estimator)))


def test_an_estimators_labels_are_in_qiskits_order():
    assert_same_outputs(EstimatorQNN(**parts(), observables=["IXZ", {"ZII": 0.5, "IIX": 2}]))


def test_a_sampler_in_a_connector_has_the_same_gradients():
    torch.manual_seed(0)
    qnn = SamplerQNN(**parts(z_feature_map), interpret=parity, output_shape=2, input_gradients=True)
    source, x = nn.Sequential(nn.Linear(2, 3), TorchConnector(qnn), nn.Linear(2, 2)), torch.rand(2, 2)
    model, wanted = bq.import_model(source, x), value_and_gradients(source, x, list(source.parameters()))
    assert_close(value_and_gradients(model, x, list(model.parameters())), wanted)


def test_outputs_with_two_axes():
    qnn = SamplerQNN(**parts(), interpret=lambda n: (n % 3, n // 4), output_shape=(3, 2))
    assert_same_outputs(qnn)
    connector, x = TorchConnector(qnn), torch.tensor(X[:2]).float()
    assert_close(bq.from_qiskit(connector)(x), connector(x).flatten(1))


@settings(max_examples=12)
@given(st.permutations(range(3)), st.permutations(range(4)), st.integers(1, 3), st.booleans(), st.booleans())
def test_any_qubits_measured_into_any_bits(qubits, bits, n_measured, split, sampled):
    arguments = parts()
    registers = (
        [ClassicalRegister(1, "b"), ClassicalRegister(3, "a")] if split else [ClassicalRegister(4, "meas")]
    )
    arguments["circuit"].add_register(*registers)
    arguments["circuit"].measure(qubits[:n_measured], bits[:n_measured])
    sampler = StatevectorSampler(default_shots=5000, seed=0) if sampled else None
    assert_same_outputs(SamplerQNN(**arguments, sampler=sampler), X[:1], tolerance=0.03 if sampled else 1e-9)


@pytest.mark.parametrize("width", [5, 40])
def test_transpiled_networks_follow_their_layout(width):
    arguments, line = parts(), CouplingMap.from_line(width)
    plain = arguments.pop("circuit")
    layout = [width - 1, width - 3, width - 2]
    routed = transpile(plain, basis_gates=BASIS, coupling_map=line, initial_layout=layout, seed_transpiler=0)
    for kind, before, after in [
        (SamplerQNN, {}, {}),
        (
            EstimatorQNN,
            {"observables": EACH_Z},
            {"observables": [z.apply_layout(routed.layout) for z in EACH_Z]},
        ),
    ]:
        model = bq.from_qiskit(kind(circuit=routed, **arguments, **after), weights=WEIGHTS)
        wanted = kind(circuit=plain, **arguments, **before).forward(X, WEIGHTS)
        np.testing.assert_allclose(model(X).detach(), wanted, atol=1e-9)


def test_a_vqc_with_a_pass_manager_reads_the_bits_that_the_library_reads():
    line = CouplingMap.from_line(4)
    manager = generate_preset_pass_manager(1, basis_gates=BASIS, coupling_map=line, initial_layout=[2, 1, 0])
    source = vqc(TWO, pass_manager=manager)
    np.testing.assert_allclose(bq.from_qiskit(source, X)(X).detach(), source.predict_proba(X), atol=1e-9)


def test_amplitudes_on_some_qubits_in_any_order(tmp_path):
    x, circuit, layers = ParameterVector("x", 6), QuantumCircuit(4), real_amplitudes(4, reps=1)
    circuit.append(raw_feature_vector(4).assign_parameters(x[:4]).to_instruction(), [3, 0])
    circuit.compose(raw_feature_vector(2).assign_parameters(x[4:]), [2], inplace=True)
    qnn = SamplerQNN(circuit=circuit.compose(layers), input_params=x, weight_params=layers.parameters)
    rows, weights = np.hstack([X, -X])[:2], np.linspace(0, 2, 8)
    bq.save(assert_same_outputs(qnn, rows, weights), tmp_path / "model")
    np.testing.assert_allclose(
        bq.load(tmp_path / "model")(rows).detach(), qnn.forward(rows, weights), atol=1e-9
    )


def test_a_vqc_on_unit_amplitudes_rounded_to_float32():
    rows = np.random.default_rng(0).normal(size=(12, 4))
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    layers = real_amplitudes(2, reps=1)
    source = VQC(feature_map=raw_feature_vector(4), ansatz=layers, optimizer=no_training).fit(rows, TWO)
    model = bq.from_qiskit(source, rows.astype(np.float32))
    assert model.encoding == "amplitude"
    np.testing.assert_allclose(model(rows).detach(), source.predict_proba(rows), atol=1e-9)


def test_a_fixed_start_state_becomes_gates():
    arguments, start = parts(z_feature_map), QuantumCircuit(3)
    start.initialize([0.6, 0, 0.48j, -0.64], [2, 0])
    arguments["circuit"] = start.compose(arguments["circuit"])
    assert assert_same_outputs(EstimatorQNN(**arguments, observables=EACH_Z)).encoding == "affine"


def test_the_steps_of_a_zz_map_do_not_grow_with_its_qubits():
    def n_steps(n_qubits):
        features = zz_feature_map(n_qubits)
        return len(bq.from_qiskit(features, inputs=features.parameters).config.steps)

    assert n_steps(6) == n_steps(2) <= 5


def test_a_classifier_whose_predict_was_replaced_is_refused():
    source = vqc(TWO)
    source.predict = lambda x: (source.predict_proba(x)[:, 1] > 0.501).astype(int)
    with pytest.raises(UnsupportedError, match="replaces its library's predict"):
        bq.from_qiskit(source, X)


@pytest.mark.parametrize("estimator", [StatevectorEstimator, aer.EstimatorV2])
def test_a_small_observable_is_as_noisy_at_the_recorded_shots_as_in_its_source(estimator):
    observable = SparsePauliOp(["IIZ", "III"], [0.1, 2])
    network = EstimatorQNN(**parts(), observables=observable, estimator=estimator())
    model = bq.from_qiskit(network, weights=WEIGHTS)
    row = X[model(X).sub(2).abs().argmin()]  # where Z is near 0, and its shots are at their noisiest
    view = model.on(bq.Simulator(shots=model.declaration().source_shots, seed=0))
    assert view(np.tile(row, (500, 1))).std().item() == pytest.approx(network.default_precision, rel=0.15)
