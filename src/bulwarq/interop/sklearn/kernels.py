"""A quantum kernel between an input and fixed support vectors."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bulwarq.errors import UnsupportedError
from bulwarq.interop.examples import flat_output
from bulwarq.interop.recording import import_source
from bulwarq.models.outputs import Outputs
from bulwarq.program.listing import INPUT
from bulwarq.program.tracer import Tracer

Rows = NDArray[Any]

_TOLERANCE = 1e-5
_CHECKED_SUPPORTS = 4


@dataclass(frozen=True)
class Kernel:
    traced: Callable[[Tensor, Tracer], Tensor]  # from [features] to [supports]
    exact: Callable[[Rows], Rows]  # from [B, features] to [B, supports], on the library's exact simulator
    shots: int | None


def callable_kernel(function: Callable[..., Any], fitted: Rows, support: Any) -> Kernel:
    """Describe a function of two tables that calls QNodes, where `support` picks the support vectors.

    It is imported for one pair of rows. That program then runs on all support vectors as one batch.
    """
    if "pennylane" not in sys.modules:
        raise UnsupportedError(
            "This kernel runs no circuit of PennyLane or Qiskit, so there is nothing to import."
        )
    from bulwarq.interop.pennylane.source import QNodes, function_source

    qnodes, supports = QNodes(), torch.tensor(fitted[support])

    def matrix(rows: Rows, columns: Rows) -> Rows:
        with qnodes.exact():
            return np.array(function(rows.copy(), columns.copy()), dtype=float)

    def on_pair(pair: Any) -> Any:
        tables = pair.reshape(2, 1, fitted.shape[1])
        return function(tables[0], tables[1])

    def batched(x: Tensor, tracer: Tracer) -> Tensor:
        pairs = torch.cat([x.expand_as(supports), supports], 1)
        return model.program.evaluate(model.config.result, {INPUT: pairs}, tracer)[:, 0]

    def one_by_one(x: Tensor, tracer: Tracer) -> Tensor:
        return flat_output(source.traced(x, tracer))

    _check_pairwise(matrix, fitted, support)
    examples = torch.tensor(fitted.take(range(8), 0, mode="wrap")).reshape(4, -1)
    source = replace(
        function_source(on_pair, {}, examples, for_numpy=True), dtype=torch.float64, outputs=Outputs("score")
    )
    try:
        model, traced = import_source(source, examples), batched
    except UnsupportedError:  # the gates may depend on the support vector, as when amplitudes are unloaded
        source = function_source(
            lambda row: function(row[None], fitted[support]), {}, supports, for_numpy=True
        )
        traced = one_by_one
    return Kernel(traced, lambda rows: matrix(rows, fitted[support]), qnodes.shots)


def _check_pairwise(matrix: Callable[[Rows, Rows], Rows], fitted: Rows, support: Any) -> None:
    """An SVM passes whole tables, so a kernel that takes statistics of them is another one for a pair."""
    rows, columns = fitted[[0, -1]], support[:_CHECKED_SUPPORTS]
    by_pair = [[matrix(row[None], fitted[[column]]).item() for column in columns] for row in rows]
    if not np.allclose(matrix(rows, fitted)[:, columns], by_pair, rtol=0, atol=_TOLERANCE):
        raise UnsupportedError(
            "This kernel's value for two rows depends on the other rows that it is given, or is random. "
            "Store any statistics of the training rows as constants."
        )
