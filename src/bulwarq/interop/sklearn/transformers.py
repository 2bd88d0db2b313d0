"""The `transform` of scikit-learn's fitted transformers, in torch. What is affine there stays affine."""

from collections.abc import Callable
from functools import reduce
from operator import mul
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from bulwarq.errors import UnsupportedError

_NORM_ORDERS = {"l1": 1, "l2": 2, "max": torch.inf}
_SMALLEST_NORM = 10 * np.finfo(np.float64).eps  # a Normalizer leaves shorter rows as they are


def transformed(transformer: Any, x: Tensor) -> Tensor:
    """Return what `transformer.transform` gives for `x`, whose last axis holds the features."""
    if transformer is None or transformer == "passthrough":
        return x
    # By the method and not by the class, since a subclass may do something else.
    owner, _, method = getattr(transformer.transform, "__qualname__", "").partition(".")
    if owner not in _TRANSFORMS or method != "transform" or not is_stock(transformer.transform):
        raise _refusal(transformer, "Bulwarq has no version of it in torch")
    return _TRANSFORMS[owner](transformer, x)


def is_stock(method: Any) -> bool:
    """Say whether this is scikit-learn's own method, which no subclass has replaced."""
    return str(getattr(method, "__module__", "")).startswith("sklearn.")


def _refusal(transformer: Any, cause: str) -> UnsupportedError:
    return UnsupportedError(
        f"The step {type(transformer).__name__} cannot be imported, since {cause}. Apply it to the data "
        "first, and give the model that follows it."
    )


def _constant(array: Any, x: Tensor) -> Tensor:
    return x.new_tensor(np.array(array.toarray() if hasattr(array, "toarray") else array, dtype=float))


def _standardized(x: Tensor, centre: Any, scale: Any) -> Tensor:
    x = x if centre is None else x - _constant(centre, x)
    return x if scale is None else x / _constant(scale, x)


def _min_max(scaler: Any, x: Tensor) -> Tensor:
    x = x * _constant(scaler.scale_, x) + _constant(scaler.min_, x)
    return x.clamp(*map(float, scaler.feature_range)) if scaler.clip else x


def _max_abs(scaler: Any, x: Tensor) -> Tensor:
    x = _standardized(x, None, scaler.scale_)
    return x.clamp(-1.0, 1.0) if getattr(scaler, "clip", False) else x


def _normalized(normalizer: Any, x: Tensor) -> Tensor:
    norm = torch.linalg.vector_norm(x, _NORM_ORDERS[normalizer.norm], -1, keepdim=True)
    return x / torch.where(norm < _SMALLEST_NORM, torch.ones_like(norm), norm)


def _projected(x: Tensor, centre: Any, components: Any) -> Tensor:
    return F.linear(_standardized(x, centre, None), _constant(components, x))


def _principal_components(pca: Any, x: Tensor) -> Tensor:
    spread = np.sqrt(pca.explained_variance_)
    spread = spread.clip(np.finfo(spread.dtype).eps) if pca.whiten else None
    return _standardized(_projected(x, pca.mean_, pca.components_), None, spread)


def _discriminants(lda: Any, x: Tensor) -> Tensor:
    components = lda.scalings_.T[: len(lda.get_feature_names_out())]
    return _projected(x, lda.xbar_ if lda.solver == "svd" else None, components)


def _polynomial(expansion: Any, x: Tensor) -> Tensor:
    monomials = [np.repeat(range(len(powers)), powers).tolist() for powers in expansion.powers_]
    one = torch.ones_like(x[..., 0])
    return torch.stack([reduce(mul, (x[..., i] for i in factors), one) for factors in monomials], -1)


def _imputed(imputer: Any, x: Tensor) -> Tensor:
    """Inputs are finite, so there is nothing to fill. Columns that were empty in fitting are dropped."""
    if imputer.add_indicator or not (
        isinstance(imputer.missing_values, float) and np.isnan(imputer.missing_values)
    ):
        raise _refusal(imputer, "it marks missing values, or takes a number for one")
    return x[..., np.flatnonzero(~np.isnan(imputer.statistics_.astype(float))).tolist()]


def _function(transformer: Any, x: Tensor) -> Tensor:
    if (function := transformer.func) is None:
        return x
    if not isinstance(function, np.ufunc) or transformer.kw_args or not hasattr(torch, function.__name__):
        raise _refusal(transformer, "its function is not one of NumPy's own, such as np.tanh")
    return getattr(torch, function.__name__)(x)  # type: ignore[no-any-return]


def _joined(union: Any, parts: list[tuple[str, Any, Tensor]]) -> Tensor:
    factors = union.transformer_weights or {}
    kept = [(name, step, x) for name, step, x in parts if step != "drop" and x.shape[-1]]
    return torch.cat([transformed(step, x) * float(factors.get(name, 1)) for name, step, x in kept], -1)


def _by_column(transformer: Any, x: Tensor) -> Tensor:
    names = list(getattr(transformer, "feature_names_in_", ()))

    def place(column: Any) -> Any:
        return names.index(column) if isinstance(column, str) else column

    def places(columns: Any) -> Any:
        if isinstance(columns, slice):  # a slice of names includes its end
            stop = place(columns.stop) + 1 if isinstance(columns.stop, str) else columns.stop
            return list(range(x.shape[-1])[place(columns.start) : stop : columns.step])
        return np.arange(x.shape[-1])[[place(column) for column in np.atleast_1d(columns)]].tolist()

    return _joined(
        transformer, [(name, step, x[..., places(c)]) for name, step, c in transformer.transformers_]
    )


# By the class that defines `transform`.
_TRANSFORMS: dict[str, Callable[[Any, Tensor], Tensor]] = {
    "StandardScaler": lambda t, x: _standardized(x, t.mean_ if t.with_mean else None, t.scale_),
    "RobustScaler": lambda t, x: _standardized(x, t.center_, t.scale_),
    "MinMaxScaler": _min_max,
    "MaxAbsScaler": _max_abs,
    "Normalizer": _normalized,
    "_BasePCA": _principal_components,
    "IncrementalPCA": _principal_components,
    "FastICA": lambda t, x: _projected(x, t.mean_ if t.whiten else None, t.components_),
    "LinearDiscriminantAnalysis": _discriminants,
    **dict.fromkeys(
        ["TruncatedSVD", "GaussianRandomProjection", "SparseRandomProjection"],
        lambda t, x: _projected(x, None, t.components_),
    ),
    "SelectorMixin": lambda t, x: x[..., t.get_support(indices=True).tolist()],
    "PolynomialFeatures": _polynomial,
    "SimpleImputer": _imputed,
    "FunctionTransformer": _function,
    "ColumnTransformer": _by_column,
    "FeatureUnion": lambda t, x: _joined(t, [(name, step, x) for name, step in t.transformer_list]),
    "Pipeline": lambda t, x: reduce(lambda x, step: transformed(step[1], x), t.steps, x),
}
