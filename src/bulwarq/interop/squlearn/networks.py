"""sQUlearn's `QNNClassifier`, as a source to import."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bulwarq.errors import InputError, UnsupportedError
from bulwarq.interop.comparison import check_stock_predict
from bulwarq.interop.qiskit.network import Network, as_value_error, evaluated, one_row
from bulwarq.interop.sources import DecisionRule, Source
from bulwarq.interop.squlearn.circuits import (
    Parameters,
    check_noiseless_executor,
    qiskit_circuit,
    qiskit_operator,
)
from bulwarq.models.outputs import LOGITS, Outputs
from bulwarq.program.tracer import Tracer

_EXACT_EXECUTORS = {"qiskit": "statevector_simulator", "pennylane": "pennylane", "qulacs": "qulacs"}


def network_source(estimator: Any) -> Source:
    """Describe a fitted classifier by its expectation values, before its sigmoid or softmax."""
    _check_classifier(estimator)
    check_stock_predict(estimator)
    n_inputs, classes = len(estimator._qnn.features), list(estimator._label_binarizer.classes_)
    local, executor = _local_copy(estimator, n_inputs), estimator.executor
    param, param_op = (torch.tensor(array, dtype=torch.float64) for array in (local.param, local.param_op))
    weights = {"param": param, "param_op": param_op} if estimator.opt_param_op else {"param": param}

    features, angles = Parameters("x", n_inputs), Parameters("p", len(param))
    factors = Parameters("c", len(param_op))
    operators = local.operator if isinstance(local.operator, list) else [local.operator]
    strings, coefficients, outputs, offset = [], [], [], 0
    for output, operator in enumerate(operators):
        terms = qiskit_operator(operator, factors[offset : offset + operator.num_parameters])
        strings += [label[::-1] for label in terms.paulis.to_labels()]
        coefficients += list(terms.coeffs)
        outputs += [output] * len(terms)
        offset += operator.num_parameters
    distinct = list(dict.fromkeys(strings))
    names = [parameter.name for parameter in (*features, *angles)]
    network = Network(qiskit_circuit(local.encoding_circuit, features, angles), names, distinct)

    def traced(x: Tensor, tracer: Tracer) -> Tensor:
        check_noiseless_executor(executor)
        row = one_row(x, n_inputs)
        measured = network.run(row, param, tracer)[:, [distinct.index(string) for string in strings]]
        values = dict(zip((factor.name for factor in factors), param_op, strict=True))
        sums = torch.eye(len(operators), dtype=x.dtype)[outputs]
        return (measured * evaluated(coefficients, values, row)) @ sums

    def exact(x: Tensor) -> Any:
        row = network.rows_for_qiskit(one_row(x, n_inputs))
        with as_value_error(), np.errstate(invalid="ignore"):  # for trial inputs outside -1 to 1
            return np.array(local._qnn._evaluate(row, local.param, local.param_op, "f")["f"], dtype=float)

    def predict(rows: NDArray[Any]) -> NDArray[Any]:
        verdicts = np.reshape(local.predict(rows.reshape(len(rows), -1)), (len(rows), -1))
        if verdicts.shape[1] > 1:
            return np.asarray(verdicts.argmax(1))
        return np.array([classes.index(verdict) for verdict in verdicts[:, 0]])

    def write_back(new: Mapping[str, Tensor]) -> None:
        for name in weights:
            setattr(estimator, f"_{name}", np.array(new[name].tolist()))

    return Source(
        type(estimator).__name__,
        traced=traced,
        exact=exact,
        weights=weights,
        write_back=write_back,
        dtype=torch.float64,
        n_inputs=n_inputs,
        outputs=Outputs("score") if len(operators) == 1 else LOGITS,
        rule=DecisionRule(classes, predict),
        shots=lambda: executor.shots,
    )


def _check_classifier(estimator: Any) -> None:
    name, binarizer = type(estimator).__name__, estimator._label_binarizer
    if binarizer is None or not estimator._is_fitted:
        raise InputError(f"This {name} is not fitted, so it has no classes. Call its fit first.")
    if estimator._qnn is None:
        raise InputError(f"This {name} has not built its circuit since it was loaded. Call its predict once.")
    if not hasattr(estimator, "_post_processing"):
        raise UnsupportedError(f"This {name} is from an older sQUlearn, which picks classes by another rule.")
    if binarizer.y_type_ == "multilabel-indicator" and len(binarizer.classes_) > 2:
        raise UnsupportedError(
            f"This {name} was fitted to a column per class, so its predict gives no class where none has a "
            "probability above 0.5. Fit it to one label per row."
        )


def _local_copy(estimator: Any, n_inputs: int) -> Any:
    """Return the classifier on the exact simulator of its own framework."""
    local = object.__new__(type(estimator))  # copy.copy fails on one that has no progress bar
    vars(local).update(vars(estimator))
    local.encoding_circuit, local.operator = copy.deepcopy((estimator.encoding_circuit, estimator.operator))
    local.executor = type(estimator.executor)(_EXACT_EXECUTORS[estimator.executor.quantum_framework])
    local.shot_control, local.primitive, local._is_lowlevel_qnn_initialized = None, None, False
    local._initialize_lowlevel_qnn(n_inputs)
    return local
