"""sQUlearn's fidelity kernel, whose encoding circuits are Qiskit's."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from squlearn import Executor
from squlearn.kernel import FidelityKernel
from squlearn.kernel.lowlevel_kernel.kernel_matrix_base import KernelMatrixBase

from bulwarq.errors import UnsupportedError
from bulwarq.interop.qiskit.kernels import fidelity_kernel
from bulwarq.interop.qiskit.network import as_value_error
from bulwarq.interop.sklearn.kernels import Kernel, Rows
from bulwarq.interop.squlearn.circuits import Parameters, check_noiseless_executor, qiskit_circuit


def squlearn_kernel(function: Callable[..., Any], supports: Rows) -> Kernel | None:
    """Describe a kernel's `evaluate`. Return None for other functions."""
    kernel: Any = getattr(function, "__self__", None)
    if not isinstance(kernel, KernelMatrixBase):
        return None
    if type(kernel) is not FidelityKernel or kernel._mit_depol_noise or kernel._regularization:
        raise UnsupportedError(
            f"The kernel is a {type(kernel).__name__}. Of sQUlearn's kernels, only a FidelityKernel "
            "without mitigation or regularization can be imported."
        )
    check_noiseless_executor(kernel._executor)
    encoding = copy.deepcopy(kernel.encoding_circuit)
    local = FidelityKernel(encoding, Executor("qiskit"), initial_parameters=kernel.parameters)
    feature_map = qiskit_circuit(encoding, Parameters("x", supports.shape[1]), kernel.parameters)
    described = fidelity_kernel(feature_map, supports, kernel._executor.shots)
    return replace(described, exact=as_value_error()(lambda rows: local.evaluate(rows, supports)))
