"""Taking a model, or a bare circuit, out to PennyLane, Qiskit and OpenQASM 3."""

import copy
from collections.abc import Callable
from importlib import import_module
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bulwarq.arguments.extras import needs_extra
from bulwarq.arguments.states import as_states
from bulwarq.arguments.tensors import ArrayLike, as_tensor, unit_rows
from bulwarq.backends import Simulator
from bulwarq.circuits import Circuit, z_on_each
from bulwarq.circuits.outcomes import Observables, Outcomes
from bulwarq.errors import InputError, UnsupportedError
from bulwarq.models.declaration import declaration_of
from bulwarq.models.quantum import QuantumClassifier

Exportable = QuantumClassifier | Circuit


class PennyLaneModel(nn.Module):
    """A copy of a model whose circuit PennyLane runs. `qnode(x)` gives what is measured."""

    def __init__(self, model: QuantumClassifier, device: Any) -> None:
        super().__init__()
        self.model = copy.deepcopy(model.on(Simulator()))  # a calibration suits its own backend alone
        self.qnode = _qnode(model.circuit, model.observables, device, self._encode)

    def _encode(self, x: ArrayLike) -> tuple[Tensor, Tensor | None]:
        x, schema = as_tensor(x, "x"), self.model.schema
        alone = x.shape in (schema.input_shape, (schema.n_features,))  # as a QNode is often called
        return self.model.encode(self.model.flattened(x[None] if alone else x))

    def forward(self, x: ArrayLike) -> Tensor:
        measured = torch.stack([value.reshape(-1) for value in self.qnode(x)], -1)
        measured = measured.reshape(-1, len(self.model.observables))  # probabilities come as one value
        return self.model.head(measured.to(self.model.like))  # type: ignore[no-any-return]


def to_pennylane(model: Exportable, device: Any = None) -> Any:
    """Return a torch module with the model's logits, whose circuit runs on a PennyLane device.

    It holds a copy of the weights, and its QNode is `.qnode`. A bare circuit gives a QNode from its
    angles to Z on each qubit. The device is `default.qubit` unless one is given.
    """
    circuit, observables = _parts(model)
    return (
        _qnode(circuit, observables, device) if isinstance(model, Circuit) else PennyLaneModel(model, device)
    )


def to_qiskit(model: Exportable, x: ArrayLike | None = None) -> Any:
    """Return the model's `QuantumCircuit`, with its weights bound and without measurements.

    Given one input `x`, every angle is a number. Otherwise the parameters are the flattened features,
    `x[0]` onwards, if the angles are affine in them, and else the angles themselves, `slot[0]` onwards.
    `metadata["observables"]` holds Qiskit's labels for what the model measures.
    """
    from bulwarq.convert.to_qiskit import affine_angles, parameterised_circuit, prepared, qiskit_circuit

    circuit, observables = _parts(model)
    if x is not None:
        angles, start = _bound(model, x)
        result = qiskit_circuit(circuit, angles[0].tolist())
        result = result if start is None else prepared(start[0].numpy(force=True), result)
    elif not isinstance(model, Circuit) and _bound(model, None)[1] is not None:
        raise UnsupportedError(
            "This model puts its input in the amplitudes, for which Qiskit has no parameters. "
            "Give one input as x=, to export the circuit that runs for it."
        )
    elif not isinstance(model, Circuit) and model.encoding == "affine":
        n_features = model.schema.n_features
        angles, _ = _precise(model, F.pad(torch.eye(n_features, dtype=torch.float64), (0, 0, 1, 0)))
        result = qiskit_circuit(circuit, affine_angles((angles[1:] - angles[0]).T.numpy(), angles[0].numpy()))
    else:
        result, _ = parameterised_circuit(circuit)
    result.metadata = {"observables": [letters[::-1] for letters in observables]}
    return result


def to_qasm(model: Exportable, x: ArrayLike | None = None) -> str:
    """Return `to_qiskit(model, x)` as OpenQASM 3. Qiskit writes the parameter `x[0]` as `_x_0_`."""
    from bulwarq.convert.qasm.files import qasm_text

    measured = _parts(model)[1]
    whole = isinstance(measured, Outcomes) and not measured.zero_only
    observables = f"each outcome of qubits {list(measured.qubits)}" if whole else ", ".join(measured)  # type: ignore[union-attr]
    return f"{qasm_text(to_qiskit(model, x))}// Measure, with qubit 0 on the left: {observables}\n"


