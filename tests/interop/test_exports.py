import numpy as np
import pennylane as qml
import pytest
import torch
from matplotlib import pyplot as plt
from qiskit import qasm3
from qiskit.quantum_info import Operator, Pauli, Statevector
from torch.testing import assert_close

import bulwarq as bq
from bulwarq.circuits import GATES, Circuit, Slot, op
from bulwarq.convert.to_pennylane import PENNYLANE_NAMES
from bulwarq.convert.to_qiskit import QISKIT_NAMES
from bulwarq.errors import InputError, LimitError, UnsupportedError
from tests.interop.states import assert_equal_up_to_phase
from tests.interop.tutorial import value_and_gradients
from tests.small_data import blobs


def unitary(circuit, angles):
    size = 2**circuit.n_qubits
    return bq.Simulator().states(circuit, angles.detach().expand(size, -1), state=torch.eye(size)).T.numpy()


def test_the_tables_name_every_gate():
    assert set(PENNYLANE_NAMES) == {*QISKIT_NAMES, "Rot"} == set(GATES)


@pytest.mark.parametrize("gate", GATES.values(), ids=GATES)
def test_every_gate_survives_each_round_trip(gate, tmp_path):
    slots = [Slot(i) for i in range(gate.n_angles)]
    circuit = Circuit(2, [op("RY", 0, Slot(gate.n_angles)), op(gate.name, (1, 0)[: gate.n_qubits], *slots)])
    angles = torch.tensor([[0.4, -1.3, 2.2, 0.9]], dtype=torch.float64)[:, : circuit.n_slots]
    wanted = unitary(circuit, angles)
    np.testing.assert_allclose(
        Operator(bq.to_qiskit(circuit, angles)).reverse_qargs().data, wanted, atol=1e-12
    )
    np.testing.assert_allclose(qml.matrix(bq.to_pennylane(circuit))(angles[0].numpy()), wanted, atol=1e-12)
    (tmp_path / "gate.qasm").write_text(bq.to_qasm(circuit))
    numbers = range(circuit.n_slots)
    for model in (
        bq.from_pennylane(bq.to_pennylane(circuit), angles[0]),
        bq.from_qiskit(bq.to_qiskit(circuit), inputs=[f"slot[{i}]" for i in numbers]),
        bq.from_qasm(tmp_path / "gate.qasm", inputs=[f"_slot_{i}_" for i in numbers]),
    ):
        assert_equal_up_to_phase(unitary(model.circuit, model.angles(angles)), wanted)


@pytest.fixture(scope="module")
def data():
    return bq.load_data("iris")


@pytest.fixture(params=["reuploading", "amplitude", "hybrid"])
def model(request, data):
    sizes = {} if request.param == "amplitude" else {"n_qubits": 2}
    model = getattr(bq.models, request.param)(data, n_layers=2, **sizes).double()
    with torch.no_grad():
        for weight in model.parameters():
            weight.normal_(generator=torch.Generator().manual_seed(0))
    return model


def measured(circuit, labels):
    values = [Statevector(circuit).expectation_value(Pauli(label)).real for label in labels]
    return torch.tensor([values], dtype=torch.float64)


def test_a_model_in_qiskit_and_openqasm(model, data, tmp_path):
    x = data.x_test[:1].double()
    circuit, wanted = bq.to_qiskit(model, x), model.expectations(x)
    labels = circuit.metadata["observables"]
    assert_close(measured(circuit, labels), wanted, rtol=0, atol=1e-10)
    assert_close(measured(qasm3.loads(bq.to_qasm(model, x)), labels), wanted, rtol=0, atol=1e-10)
    if model.encoding == "amplitude":
        with pytest.raises(UnsupportedError, match="x="):
            bq.to_qiskit(model)
        return
    assert_close(measured(bq.to_qiskit(model).assign_parameters(x[0].tolist()), labels), wanted)
    (tmp_path / "model.qasm").write_text(bq.to_qasm(model))
    names = [f"_x_{i}_" for i in range(4)]
    back = bq.from_qasm(tmp_path / "model.qasm", inputs=names, observables=model.observables)
    assert back.encoding == "affine"
    assert_close(back(x), wanted, rtol=0, atol=1e-10)


def test_a_model_in_pennylane(model, data):
    x, exported = data.x_test[:3].double(), bq.to_pennylane(model)
    wanted = value_and_gradients(model, x, list(model.parameters()))
    assert_close(value_and_gradients(exported, x, list(exported.parameters())), wanted)
    assert_close(bq.from_pennylane(exported, x)(x), wanted[0])


def test_a_share_without_weights_in_pennylane(data):
    share = bq.train_split(data, n_qubits=2, n_layers=1, n_components=2).shares[0]
    assert_close(bq.to_pennylane(share)(data.x_test), share.expectations(data.x_test))


@pytest.mark.parametrize("library", ["pennylane", "qiskit"])
def test_drawings(library):
    circuit = Circuit(2, [op("H", 0), op("RX", 1, Slot(0))])
    assert "H" in bq.draw(circuit, library=library)
    assert "RX(0.25)" in bq.draw(circuit, [0.25], library=library).upper()


@pytest.mark.parametrize("library", ["pennylane", "qiskit"])
def test_a_figure(model, library):
    figure = bq.draw(model, library=library, figure=True)
    assert figure.axes[0].texts
    plt.close(figure)


def test_bad_arguments(data):
    with pytest.raises(UnsupportedError, match="Linear is neither"):
        bq.to_qasm(torch.nn.Linear(1, 1))
    with pytest.raises(InputError, match="one input of 4"):
        bq.to_qiskit(bq.models.reuploading(data), data.x_test)
    with pytest.raises(LimitError, match="only 1 wires"):
        bq.to_pennylane(Circuit(2, []), qml.device("default.qubit", wires=1))


def test_a_calibration_stays_with_its_backend():
    data = blobs()
    model = bq.models.hybrid(data, n_qubits=2, n_layers=2)
    view = model.on(bq.Simulator(noise=bq.Noise(depolarizing=0.05))).calibrate(data)
    assert_close(bq.to_pennylane(view)(data.x_test), model(data.x_test), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda model: bq.to_pennylane(model)(torch.zeros(5, 2)),
            "takes a batch",
        ),  # as many numbers as 2 rows
        (lambda model: bq.to_pennylane(model, "default.qubit"), "takes a device"),
        (lambda model: bq.to_qiskit(model, torch.ones(5) * 1j), "real numbers"),
        (lambda model: bq.from_qiskit(bq.to_qiskit(model, [0.0] * 5), class_names="abc"), "class_names"),
        (lambda _: bq.from_qasm(3), "must be a path"),
        (lambda _: qml.device("bulwarq.qubit", seed="a"), "seed is 'a'"),
    ],
)
def test_wrong_arguments_are_refused(call, message):
    with pytest.raises(InputError, match=message):
        call(bq.models.reuploading(blobs(), n_layers=1))
