"""A function that computes in JAX around its QNodes, as a source to import. This module does not load JAX."""

import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bulwarq.interop.numpy.arrays import holds_traced
from bulwarq.interop.pennylane.internals import patched_qnode_call
from bulwarq.interop.pennylane.source import QNodes, first_output
from bulwarq.interop.sources import Source
from bulwarq.interop.weights import input_first, mapped, named_tensors
from bulwarq.program.tracer import Tracer


class ExactRuns:
    """Runs the user's code with its QNodes on an exact local simulator, and notes what it used."""

    def __init__(self) -> None:
        self.qnodes, self.used_qnode, self.used_jax = QNodes(), False, False

    def __call__(self, function: Callable[..., Any], *args: Any) -> Any:
        # A compiled function would keep to the device that it was compiled for, which may be remote.
        uncompiled = sys.modules["jax"].disable_jit() if sys.modules.get("jax") else nullcontext()
        with uncompiled, self.qnodes.exact(), patched_qnode_call(self._call_qnode):
            return self._noted(function(*args))

    def _call_qnode(self, call: Any, qnode: Any, *args: Any, **kwargs: Any) -> Any:
        self.used_qnode = True
        self._noted((args, kwargs))
        return self._noted(call(qnode, *args, **kwargs))

    def _noted(self, thing: Any) -> Any:
        self.used_jax = self.used_jax or _holds_jax(thing)
        return thing


def jax_source(function: Any, weights: Mapping[str, Any], rows: Tensor | None) -> Source | None:
    """Describe a function of `weights` and one input, or return None if it does not use JAX."""
    tensors, call, runs = named_tensors(weights), input_first(function, weights), ExactRuns()
    if holds_traced(dict(weights), Tensor):
        return None
    if not (_holds_jax(weights) or type(function).__module__.startswith("jax")):
        arrays = mapped(weights, lambda name, _: tensors[name].numpy(force=True).copy())
        if rows is not None:
            first_output(lambda x: runs(call, x.numpy(force=True).copy(), arrays), rows)
        if not runs.used_jax:
            return None
    import jax.numpy as jnp

    from bulwarq.interop.jax.staging import run_in_torch

    def nested_call(x: Any, values: Mapping[str, Any]) -> Any:
        return call(x, mapped(weights, lambda name, _: values[name]))

    def traced(x: Tensor, tracer: Tracer) -> Any:
        with runs.qnodes.traced(tracer):
            return run_in_torch(nested_call, x, tensors, namespaces([function]))

    def exact(x: Tensor) -> Any:
        values = {name: jnp.array(tensor.numpy(force=True)) for name, tensor in tensors.items()}
        return runs(nested_call, jnp.array(x.numpy(force=True)), values)

    name = getattr(function, "__name__", type(function).__name__)
    dtype = torch.float64 if jnp.result_type(float) == np.float64 else torch.float32
    return Source(name, traced, exact, tensors, dtype=dtype, shots=lambda: runs.qnodes.shots)


def namespaces(functions: Iterable[Any]) -> list[dict[str, Any]]:
    """List the globals of the modules that define these functions."""
    found = [getattr(inspect.unwrap(function), "__globals__", {}) for function in functions]
    return list({id(namespace): namespace for namespace in found}.values())


def _holds_jax(thing: Any) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(thing))
