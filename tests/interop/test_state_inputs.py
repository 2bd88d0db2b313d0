"""Models of the user's own that take states."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bulwarq as bq
from bulwarq.errors import InputError
from tests.small_data import clustered_states

qml = pytest.importorskip("pennylane")

DATA = clustered_states()
X = DATA.x_test[:6]
WEIGHTS = np.random.default_rng(0).normal(size=(2, 4, 3))


def qnode(prepare):
    @qml.qnode(qml.device("default.qubit", wires=4))
    def circuit(inputs, weights):
        prepare(inputs)
        qml.StronglyEntanglingLayers(weights, range(4))
        return [qml.expval(qml.Z(0)), qml.expval(qml.Z(1))]

    return circuit


def prepared(x):
    qml.StatePrep(x, [0, 1, 2], validate_norm=True)


class Net(nn.Module):
    def __init__(self, front=lambda x: x, prepare=prepared):
        super().__init__()
        torch.manual_seed(0)
        self.front, self.head = front, nn.Linear(2, 2)
        self.layer = qml.qnn.TorchLayer(qnode(prepare), {"weights": WEIGHTS.shape})

    def forward(self, x):
        return self.head(self.layer(self.front(x)).real.float())


IMPORTED = {
    "plain": {},
    "normalised": {"front": F.normalize},
    "divided": {"front": lambda x: x / torch.linalg.norm(x, dim=-1, keepdim=True)},
    "cast": {"front": lambda x: x.to(torch.complex128)},
    "reordered": {"front": lambda x: x.flip(-1), "prepare": lambda x: qml.StatePrep(x, [3, 0, 2])},
    "embedded": {"prepare": lambda x: qml.AmplitudeEmbedding(x, range(4), pad_with=0, normalize=True)},
}
WRAPPED = {
    "conjugated": {"front": torch.conj},
    "real part": {"front": lambda x: F.normalize(x.real, dim=-1)},
    "padded": {"prepare": lambda x: qml.AmplitudeEmbedding(x, range(4), pad_with=1, normalize=True)},
    "halved": {"prepare": lambda x: qml.AmplitudeEmbedding(x[..., :4], range(2), normalize=True)},
    "angles": {"prepare": lambda x: qml.AngleEmbedding(x[..., :4].abs(), range(4))},
}


@pytest.mark.parametrize("name", [*IMPORTED, *WRAPPED])
def test_a_module_keeps_its_outputs_on_complex_states(name):
    net = Net(**(IMPORTED | WRAPPED)[name])
    model = bq.import_model(net, DATA)
    assert (model.declaration().untraced is None) == (name in IMPORTED), model.declaration().untraced
    torch.testing.assert_close(model(X), net(X), atol=1e-5, rtol=0)


def test_a_bare_torch_layer_and_a_numpy_qnode_import():
    layer = Net().layer
    torch.testing.assert_close(bq.from_pennylane(layer, X)(X), layer(X).real, atol=1e-5, rtol=0)
    model = bq.import_model(qnode(prepared), DATA, weights={"weights": WEIGHTS})
    assert model.kind == "imported"
    np.testing.assert_allclose(model(X).detach().T, qnode(prepared)(X.cdouble().numpy(), WEIGHTS), atol=1e-5)


def test_an_import_is_trained_proved_saved_and_written_back(tmp_path):
    net = Net()
    model = bq.import_model(net, DATA)
    bq.train(model, DATA, epochs=20, learning_rate=0.1, progress=False)
    model.write_back(net)
    bq.save(model, tmp_path / "m.safetensors")
    torch.testing.assert_close(bq.load(tmp_path / "m.safetensors")(X), net(X), atol=1e-4, rtol=0)
    audit = bq.audit(net, DATA, bq.Infidelity(0.1), progress=False)
    assert 0 < audit.certified_accuracy == audit.robust_accuracy < audit.clean_accuracy
    fooled = audit.evaluation.fooled_rows
    attacked = audit.evaluation.adversarial[fooled]
    assert (net(attacked).argmax(1) != DATA.y_test[fooled]).all()
    assert ((attacked.conj() * DATA.x_test[fooled]).sum(1).abs() ** 2 > 0.9 - 1e-5).all()


def test_an_untraced_model_is_attacked_in_the_imaginary_parts():
    def score(x):  # the expectation of Y, which is 0 on every real state
        return 2 * (x[:, 0].conj() * x[:, 1]).imag + 0.1 * (x.abs() ** 2 @ torch.tensor([1.0, -1]))

    y = torch.arange(40) % 2
    x = F.normalize(torch.eye(2)[1 - y] + torch.linspace(0, 0.3, 40)[:, None])
    data = bq.Dataset.from_arrays(x[:10], y[:10], x[10:], y[10:], states=True)
    audit = bq.audit(score, data, progress=False)
    assert (audit.clean_accuracy, audit.robust_accuracy, audit.proof) == (1, 0, None)


def test_an_example_that_is_no_state_is_refused():
    with pytest.raises(InputError, match="has norm 2"):
        bq.import_model(Net(), 2 * X)


def test_qiskit_circuits_import_or_run_as_they_are():
    library = pytest.importorskip("qiskit_machine_learning.circuit.library")
    from qiskit import QuantumCircuit
    from qiskit.circuit.library import efficient_su2
    from qiskit.quantum_info import Pauli, Statevector

    ansatz, start = efficient_su2(3, reps=1), library.raw_feature_vector(8)
    angles = WEIGHTS.ravel()[:12]

    def by_hand(x):
        circuit = QuantumCircuit(3)
        circuit.initialize(x)
        return Statevector(circuit.compose(ansatz.assign_parameters(angles))).expectation_value(Pauli("IIZ"))

    wanted = [by_hand(row) for row in F.normalize(X.cdouble()).numpy()]
    weights = dict(zip(ansatz.parameters, angles, strict=True))
    model = bq.from_qiskit(
        start.compose(ansatz), X, inputs=start.parameters, weights=weights, observables=["ZII"]
    )
    np.testing.assert_allclose(model(X).detach()[:, 0], wanted, atol=1e-6)
    np.testing.assert_allclose(bq.import_model(by_hand, X)(X)[:, 0], wanted, atol=1e-6)


@pytest.mark.parametrize("connected", [False, True])
def test_a_qiskit_network_on_real_states_imports_for_complex_ones(connected):
    library = pytest.importorskip("qiskit_machine_learning.circuit.library")
    from qiskit.circuit.library import efficient_su2
    from qiskit.quantum_info import Pauli, Statevector
    from qiskit_machine_learning.connectors import TorchConnector
    from qiskit_machine_learning.neural_networks import EstimatorQNN

    ansatz, start, angles = efficient_su2(3, reps=1), library.raw_feature_vector(8), WEIGHTS.ravel()[:12]
    qnn = EstimatorQNN(
        circuit=start.compose(ansatz), input_params=start.parameters, weight_params=ansatz.parameters
    )
    source, told = (TorchConnector(qnn, angles), {}) if connected else (qnn, {"weights": angles})
    model = bq.import_model(source, X.abs().cfloat(), **told)
    evolved = [Statevector(row).evolve(ansatz.assign_parameters(angles)) for row in X.numpy()]
    wanted = [state.expectation_value(Pauli("ZZZ")) for state in evolved]
    np.testing.assert_allclose(model(X).detach()[:, 0], wanted, atol=1e-5)
    with pytest.raises(InputError, match="drops imaginary parts"):
        bq.import_model(source, X, **told)
