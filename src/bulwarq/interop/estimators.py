"""An estimator in the style of scikit-learn that calls QNodes in its own code, as a source to import."""

import copy
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from bulwarq.errors import InputError, UnsupportedError
from bulwarq.interop.numpy.arrays import holds_traced, tensor_of, wrapped
from bulwarq.interop.numpy.tracing import run_numpy
from bulwarq.interop.patches import swapped
from bulwarq.interop.sklearn.transformers import is_stock, transformed
from bulwarq.interop.sources import DecisionRule, Source
from bulwarq.interop.weights import mapped, named_tensors, store
from bulwarq.models.outputs import LOGITS, PROBABILITIES, Outputs
from bulwarq.program.tracer import Tracer

# Other fitted arrays, such as a mean or a history of losses, are not for training.
_WEIGHT_NAMES = re.compile(r"param|weight|bias|theta|coef|intercept|^_?(angles|[wWb]\d*)_?$")
_ROUNDS, _POINTS = 4, 8  # which find a boundary to within 1/2400 of the way between two rows
_TIE = 1e-4
# Stand-ins for scikit-learn's checks of the input, which would read the values that are being traced.
_CHECKS: dict[str, Callable[..., Any]] = {
    "check_array": lambda array, *_, **__: array,
    "validate_data": lambda _, X, *__, **___: X,  # noqa: N803
}


def estimator_source(estimator: Any) -> Source:
    """Describe an estimator by its `decision_function`, or else by its `predict_proba`."""
    kind = type(estimator).__name__
    classes = _classes(estimator)
    method = next((m for m in ("decision_function", "predict_proba") if hasattr(estimator, m)), None)
    if method is None:
        raise UnsupportedError(f"This {kind} has no decision_function or predict_proba to import.")
    classical = UnsupportedError(f"This {kind} runs no circuit of PennyLane, so there is nothing to import.")
    if "pennylane" not in sys.modules:
        raise classical
    from bulwarq.interop.jax.source import ExactRuns, namespaces

    runs, held = ExactRuns(), _weight_attributes(estimator)
    arrays = _real_arrays(held)
    tensors = named_tensors(arrays)
    methods = [value for cls in type(estimator).__mro__ for value in vars(cls).values()]
    own_code = namespaces(method for method in methods if not is_stock(method))

    def exactly(name: str, x: NDArray[Any]) -> Any:
        with _restored(estimator):
            output = runs(getattr(estimator, name), x)
        if not runs.used_qnode:
            raise classical
        return output

    def scores(apply: Callable[..., Any], x: Any, values: Mapping[str, Any]) -> Any:
        # Not on a copy, since the functions that it built when it was fitted hold the original as `self`.
        with _restored(estimator) as attributes, ExitStack() as stack:
            attributes.update(_transformer_twins(attributes, apply), **mapped(held, values.get))
            for namespace in own_code:
                checks = {name: check for name, check in _CHECKS.items() if is_stock(namespace.get(name))}
                stack.enter_context(swapped(namespace, checks))
            return getattr(estimator, method)(x)

    def traced(x: Tensor, tracer: Tracer) -> Any:
        if holds_traced(held, Tensor) or holds_traced(vars(estimator), nn.Module):
            raise UnsupportedError(
                f"This {kind} moves its rows between NumPy and torch, which cannot be followed. Import the "
                "torch module or function inside it."
            )
        with runs.qnodes.traced(tracer):
            if not runs.used_jax:  # `exact` has run by now
                copies = {name: tensor.clone() for name, tensor in tensors.items()}
                return run_numpy(partial(scores, _on_traced_array), x.clone(), copies)
            from bulwarq.interop.jax.staging import run_in_torch, staged

            return run_in_torch(partial(scores, staged), x, tensors, own_code)

    def verdicts(rows: NDArray[Any]) -> NDArray[Any]:
        labels = np.ravel(exactly("predict", rows.copy()))
        return np.array([classes.index(label) for label in labels.tolist()])

    def predict(rows: NDArray[Any]) -> NDArray[Any]:
        places = verdicts(rows)
        _, firsts = np.unique(places, return_index=True)
        for ends in pairwise(rows[firsts]):
            with suppress(ValueError):  # a row between two others may lie outside its domain
                if not _keeps_to_scores(verdicts, partial(exactly, method), *ends):
                    break
        else:
            return places
        raise UnsupportedError(
            f"This {kind}'s {method} gives another class than the model's own predict near the boundary, as "
            "with a tuned threshold, so an import would not be your classifier."
        )

    def write_back(new: Mapping[str, Tensor]) -> None:
        store(held, new)
        vars(estimator).update(held)
        if jax := sys.modules.get("jax"):
            jax.clear_caches()  # a compiled function that reads the weights from `self` has kept the old ones

    single = any("float32" in str(getattr(array, "dtype", "")) for array in arrays.values())
    columns = [getattr(part, "feature_names_in_", ()) for part in (estimator, *vars(estimator).values())]
    decision = Outputs("score") if len(classes) == 2 else LOGITS
    return Source(
        kind,
        traced,
        exact=lambda x: exactly(method, x.numpy(force=True).copy()),
        weights=tensors,
        write_back=write_back,
        dtype=torch.float32 if single else torch.float64,
        outputs=PROBABILITIES if method == "predict_proba" else decision,
        rule=DecisionRule(classes, predict),
        shots=lambda: runs.qnodes.shots,
        feature_names=max(map(tuple, columns), key=len),  # often only its scaler has noted them
    )


