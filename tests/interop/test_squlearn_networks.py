import numpy as np
import pennylane as qml
import pytest
import squlearn
from qiskit_ibm_runtime.fake_provider import FakeManilaV2

import bulwarq as bq
from bulwarq.errors import InputError, UnsupportedError

circuits, observables = squlearn.encoding_circuit, squlearn.observables

X = np.random.default_rng(0).uniform(-0.9, 0.9, (9, 2))
TWO, THREE = np.arange(9) % 2, np.arange(9) % 3


def classifier(operator, circuit=None, executor=None, **options):
    return squlearn.qnn.QNNClassifier(
        circuit or circuits.ChebyshevRx(2, 1),
        operator,
        executor or squlearn.Executor("qulacs"),
        squlearn.qnn.SquaredLoss(),
        squlearn.optimizers.Adam({"maxiter": 1}),
        callback=None,
        **options,
    )


def fitted(y, *arguments, **options):
    source = classifier(*arguments, **options)
    source.fit(X, y)
    return source


def assert_same_probabilities(model, source):
    found = model.outputs.probabilities(model(X)).detach()
    np.testing.assert_allclose(found, source.predict_proba(X), atol=1e-8)


@pytest.mark.parametrize("framework", ["pennylane", "qiskit", "qulacs"])
def test_each_framework(framework):
    operator = observables.CustomObservable(2, ["ZI", "XZ", "II"], parameterized=True)
    source = fitted(TWO, operator, executor=squlearn.Executor(framework))
    assert_same_probabilities(bq.from_qiskit(source, X), source)


@pytest.mark.parametrize("train_operator", [True, False])
def test_several_classes_are_saved_hardened_and_written_back(train_operator, tmp_path):
    operators = [observables.SummedPaulis(2), observables.IsingHamiltonian(2), observables.SinglePauli(2, 1)]
    names = ["fig", "pear", "apple"]
    source = fitted(
        np.array(names)[THREE], operators, circuits.YZ_CX_EncodingCircuit(2), opt_param_op=train_operator
    )
    data, before = bq.Dataset.from_arrays(X, THREE, X, THREE, class_names=names), source.param_op.copy()
    bq.save(bq.import_model(source, data), tmp_path / "model")
    model = bq.load(tmp_path / "model")
    assert model.encoding == "affine"
    bq.train(model, data, epochs=2, defense=bq.defenses.Adversarial(bq.Linf(0.05)))
    model.write_back(source)
    assert np.array_equal(before, source.param_op) != train_operator
    np.testing.assert_allclose(model(X).softmax(1).detach(), source.predict_proba(X)[:, [1, 2, 0]], atol=1e-8)


def test_shots_are_recorded_and_noise_is_refused():
    source = fitted(TWO, observables.SummedPaulis(2))
    source.executor = squlearn.Executor("pennylane", shots=200)
    assert bq.import_model(source, X).config.origin.shots == 200
    for noisy in (FakeManilaV2(), qml.device("default.mixed", wires=2, readout_prob=0.1)):
        source.executor = squlearn.Executor(noisy)
        with pytest.raises(UnsupportedError, match="simulates noise"):
            bq.from_qiskit(source, X)


def test_a_classifier_without_one_class_per_row_is_refused():
    operators = [observables.SummedPaulis(2) for _ in range(3)]
    with pytest.raises(InputError, match="not fitted"):
        bq.import_model(classifier(operators), X)
    with pytest.raises(UnsupportedError, match="one label per row"):
        bq.from_qiskit(fitted(np.eye(3, dtype=int)[THREE], operators), X)
