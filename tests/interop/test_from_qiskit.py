import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from qiskit import QuantumCircuit, transpile
from qiskit.circuit import Gate, Parameter, ParameterVector
from qiskit.circuit.library import (
    XGate,
    get_standard_gate_name_mapping,
    real_amplitudes,
    z_feature_map,
    zz_feature_map,
)
from qiskit.quantum_info import Operator, Pauli, SparsePauliOp, Statevector, random_clifford, random_unitary
from qiskit_machine_learning.connectors import TorchConnector
from qiskit_machine_learning.neural_networks import EstimatorQNN
from torch import nn
from torch.testing import assert_close

import bulwarq as bq
from bulwarq.convert import from_qiskit
from bulwarq.errors import InputError, LimitError, UnsupportedError
from tests.interop.states import assert_same_state
from tests.interop.tutorial import value_and_gradients

NO_INPUT = torch.zeros(1, 0)


def parts(feature_map=zz_feature_map):
    features, layers = feature_map(3), real_amplitudes(3, reps=1)
    return {
        "circuit": features.compose(layers),
        "input_params": features.parameters,
        "weight_params": layers.parameters,
    }


def network(feature_map=zz_feature_map):
    observables = [SparsePauliOp(["ZII", "IXY", "III"], [1, -0.5, 2]), SparsePauliOp("IIZ")]
    return EstimatorQNN(
        **parts(feature_map), observables=observables, input_gradients=True, default_precision=0
    )


@pytest.mark.parametrize(("feature_map", "encoding"), [(z_feature_map, "affine"), (zz_feature_map, "other")])
def test_an_estimator_network(feature_map, encoding, tmp_path):
    qnn, rng = network(feature_map), np.random.default_rng(0)
    x, weights = rng.uniform(0, 3, (2, 3)), rng.normal(size=6)
    bq.save(bq.from_qiskit(qnn, weights=weights), tmp_path / "model")
    model = bq.load(tmp_path / "model")
    assert model.encoding == encoding
    np.testing.assert_allclose(model(x).detach(), qnn.forward(x, weights), atol=1e-12)
    jacobian = torch.autograd.functional.jacobian(lambda rows: model(rows).sum(0), torch.tensor(x))
    np.testing.assert_allclose(jacobian.transpose(0, 1), qnn.backward(x, weights)[0], atol=1e-10)


def test_a_connector_alone_and_between_classical_layers():
    torch.manual_seed(0)
    connector, x = TorchConnector(network(z_feature_map)), torch.rand(2, 3)
    assert_close(bq.from_qiskit(connector)(x), connector(x))
    source = nn.Sequential(nn.Linear(3, 3), connector, nn.Linear(2, 4))
    model = bq.from_qiskit(source, x)
    wanted = value_and_gradients(source, x, list(source.parameters()))
    assert_close(value_and_gradients(model, x, list(model.parameters())), wanted)
    assert not source.load_state_dict(model.source_weights(), strict=False).unexpected_keys


def test_qubit_order():
    circuit = QuantumCircuit(2)
    circuit.x(0)
    assert bq.from_qiskit(circuit)(NO_INPUT).tolist() == [[-1, 1]]
    observables = ["ZI", Pauli("ZI"), SparsePauliOp("IZ"), Operator(Pauli("IZ"))]
    assert bq.from_qiskit(circuit, observables=observables)(NO_INPUT).tolist() == [[-1, 1, -1, -1]]
    routed = transpile(circuit, coupling_map=[[0, 1], [1, 2]], initial_layout=[2, 0], basis_gates=["x", "cx"])
    assert bq.from_qiskit(routed)(NO_INPUT).tolist() == [[-1, 1]]


def test_parameters_bind_by_name_object_or_vector():
    x, a, w = Parameter("x"), Parameter("a"), ParameterVector("w", 2)
    circuit = QuantumCircuit(2)
    circuit.ry(w[0] * x, 0)
    circuit.ry(a + w[1], 1)
    for weights in ({w: [2, 0.5]}, {"w[1]": 0.5, w[0]: 2}):
        model = bq.from_qiskit(circuit, inputs=[x, "a"], weights=weights)
        assert_close(model([[0.3, 0.7]]), torch.tensor([[0.6, 1.2]], dtype=torch.float64).cos())
        assert model.source_weights() == {"w[0]": 2, "w[1]": 0.5}
        assert model.encoding == "affine"