def _keeps_to_scores(
    verdicts: Callable[[Any], Any], scores: Callable[[Any], Any], first: NDArray[Any], last: NDArray[Any]
) -> bool:
    """Close in on the boundary between two rows, where few clean rows lie, but attacks and proofs end."""
    for _ in range(_ROUNDS):
        rows = np.linspace(first, last, _POINTS, dtype=first.dtype)
        places, values = verdicts(rows), np.array(scores(rows.copy()), float).reshape(_POINTS, -1)
        values = np.pad(values, [(0, 0), (int(values.shape[1] == 1), 0)])
        if (values.max(1) - values[range(_POINTS), places] > _TIE).any():
            return False
        crossing = np.argmax(places != places[0])
        first, last = rows[crossing - 1], rows[crossing]
    return True


def _classes(estimator: Any) -> list[Any]:
    kind, attributes = type(estimator).__name__, getattr(estimator, "__dict__", {})
    classes = getattr(estimator, "classes_", None)
    if classes is not None and attributes and all(np.ndim(label) == 0 for label in classes):
        return np.asarray(classes).tolist()  # type: ignore[no-any-return]
    # Only scikit-learn's own base class promises the underscore, and some estimators set such names to None.
    fitted = any(name.endswith("_") and value is not None for name, value in attributes.items())
    if hasattr(estimator, "get_params") and not fitted:
        raise InputError(f"This {kind} is not fitted. Call its fit method first.")
    raise UnsupportedError(f"This {kind} has no list classes_ to say which label each output stands for.")


def _weight_attributes(estimator: Any) -> dict[str, Any]:
    """Return the attributes that hold weights. What the constructor was given is a setting."""
    settings = estimator.get_params(deep=False) if hasattr(estimator, "get_params") else {}
    return {
        name: value
        for name, value in vars(estimator).items()
        if _WEIGHT_NAMES.search(name) and name not in settings and _real_arrays({name: value})
    }


def _real_arrays(nest: Mapping[str, Any]) -> dict[str, Any]:
    """Name each array of real numbers. Counts, keys and settings may lie among them."""
    leaves: dict[str, Any] = {}
    mapped(nest, leaves.setdefault)
    return {
        name: leaf
        for name, leaf in leaves.items()
        if "float" in str(getattr(np.array(leaf) if isinstance(leaf, float | list) else leaf, "dtype", ""))
    }


def _transformer_twins(attributes: Mapping[str, Any], apply: Callable[..., Any]) -> dict[str, Any]:
    """Copy scikit-learn's transformers, with `apply(torch_function, x)` as their `transform`."""
    twins = {}
    for name, value in attributes.items():
        if is_stock(getattr(value, "transform", None)):
            twins[name] = copy.copy(value)
            twins[name].transform = partial(apply, partial(transformed, value))
    return twins


def _on_traced_array(function: Callable[[Tensor], Tensor], x: Any) -> Any:
    return wrapped(function(tensor_of(x)))


@contextmanager
def _restored(estimator: Any) -> Iterator[dict[str, Any]]:
    """Undo whatever the block assigns to the estimator's attributes."""
    attributes, before = vars(estimator), dict(vars(estimator))
    try:
        yield attributes
    finally:
        attributes.update(before)
        for name in attributes.keys() - before.keys():
            del attributes[name]
