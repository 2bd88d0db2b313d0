"""PennyLane Catalyst: the whole batch compiled ahead of time around lightning.qubit's adjoint method."""

import catalyst
import jax.numpy as jnp
import pennylane as qml


def prepare(case, angles, start):
    # Its runtime simulates in double precision, whatever the angles are.
    if case.dtype != "float64" or not case.entangling_layers or start is not None:
        return None
    wires = range(case.n_qubits)

    @qml.qnode(qml.device("lightning.qubit", wires=case.n_qubits), diff_method="adjoint")
    def value(angles):
        qml.StronglyEntanglingLayers(angles.reshape(-1, case.n_qubits, 3), wires)
        return qml.expval(qml.sum(*map(qml.Z, case.measured)))

    def one_row(angles):
        return catalyst.value_and_grad(value)(angles) if case.gradient else (value(angles), None)

    compiled, angles = qml.qjit(catalyst.vmap(one_row)), jnp.asarray(angles)
    compiled(angles)  # compiling is set-up
    return lambda: compiled(angles)