OPERATIONS = [
    lambda a, b: a + b,
    lambda a, b: a - 0.7 * b,
    lambda a, b: a * b,
    lambda a, b: a / (2 + b.cos()),
    lambda a, b: (np.pi - a).sin() ** 2,
    lambda a, b: abs(a) + b.arctan(),
    lambda a, b: (1 + a * a).log() - b.sin().exp(),
    lambda a, b: (a.sin() / 2).arcsin() + (b.cos() / 3).arccos() + a.cos().tan(),
]


@given(st.lists(st.tuples(st.sampled_from(OPERATIONS), st.integers(0, 9), st.integers(0, 9)), max_size=4))
def test_parameter_expressions(recipe):
    x, w = Parameter("x"), Parameter("w")
    terms = [x, w]
    for operation, a, b in recipe:
        terms.append(operation(terms[a % len(terms)], terms[b % len(terms)]))
    circuit = QuantumCircuit(1)
    for angle in (x, w, terms[-1]):
        circuit.ry(angle, 0)
    wanted = np.cos(0.9 - 0.4 + float(terms[-1].bind_all({x: 0.9, w: -0.4})))
    assert bq.from_qiskit(circuit, inputs=[x], weights={w: -0.4})([[0.9]]).item() == pytest.approx(wanted)


def test_every_standard_gate_and_opaque_looking_operations():
    rng, circuit = np.random.default_rng(0), QuantumCircuit(5)
    for gate in get_standard_gate_name_mapping().values():
        if isinstance(gate, Gate):
            circuit.u(*rng.normal(size=3), int(rng.integers(5)))
            bound = gate.base_class(*rng.normal(size=len(gate.params)))
            circuit.append(bound, rng.permutation(5)[: gate.num_qubits].tolist())
    impostor = QuantumCircuit(1, name="h")
    impostor.ry(0.3, 0)
    circuit.append(impostor.to_gate(), [2])
    circuit.unitary(random_unitary(4, seed=0), [3, 1])
    circuit.append(random_clifford(2, seed=0), [4, 0])
    circuit.append(XGate().control(2, ctrl_state=1, annotated=True), [1, 4, 2])
    circuit.cx(0, 1, ctrl_state=0)
    circuit.delay(10, 0)
    assert_same_state(bq.from_qiskit(circuit), NO_INPUT, Statevector(circuit))


def conditional(circuit):
    with circuit.if_test((0, 1)):
        circuit.x(1)


REFUSED = {
    "measures qubit 1 and then applies cx": lambda c: (c.measure(1, 0), c.cx(0, 1)),
    r"reset on qubit\(s\) \[1\]": lambda c: (c.h(1), c.reset(1)),
    "initialize and raw_feature_vector hold a reset": lambda c: (c.h(0), c.initialize([0, 1], 0)),
    "if_else": conditional,
    "'mystery' has no definition": lambda c: c.append(Gate("mystery", 1, []), [0]),
}


@pytest.mark.parametrize("message", REFUSED)
def test_no_operation_is_skipped(message):
    circuit = QuantumCircuit(2, 1)
    REFUSED[message](circuit)
    with pytest.raises(UnsupportedError, match=message):
        bq.from_qiskit(circuit)


def test_a_measurement_may_come_before_gates_on_other_qubits():
    inner, circuit = QuantumCircuit(1, 1), QuantumCircuit(2, 1)
    inner.x(0)
    inner.measure(0, 0)
    circuit.append(inner.to_instruction(), [0], [0])
    circuit.z(1)
    assert bq.from_qiskit(circuit)(NO_INPUT).tolist() == [[-1, 1]]


def test_a_wrong_conversion_is_caught(monkeypatch):
    monkeypatch.setitem(from_qiskit._GATES, "ry", "RZ")
    with pytest.raises(UnsupportedError, match="differs from its source"):
        bq.from_qiskit(network(), weights=np.ones(6))


def test_bad_arguments():
    circuit = z_feature_map(2)
    with pytest.raises(InputError, match=r"gives 'x\[1\]'.*no parameter 'y'.*more than once: 'x\[0\]'"):
        bq.from_qiskit(circuit, inputs=["x[0]", "y"], weights={"x[0]": 1})
    with pytest.raises(InputError, match="nan"):
        bq.from_qiskit(circuit, inputs=["x[0]"], weights={"x[1]": float("nan")})
    with pytest.raises(InputError, match="Hermitian and act on 2"):
        bq.from_qiskit(circuit, inputs=circuit.parameters, observables=[Pauli("Z")])
    with pytest.raises(InputError, match="needs 6"):
        bq.from_qiskit(network(), weights=[1, 2])
    with pytest.raises(InputError, match="no values for its 6 weights"):
        bq.from_qiskit(network())
    with pytest.raises(LimitError, match="127 qubits"):
        bq.from_qiskit(QuantumCircuit(127))
