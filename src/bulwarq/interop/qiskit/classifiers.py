"""Qiskit's `VQC` and `NeuralNetworkClassifier`, as sources to import."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bulwarq.errors import InputError, UnsupportedError
from bulwarq.interop.comparison import check_stock_predict
from bulwarq.interop.qiskit.network import one_row
from bulwarq.interop.qiskit.qnn import read_qnn
from bulwarq.interop.sources import DecisionRule, Source
from bulwarq.models.outputs import LOGITS, Outputs


def classifier_source(estimator: Any) -> Source:
    """Describe a fitted classifier. It takes the sign of a lone output, and otherwise the largest."""
    name, network = type(estimator).__name__, estimator.neural_network
    if estimator._fit_result is None:
        raise InputError(f"This {name} is not fitted, so it has no weights. Call its fit first.")
    check_stock_predict(estimator)
    qnn, (n_outputs,) = read_qnn(network), network.output_shape
    weights = torch.tensor(estimator.weights, dtype=torch.float64).flatten()
    labels = _encoded_labels(estimator._target_encoder)
    classes = labels or ([-1, 1] if n_outputs == 1 else list(range(n_outputs)))
    if len(classes) != max(2, n_outputs):
        raise UnsupportedError(
            f"This {name} has {n_outputs} outputs for {len(classes)} labels, so its predict has no label for "
            "some answers. Give its network one output per class."
        )
    if qnn.pools_rows:
        raise UnsupportedError(
            f"This {name}'s circuit has no classical register named 'meas', so its SamplerQNN pools the "
            "counts of a batch, and predict gives every row one class. Rename the register, and fit again."
        )

    def predict(rows: NDArray[Any]) -> NDArray[Any]:
        local = copy.copy(estimator)
        local._neural_network = qnn.local_copy()
        rows = qnn.network.rows_for_qiskit(torch.tensor(rows).flatten(1))
        verdicts = np.reshape(local.predict(rows), (len(rows), -1))
        if labels:
            return np.array([labels.index(verdict) for verdict in verdicts[:, 0]])
        if n_outputs == 1:
            return (verdicts[:, 0] > 0).astype(int)
        return verdicts.argmax(1) if verdicts.shape[1] > 1 else verdicts[:, 0]

    def write_back(new: Mapping[str, Tensor]) -> None:
        # Both are replaced, since the old array may also be the user's initial point.
        estimator._fit_result = copy.copy(estimator._fit_result)
        estimator._fit_result.x = np.array(new["weights"].tolist())

    return Source(
        name,
        traced=lambda x, tracer: qnn.run(one_row(x, network.num_inputs), weights, tracer),
        exact=lambda x: qnn.run_exactly(one_row(x, network.num_inputs), weights),
        weights={"weights": weights},
        write_back=write_back,
        dtype=torch.float64,
        n_inputs=network.num_inputs,
        outputs=Outputs("score") if n_outputs == 1 else qnn.outputs or LOGITS,
        rule=DecisionRule(classes, predict),
        shots=lambda: qnn.shots,
    )


def _encoded_labels(encoder: Any) -> list[object]:
    """Return the labels that `predict` turns its answers into. There are none if `fit` encoded nothing."""
    return list(
        encoder.categories_[0] if hasattr(encoder, "categories_") else getattr(encoder, "classes_", ())
    )
