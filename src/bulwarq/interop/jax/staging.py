"""Recording the user's JAX code as a jaxpr, in which each QNode and each transformer is one step."""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from traceback import walk_tb
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pennylane as qml
import torch
from torch import Tensor

from bulwarq.errors import UnsupportedError
from bulwarq.interop.jax.interpreter import in_torch, replay
from bulwarq.interop.patches import swapped
from bulwarq.interop.pennylane.internals import patched_qnode_call, patched_state_preparation


def run_in_torch(
    function: Callable[[Any, dict[str, Any]], Any],
    x: Tensor,
    weights: Mapping[str, Tensor],
    namespaces: Sequence[dict[str, Any]],
) -> list[Any]:
    """Return the arrays in `function(x, weights)` as tensors. Its QNodes are called again with tensors.

    `namespaces` are the globals of the user's code, where NumPy then takes JAX's traced arrays too.
    """
    tensors = [x, *weights.values()]
    # Without jit, no cached program hides a QNode or keeps our steps, and scan is a loop in Python.
    # `cond` and `checkpoint` cache even so, and the precision keeps their entries apart from the check's.
    with ExitStack() as stack, jax.disable_jit(), jax.default_matmul_precision("highest"):
        stack.enter_context(patched_qnode_call(_staged_qnode))
        stack.enter_context(patched_state_preparation(_padded_state))
        for namespace in namespaces:
            modules = {name: value for name, value in namespace.items() if value is np or value is qml.numpy}
            stack.enter_context(swapped(namespace, {name: _Either(m, jnp) for name, m in modules.items()}))
        try:
            program = jax.make_jaxpr(lambda x, *values: function(x, dict(zip(weights, values, strict=True))))(
                *(jax.ShapeDtypeStruct(tensor.shape, jnp.result_type(float)) for tensor in tensors)
            )
        except jax.errors.JAXTypeError as error:  # its own text would blame the lambda above
            own = [
                (f, n) for f, n in walk_tb(error.__traceback__) if any(f.f_globals is g for g in namespaces)
            ]
            place = f" at {own[-1][0].f_code.co_filename}, line {own[-1][1]}" if own else ""
            raise UnsupportedError(
                f"Cannot import this model{place}. It takes a value that comes from the input or the weights "
                f"out of JAX ({type(error).__name__}). Compute there with jax.numpy, as under jax.jit."
            ) from error
    return replay(program, [tensor.double() for tensor in tensors])


def staged(function: Callable[[Tensor], Tensor], x: Any) -> Any:
    """Apply a function of one tensor to an array that JAX is tracing."""
    shape = function(torch.ones(np.shape(x), dtype=torch.float64)).shape
    return in_torch(lambda x: [function(torch.as_tensor(x).double())], [shape], jnp.asarray(x))[0]


def _staged_qnode(_: Any, qnode: Any, *args: Any, **kwargs: Any) -> Any:
    returned = None

    def noting_layout(*args: Any, **kwargs: Any) -> Any:
        nonlocal returned
        returned = qnode.func(*args, **kwargs)
        return returned

    tape = _with_function(qnode, noting_layout).construct(args, kwargs)
    parameters = tape.get_parameters(trainable_only=False)
    places = [place for place, parameter in enumerate(parameters) if isinstance(parameter, jax.Array)]
    batch = () if tape.batch_size is None else (tape.batch_size,)
    n_wires = len(qnode.device.wires or tape.wires)
    shapes = [(*batch, *measurement.shape(None, n_wires)) for measurement in tape.measurements]

    def run(*values: Any) -> list[Tensor]:
        bound = tape.bind_new_parameters(values, places)

        def circuit() -> list[Any]:
            return [qml.apply(step) for step in bound][len(bound.operations) :]

        results = jax.tree.leaves(_with_function(qnode, circuit)())
        if [result.shape for result in results] != shapes:
            raise UnsupportedError(
                "Cannot import this model. A transform on its QNode changes the shape of the results."
            )
        return [result.double() for result in results]

    layout = jax.tree.structure(returned, lambda part: isinstance(part, qml.measurements.MeasurementProcess))
    return layout.unflatten(in_torch(run, shapes, *(parameters[place] for place in places)))


def _with_function(qnode: Any, function: Callable[..., Any]) -> Any:
    """Return a QNode with the same device and transforms."""
    other = copy.copy(qnode)
    other.func = function
    return other


def _padded_state(original: Any, state: Any, wires: Any, pad_with: Any, *args: Any, **kwargs: Any) -> Any:
    """Leave the division by the norm to our backends, so that the amplitudes stay affine for proofs."""
    if not _is_traced(state):
        return original(state, wires, pad_with, *args, **kwargs)
    state = jnp.asarray(state)
    missing = 2 ** len(qml.wires.Wires(wires)) - state.shape[-1]
    return jnp.concatenate([state, jnp.full((*state.shape[:-1], missing), pad_with or 0, state.dtype)], -1)


def _is_traced(thing: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(thing))


class _Either:
    """NumPy or a part of it, which turns to its twin in `jax.numpy` when it is given a traced array."""

    def __init__(self, original: Any, twin: Any) -> None:
        self._original, self._twin = original, twin

    def __getattr__(self, name: str) -> Any:
        part = getattr(self._original, name)
        acts = callable(part) or isinstance(part, ModuleType) or name in ("c_", "r_")
        if not acts or isinstance(part, type) or not hasattr(self._twin, name):
            return part
        return _Either(part, getattr(self._twin, name))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return (self._twin if _is_traced((args, kwargs)) else self._original)(*args, **kwargs)

    def __getitem__(self, key: Any) -> Any:
        return (self._twin if _is_traced(key) else self._original)[key]
