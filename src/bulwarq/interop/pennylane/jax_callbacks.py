"""A tape's results as a JAX function that `grad`, `jit` and `vmap` can transform in any order.

PennyLane has such a bridge too, but it does not serve a device that has only vector-Jacobian products.
Under `jit` it asks for whole Jacobians, and under `vmap` a device cannot tell which axes were mapped.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np


def traceable_results(tape: Any, run: Callable[[Any], Any], vjp: Callable[[Any, Any], Any]) -> Any:
    """Return `run(tape)`, with the gradient `vjp(tape, cotangents)`. Both see only NumPy arrays."""
    parameters = tape.get_parameters(trainable_only=False)
    traced = [i for i, parameter in enumerate(parameters) if isinstance(parameter, jax.core.Tracer)]
    of_jax = {i: parameter for i, parameter in enumerate(parameters) if isinstance(parameter, jax.Array)}
    fixed = {i: np.asarray(parameter) for i, parameter in of_jax.items() if i not in traced}

    def bound(values: Any) -> Any:
        arrays = fixed | dict(zip(traced, values, strict=True))
        copy = tape.bind_new_parameters([arrays[i] for i in of_jax], list(of_jax))
        copy.trainable_params = traced
        return copy

    if not traced:
        return jax.tree.map(jax.numpy.asarray, run(bound([])))
    values = tuple(parameters[i] * 1.0 for i in traced)  # integers cannot take a gradient
    like_values = tuple(jax.ShapeDtypeStruct(value.shape, value.dtype) for value in values)
    # PennyLane broadcasts along one axis only, and never over the coefficients of an observable.
    broadcasts = tape.batch_size is None and traced[-1] < sum(len(op.data) for op in tape.operations)

    def forward(values: Any) -> Any:
        return _call_back(lambda values: run(bound(values)), _like_results(tape), broadcasts, values)

    def backward(values: Any, cotangents: Any) -> Any:
        return (_call_back(lambda x, dy: vjp(bound(x), dy), like_values, broadcasts, values, cotangents),)

    function = jax.custom_vjp(forward)
    function.defvjp(lambda values: (forward(values), values), backward)
    return function(values)


def _like_results(tape: Any) -> Any:
    batch = () if tape.batch_size is None else (tape.batch_size,)
    results = tuple(
        jax.ShapeDtypeStruct(
            (*batch, *measurement.shape(None, len(tape.wires))),
            jax.dtypes.canonicalize_dtype(measurement.numeric_type),
        )
        for measurement in tape.measurements
    )
    return results[0] if len(results) == 1 else results


def _call_back(function: Callable[..., Any], like: Any, broadcasts: bool, *arguments: Any) -> Any:
    """Call a NumPy function from JAX. Under `vmap` it gets all rows at once if it `broadcasts`."""
    n_own_axes = jax.tree.leaves(arguments)[0].ndim

    def on_host(*arrays: Any) -> Any:
        # Each vmap, and the one with which `jacobian` stacks cotangents, puts an axis before every array.
        first = jax.tree.leaves(arrays)[0]
        mapped = first.shape[: first.ndim - n_own_axes]
        n_rows = math.prod(mapped)
        rows = jax.tree.map(lambda a: np.array(a).reshape(n_rows, *a.shape[len(mapped) :]), arrays)
        if broadcasts and mapped:
            results = function(*rows)
        else:
            each = [function(*jax.tree.map(lambda a, row=row: a[row], rows)) for row in range(n_rows)]
            results = jax.tree.map(lambda *parts: np.stack(parts), *each)
        return jax.tree.map(lambda a, b: np.asarray(a, b.dtype).reshape(mapped + b.shape), results, like)

    return jax.pure_callback(on_host, like, *arguments, vmap_method="broadcast_all")
