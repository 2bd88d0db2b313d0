"""scikit-learn's pipelines and searches, around any estimator that can be imported."""

import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bulwarq.errors import InputError
from bulwarq.interop.comparison import check_stock_predict
from bulwarq.interop.sklearn.transformers import transformed
from bulwarq.interop.sources import Source


def pipeline_source(estimator: Any, source_of: Callable[[Any], Source]) -> Source:
    """Describe a `Pipeline` or a search. The weights are the last step's, and the other steps stay fixed."""
    name = type(estimator).__name__
    check_stock_predict(estimator)
    if not hasattr(estimator, "steps"):
        if not hasattr(estimator, "best_estimator_"):
            raise InputError(f"This {name} is not fitted. Call its fit first, with refit=True.")
        return source_of(estimator.best_estimator_)
    *steps, last = (step for _, step in estimator.steps)
    source = source_of(last)
    if not (steps := [step for step in steps if step not in (None, "passthrough")]):
        return source

    def in_torch(x: Tensor) -> Tensor:
        for step in steps:
            x = transformed(step, x)
        return x.to(source.dtype or x.dtype)

    def in_sklearn(rows: NDArray[Any]) -> NDArray[Any]:
        for step in steps:
            rows = np.array(step.transform(_as_fitted(step, rows)), dtype=float)
        return rows

    def exact(x: Tensor) -> Any:
        ours = in_torch(x)  # an unknown step is refused before it runs, since it might reach a device
        rows = in_sklearn(torch.atleast_2d(x).cpu().numpy().copy())
        return source.exact(ours.new_tensor(rows if x.ndim > 1 else rows[0]))

    rule = source.rule
    return replace(
        source,
        traced=lambda x, tracer: source.traced(in_torch(x), tracer),
        exact=exact,
        dtype=torch.float64,
        n_inputs=getattr(steps[0], "n_features_in_", None),
        feature_names=tuple(getattr(steps[0], "feature_names_in_", ())),
        rule=rule and replace(rule, predict=lambda rows: rule.predict(in_sklearn(rows))),
    )


def _as_fitted(step: Any, rows: NDArray[Any]) -> Any:
    """Give a table to a step that was fitted to one, since it may pick its columns by name."""
    names, pandas = getattr(step, "feature_names_in_", None), sys.modules.get("pandas")
    return rows if names is None or pandas is None else pandas.DataFrame(rows, columns=names)
