"""The fidelity kernels of Qiskit Machine Learning, as a feature map followed by its inverse."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from qiskit_machine_learning import kernels
from qiskit_machine_learning.state_fidelities import ComputeUncompute
from torch import Tensor

from bulwarq.backends.outcomes import zero_probability
from bulwarq.backends.preparation import preparation_angles, with_preparation
from bulwarq.circuits import Circuit
from bulwarq.errors import UnsupportedError
from bulwarq.interop.patches import patched
from bulwarq.interop.qiskit.network import Network, as_value_error, unmeasured
from bulwarq.interop.qiskit.primitives import check_noiseless, shots_of
from bulwarq.interop.sklearn.kernels import Kernel, Rows
from bulwarq.program.tracer import Tracer

_SAMPLED = kernels.FidelityQuantumKernel, kernels.TrainableFidelityQuantumKernel
_SIMULATED = kernels.FidelityStatevectorKernel, kernels.TrainableFidelityStatevectorKernel


def qiskit_kernel(function: Callable[..., Any], supports: Rows) -> Kernel | None:
    """Describe a kernel's `evaluate`, or a function that only calls it. Return None for other functions."""
    kernel: Any = getattr(function, "__self__", None)
    if not isinstance(kernel, kernels.BaseKernel) or function != kernel.evaluate:
        kernel = _called_kernel(function, supports[:1].copy(), supports[-1:].copy())
    if kernel is None:
        return None
    if type(kernel) not in (*_SAMPLED, *_SIMULATED):
        raise UnsupportedError(
            f"The kernel is a {type(kernel).__name__}, and only Qiskit's fidelity kernels can be imported."
        )
    feature_map = kernel.feature_map
    if isinstance(kernel, kernels.TrainableKernel):
        trained = zip(kernel.training_parameters, kernel.parameter_values, strict=True)
        feature_map = feature_map.assign_parameters(dict(trained))
    return fidelity_kernel(feature_map, supports, _shots(kernel))


def fidelity_kernel(feature_map: Any, supports: Rows, shots: int | None) -> Kernel:
    """Describe |<support|x>|^2, where the features fill the circuit's parameters in Qiskit's order."""
    names = [parameter.name for parameter in feature_map.parameters]
    compute, feature_map = Network(feature_map, names, []), unmeasured(feature_map)
    uncompute, fixed_angles = _uncompute(compute, torch.tensor(supports))
    circuit = compute.circuit.then(uncompute)
    simulated = kernels.FidelityStatevectorKernel(feature_map=feature_map, auto_clear_cache=False)

    def traced(x: Tensor, tracer: Tracer) -> Tensor:
        angles = torch.cat([compute.angles(x[None], []).expand(len(supports), -1), fixed_angles], 1)
        state = compute.state(x[None], [])
        state = None if state is None else state.expand(len(supports), -1)
        return zero_probability(tracer, circuit, angles, state=state)

    def exact(rows: Rows) -> Rows:
        rows = compute.rows_for_qiskit(torch.tensor(rows))
        with as_value_error():
            return np.asarray(simulated.evaluate(rows, supports))

    return Kernel(traced, exact, shots)


def _uncompute(compute: Network, supports: Tensor) -> tuple[Circuit, Tensor]:
    """Return a circuit, and for each support vector the angles with which it takes that state to |0>."""
    if (states := compute.state(supports, [])) is None:
        inverse = Network(unmeasured(compute.source).inverse(), compute.names, [])
        return inverse.circuit, inverse.angles(supports, [])
    if compute.circuit.operations:
        raise UnsupportedError(
            "The kernel's feature map has gates after raw_feature_vector. Use amplitudes or gates alone."
        )
    loading = with_preparation(
        compute.circuit, phases=False
    )  # RY and CNOT, so the inverse negates the angles
    angles = torch.tensor(preparation_angles(states.numpy()))
    return Circuit(loading.n_qubits, loading.operations[::-1]), -angles


def _shots(kernel: Any) -> int | None:
    if isinstance(kernel, _SIMULATED):
        return kernel._shots  # type: ignore[no-any-return]
    fidelity = kernel.fidelity
    if type(fidelity) is not ComputeUncompute or fidelity._local:
        raise UnsupportedError(
            f"The kernel's {type(fidelity).__name__} measures a local fidelity, or one of its own. Only the "
            "global fidelity of Qiskit Machine Learning's ComputeUncompute can be imported."
        )
    check_noiseless(fidelity._sampler)
    shots = shots_of(fidelity._sampler)
    return shots and (fidelity._default_options.get("shots") or shots)


def _called_kernel(function: Callable[..., Any], left: Rows, right: Rows) -> Any:
    """Return the kernel to which `function` hands its tables, without letting that run."""
    answer, calls = np.full((1, 1), 0.3), []

    def note(_: Any, kernel: Any, x_vec: Any, y_vec: Any = None) -> Rows:
        calls.append((kernel, x_vec is left and y_vec is right))
        return answer

    with ExitStack() as stack:
        for cls in (_SAMPLED[0], _SIMULATED[0]):
            stack.enter_context(patched(cls, "evaluate", note))
        if "pennylane" in sys.modules:
            from bulwarq.interop.pennylane.source import QNodes

            stack.enter_context(QNodes().exact())
        result = function(left, right)
    if calls and not (len(calls) == 1 and calls[0][1] and result is answer and answer == 0.3):
        raise UnsupportedError(
            "The kernel's function changes the arguments or the result of a Qiskit kernel's evaluate. Give "
            "evaluate itself as the kernel, and scale the rows in a Pipeline."
        )
    return calls[0][0] if calls else None
