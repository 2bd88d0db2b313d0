"""What an existing PennyLane or Qiskit model gains from the device `bulwarq.qubit` and from an import.

Run as `python -m benchmarks.interop`. Every contender in a comparison computes the same outputs and
gradients, and is first checked against the original.
"""

from functools import partial

import numpy as np
import pennylane as qml
import torch
from qiskit.circuit.library import real_amplitudes, zz_feature_map
from qiskit_machine_learning.algorithms import VQC
from qiskit_machine_learning.connectors import TorchConnector
from qiskit_machine_learning.neural_networks import EstimatorQNN
from qiskit_machine_learning.optimizers import COBYLA
from torch.testing import assert_close

import bulwarq as bq
from benchmarks.timing import median_seconds
from tests.interop.tutorial import OneAtATime, looped, value_and_gradients

BATCH = 20


def compare(title, contenders, x, tolerance):
    """Time each (function, the module that holds its weights) on `x`. The first is the original."""
    calls = {
        name: partial(value_and_gradients, function, x, list(module.parameters()))
        for name, (function, module) in contenders.items()
    }
    time_calls(f"{title}, batch {BATCH}: values, and gradients for inputs and weights", calls, tolerance)


def time_calls(title, calls, tolerance):
    print(f"\n{title}")
    wanted = baseline = None
    for name, call in calls.items():
        result = call()
        wanted = wanted or result
        assert_close(result, wanted, rtol=0, atol=tolerance, check_dtype=False)
        seconds = median_seconds(call)
        baseline = baseline or seconds
        print(f"  {name:<32}{seconds / BATCH * 1e6:>12,.1f} us per sample{baseline / seconds:>10,.0f}x")


def batched(device, original):
    """The tutorial's model, rewritten to broadcast over the batch as PennyLane advises."""
    start = {name: weight.detach().clone() for name, weight in original.layer.named_parameters()}
    shape = start["scale"].shape

    @qml.qnode(qml.device(device, wires=shape[1]))
    def circuit(inputs, scale, shift):
        qml.StronglyEntanglingLayers(scale * inputs.unflatten(-1, shape) + shift, wires=range(shape[1]))
        return [qml.expval(qml.Z(wire)) for wire in range(4)]

    layer = qml.qnn.TorchLayer(circuit, dict.fromkeys(start, shape), init_method=start)
    return lambda x: layer(x.repeat(1, 3)), layer


def tutorial():
    x = torch.rand(BATCH, 256, dtype=torch.float64)  # the type of the tutorial's images
    lightning, device = OneAtATime("lightning.qubit"), OneAtATime("bulwarq.qubit")
    double, single = bq.from_pennylane(lightning, x), bq.from_pennylane(lightning, x.float())
    contenders = {
        "lightning.qubit, a loop": (looped(lightning), lightning),
        "bulwarq.qubit, the same loop": (looped(device), device),
        "default.qubit, batched": batched("default.qubit", lightning),
        "bulwarq.qubit, batched": batched("bulwarq.qubit", lightning),
        "from_pennylane, float64": (double, double),
        "from_pennylane, float32": (single, single),
    }
    compare("TorchLayer, 8 qubits, 32 layers", contenders, x, 1e-4)


def estimator_network():
    features, layers = zz_feature_map(4), real_amplitudes(4)
    network = EstimatorQNN(
        circuit=features.compose(layers),
        input_params=features.parameters,
        weight_params=layers.parameters,
        input_gradients=True,
        default_precision=0,
    )
    x = torch.rand(BATCH, 4, dtype=torch.float64)
    connector = TorchConnector(network, torch.randn(network.num_weights).numpy()).double()
    model = bq.from_qiskit(connector, x)
    contenders = {"TorchConnector": (connector, connector), "from_qiskit": (model, model)}
    compare(
        "EstimatorQNN, ZZ feature map on 4 qubits", contenders, x, 1e-5
    )  # the connector rounds to float32


def vqc():
    """Qiskit shifts only the gates that hold an input, which is less work than its network's `backward`."""
    data = bq.load_data("iris")
    rows = data.x_train[:BATCH].double()
    parts = {"feature_map": zz_feature_map(4), "ansatz": real_amplitudes(4), "optimizer": COBYLA(20)}
    source = VQC(**parts, output_shape=3, initial_point=np.full(16, 0.5))
    source.fit(data.x_train[::8].numpy(), data.y_train[::8].numpy())
    network, model = source.neural_network, bq.import_model(source, data).requires_grad_(False)
    circuit = source.circuit.measure_all(inplace=False)
    circuit.assign_parameters(dict(zip(network.weight_params, source.weights, strict=True)), inplace=True)

    def by_qiskit():
        shifts = network.gradient.run([circuit] * BATCH, rows.numpy()).result().gradients
        gradient = [
            [
                sum(slope for outcome, slope in slopes.items() if network.interpret(outcome) == 0)
                for slopes in row
            ]
            for row in shifts
        ]
        return torch.tensor(source.predict_proba(rows.numpy())), torch.tensor(gradient, dtype=torch.float64)

    def by_import():
        x = rows.clone().requires_grad_()
        probabilities = model(x)
        return probabilities.detach(), *torch.autograd.grad(probabilities[:, 0].sum(), x)

    title = f"VQC on iris, exact sampler, batch {BATCH}: probabilities, and the input gradient of one class"
    time_calls(title, {"Qiskit's parameter shift": by_qiskit, "import_model": by_import}, 1e-8)


if __name__ == "__main__":
    torch.manual_seed(0)
    tutorial()
    estimator_network()
    vqc()