def draw(
    model: Exportable,
    x: ArrayLike | None = None,
    *,
    library: Literal["pennylane", "qiskit"] = "pennylane",
    figure: bool = False,
) -> Any:
    """Draw the circuit as text, or as a matplotlib figure. Given one input `x`, it shows the angles."""
    if library not in ("pennylane", "qiskit"):
        raise InputError(f"There is no drawing library {library!r}. Choose 'pennylane' or 'qiskit'.")
    circuit, observables = _parts(model)
    if library == "qiskit":
        from bulwarq.convert.to_qiskit import parameterised_circuit

        drawn = parameterised_circuit(circuit)[0] if x is None else to_qiskit(model, x)
        if figure:
            with needs_extra("qiskit"):
                import_module("pylatexenc")  # for users who have Qiskit without our extra
        return drawn.draw("mpl") if figure else str(drawn.draw("text"))
    with needs_extra("pennylane", instead='pass library="qiskit"'):
        import pennylane as qml

    angles, start = _bound(model, x)
    qnode = _qnode(circuit, observables, None, lambda _: (angles[0], None if start is None else start[0]))
    options = {"decimals": None if x is None else 2, "show_all_wires": True}
    if figure:
        return qml.draw_mpl(qnode, **options)(x)[0]
    return qml.draw(qnode, show_matrices=False, **options)(x)


def _parts(model: Exportable) -> tuple[Circuit, Observables]:
    if isinstance(model, Circuit):
        return model, z_on_each(model.n_qubits)
    if declaration_of(model).circuit is not model:
        raise UnsupportedError(
            f"Only a circuit, or a model that runs one circuit, can be exported or drawn, and this "
            f"{type(model).__name__} is neither. For a split model, take each of its `shares`."
        )
    return model.circuit, model.observables


def _bound(model: Exportable, x: ArrayLike | None) -> tuple[Tensor, Tensor | None]:
    """Return the angles and start amplitudes, in one row, for one input or else for an arbitrary one."""
    size = model.n_slots if isinstance(model, Circuit) else model.schema.n_features
    states = not isinstance(model, Circuit) and model.schema.states
    row = torch.full((size,), size**-0.5 if states else 0.5) if x is None else as_tensor(x, "x").detach()
    if row.numel() != size or (row.is_complex() and not states) or not row.isfinite().all():
        wanted = f"state of {size} amplitudes" if states else f"input of {size} finite real numbers"
        raise InputError(f"x has shape {tuple(row.shape)}, but must be one {wanted}.")
    rows = row.reshape(1, size).cpu()
    rows = as_states(rows, "x").to(torch.complex128) if states else rows.double()
    if isinstance(model, Circuit):
        return rows, None
    angles, start = _precise(model, rows)
    return angles, start if x is None or start is None else unit_rows(start)


@torch.no_grad()
def _precise(model: QuantumClassifier, rows: Tensor) -> tuple[Tensor, Tensor | None]:
    return copy.deepcopy(model).cpu().double().eval().encode(rows)


def _qnode(
    circuit: Circuit,
    observables: Observables,
    device: Any,
    encode: Callable[[Any], tuple[Any, Tensor | None]] = lambda angles: (angles, None),
) -> Any:
    with needs_extra("pennylane"):
        import pennylane as qml

    from bulwarq.convert.to_pennylane import (
        check_device,
        first_wires,
        pennylane_measurements,
        pennylane_operations,
    )

    device = qml.device("default.qubit", wires=circuit.n_qubits) if device is None else device
    check_device(device)
    wires = first_wires(device, circuit.n_qubits)

    def run(x: Any) -> Any:
        angles, start = encode(x)
        if start is not None:
            # Dividing here keeps the gradient right for unit rows, which PennyLane would leave undivided.
            qml.StatePrep(start / torch.linalg.vector_norm(start, dim=-1, keepdim=True), wires)
        pennylane_operations(circuit, angles, wires)
        return pennylane_measurements(observables, wires)

    return qml.QNode(run, device)
