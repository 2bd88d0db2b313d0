"""Support vector machines with a quantum kernel. Their weights are the dual coefficients and intercepts.

With two classes the scores are 0 and the decision function, and with more they are the margins of the vote.
"""

import copy
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from itertools import combinations
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from bulwarq.errors import InputError, UnsupportedError
from bulwarq.interop.comparison import check_stock_predict
from bulwarq.interop.sklearn.kernels import Kernel, Rows, callable_kernel
from bulwarq.interop.sklearn.votes import vote_margins
from bulwarq.interop.sources import DecisionRule, Source
from bulwarq.interop.weights import named_tensors
from bulwarq.models.outputs import LOGITS, SIGNED_SCORE
from bulwarq.program.tracer import Tracer


def svm_source(estimator: Any) -> Source:
    """Describe an `SVC`, a `NuSVC` or one of their subclasses, or Qiskit's `PegasosQSVC`."""
    name, is_pegasos = type(estimator).__name__, hasattr(estimator, "num_steps")
    if getattr(estimator, "_alphas" if is_pegasos else "support_", None) is None:
        raise InputError(f"This {name} is not fitted. Call its fit first.")
    check_stock_predict(estimator)
    if is_pegasos:
        function = "precomputed" if estimator.precomputed else estimator.quantum_kernel.evaluate
    else:
        function = estimator.kernel
    if function == "precomputed":
        raise UnsupportedError(
            f"This {name} takes a precomputed kernel matrix, so it holds no circuit and no features. "
            "Fit it with the kernel's function, as in SVC(kernel=quantum_kernel.evaluate)."
        )
    if not callable(function):
        raise UnsupportedError(f"This {name} has the classical kernel {function!r}, so it runs no circuit.")
    return (_pegasos_source if is_pegasos else _libsvm_source)(estimator, function)


def _libsvm_source(svm: Any, function: Any) -> Source:
    # With a callable kernel, scikit-learn leaves support_vectors_ empty and keeps the rows privately.
    fitted, n_classes = np.array(svm._BaseLibSVM__Xfit, dtype=float), len(svm.classes_)
    kernel = _kernel(function, fitted, svm.support_)
    support_matrix = _remembered(kernel)
    weights = named_tensors({"dual_coef_": svm.dual_coef_, "intercept_": svm.intercept_})

    def full_matrix(rows: Rows, _: Any) -> Rows:
        matrix = np.zeros((len(rows), len(fitted)))  # libsvm reads only the support vectors' columns
        matrix[:, svm.support_] = support_matrix(rows)
        return matrix

    local, pairwise = copy.copy(svm), copy.copy(svm)
    local.kernel = pairwise.kernel = full_matrix
    pairwise.decision_function_shape = "ovo"

    def scores(decisions: Tensor) -> Tensor:
        if n_classes == 2:
            return SIGNED_SCORE.scores(decisions)
        return vote_margins(decisions, n_classes, break_ties=svm.break_ties)

    def traced(x: Tensor, tracer: Tracer) -> Tensor:
        coefficients = _by_pair(weights["dual_coef_"], svm.n_support_)
        return scores(F.linear(kernel.traced(x.flatten(), tracer)[None], coefficients, weights["intercept_"]))

    def exact(x: Tensor) -> Tensor:
        rows = _rows(x, fitted.shape[1])
        return scores(x.new_tensor(pairwise.decision_function(rows)).reshape(len(rows), -1))

    def write_back(new: Mapping[str, Tensor]) -> None:
        sign = -1 if n_classes == 2 else 1  # libsvm reads private copies, in which two classes trade places
        for name in weights:
            values = np.array(new[name].cpu().double().numpy(), order="C")
            setattr(svm, name, values)
            setattr(svm, f"_{name}", sign * values)

    return _source(svm, local, svm.classes_, kernel, fitted[svm.support_], traced, exact, weights, write_back)


def _by_pair(coefficients: Tensor, n_supports: Rows) -> Tensor:
    """Lay libsvm's [classes - 1, supports] out as [pairs, supports], with zeros for the other classes."""
    owners = np.repeat(range(len(n_supports)), n_supports)
    first, second = np.array(list(combinations(range(len(n_supports)), 2))).T[..., None]
    rows = np.where(owners == first, second - 1, np.where(owners == second, first, len(coefficients)))
    return F.pad(coefficients, (0, 0, 0, 1)).gather(0, torch.tensor(rows))


def _pegasos_source(svm: Any, function: Any) -> Source:
    # Qiskit offers no public way to what a PegasosQSVC has learned.
    fitted, support = np.array(svm._x_train, dtype=float), list(svm._alphas)
    kernel = _kernel(function, fitted, support)
    support_matrix = _remembered(kernel)
    weights = named_tensors({"alphas": list(svm._alphas.values())})
    signs = torch.tensor([svm._label_map[label] for label in svm._y_train[support]], dtype=torch.float64)
    local = copy.copy(svm)
    local._quantum_kernel = SimpleNamespace(evaluate=lambda row, _: support_matrix(row[None]))

    def traced(x: Tensor, tracer: Tracer) -> Tensor:
        values = kernel.traced(x.flatten(), tracer) + svm._kernel_offset
        return SIGNED_SCORE.scores(F.linear(values[None], (signs * weights["alphas"])[None]))

    def exact(x: Tensor) -> Tensor:
        return SIGNED_SCORE.scores(x.new_tensor(local.decision_function(_rows(x, fitted.shape[1]))))

    def write_back(new: Mapping[str, Tensor]) -> None:
        svm._alphas = dict(zip(support, new["alphas"].tolist(), strict=True))

    classes = [svm._label_neg, svm._label_pos]
    return _source(svm, local, classes, kernel, fitted[support], traced, exact, weights, write_back)


def _source(svm: Any, local: Any, classes: Any, kernel: Kernel, supports: Rows, *parts: Any) -> Source:
    labels = list(classes)

    def predict(rows: Rows) -> Rows:
        return np.array([labels.index(label) for label in local.predict(rows)])

    return replace(
        Source(type(svm).__name__, *parts),
        dtype=torch.float64,
        feature_names=tuple(getattr(getattr(svm, "_BaseLibSVM__Xfit", None), "columns", ())),
        n_inputs=supports.shape[1],
        support_checksum=float(supports.ravel() @ np.cos(np.arange(supports.size))),
        outputs=LOGITS,
        rule=DecisionRule(labels, predict),
        shots=lambda: kernel.shots,
    )


def _kernel(function: Any, fitted: Rows, support: Any) -> Kernel:
    if fitted.ndim != 2:
        raise UnsupportedError(
            f"The model was fitted to an array of shape {fitted.shape}, and not to a table."
        )
    if "squlearn" in sys.modules:
        from bulwarq.interop.squlearn.kernels import squlearn_kernel

        if kernel := squlearn_kernel(function, fitted[support]):
            return kernel
    if "qiskit_machine_learning" in sys.modules:
        from bulwarq.interop.qiskit.kernels import qiskit_kernel

        if kernel := qiskit_kernel(function, fitted[support]):
            return kernel
    return callable_kernel(function, fitted, support)


def _remembered(kernel: Kernel) -> Callable[[Rows], Rows]:
    """The checks come back to the same rows, and each costs the source one circuit per support vector."""
    of_row = cache(lambda row: kernel.exact(np.array([row]))[0])
    return lambda rows: np.array([of_row(tuple(row)) for row in rows])


def _rows(x: Tensor, n_features: int) -> Rows:
    if x.ndim != 2 or x.shape[1] != n_features:
        raise ValueError(f"The model was fitted to rows of {n_features} features")
    return x.cpu().numpy()
