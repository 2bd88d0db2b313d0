"""Replaying a jaxpr in torch.

A value is a tensor if it comes from the input, the weights or a circuit. Any other is a constant, which
JAX computes itself. Tensors of real numbers are float64, whatever precision the jaxpr was recorded in.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.extend.core import Jaxpr, Literal, Primitive
from jax.interpreters import batching
from torch import Tensor

from bulwarq.errors import UnsupportedError

_IN_TORCH = Primitive("bulwarq_in_torch")
_IN_TORCH.multiple_results = True
_IN_TORCH.def_abstract_eval(
    lambda *_, function, shapes: [jax.core.ShapedArray(shape, jnp.result_type(float)) for shape in shapes]
)


def in_torch(function: Callable[..., Sequence[Tensor]], shapes: Sequence[Any], *arrays: Any) -> Any:
    """Record a step that the replay leaves to `function`, which returns real tensors of these shapes."""
    return _IN_TORCH.bind(*arrays, function=function, shapes=tuple(map(tuple, shapes)))


def _row_by_row(arrays: Any, axes: Any, **options: Any) -> Any:
    """Serve `vmap` by a loop. Compaction joins the rows' circuits into one step again."""
    pairs = list(zip(arrays, axes, strict=True))
    n_rows = next(array.shape[axis] for array, axis in pairs if axis is not None)
    rows = [
        [array if axis is None else jax.lax.index_in_dim(array, row, axis, False) for array, axis in pairs]
        for row in range(n_rows)
    ]
    results = [_IN_TORCH.bind(*row, **options) for row in rows]
    return [jnp.stack(parts) for parts in zip(*results, strict=True)], [0] * len(options["shapes"])


batching.primitive_batchers[_IN_TORCH] = _row_by_row


def replay(program: Any, arguments: Sequence[Any]) -> list[Any]:
    """Return the results of a jaxpr, open or closed. Steps that no result needs are left out."""
    jaxpr, constants = (program, []) if isinstance(program, Jaxpr) else (program.jaxpr, program.consts)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

    def read(variables: Sequence[Any]) -> list[Any]:
        return [v.val if isinstance(v, Literal) else values[v] for v in variables]

    needed, steps = set(map(id, jaxpr.outvars)), []
    for step in reversed(jaxpr.eqns):
        if not needed.isdisjoint(map(id, step.outvars)):
            needed.update(map(id, step.invars))
            steps.append(step)
    for step in reversed(steps):
        values.update(zip(step.outvars, _results(step, read(step.invars)), strict=True))
    return read(jaxpr.outvars)


def _results(step: Any, operands: list[Any]) -> Sequence[Any]:
    name, options = step.primitive.name, step.params
    if step.primitive is _IN_TORCH:
        return options["function"](*(v if isinstance(v, Tensor) else np.array(v) for v in operands))  # type: ignore[no-any-return]
    if name in _CALLS:
        return replay(options[_CALLS[name]], operands)
    if name == "cond":
        each = [map(_tensor, replay(branch, operands[1:])) for branch in options["branches"]]
        return [_select(_tensor(operands[0]), *cases) for cases in zip(*each, strict=True)]
    if not any(isinstance(operand, Tensor) for operand in operands):
        return _bound(step, operands, options)
    # A model file holds finite numbers only, and JAX's softmax and var carry others that play no part.
    if name == "select_n" and not isinstance(operands[0], Tensor) and len(np.unique(operands[0])) == 1:
        return [operands[1 + int(np.max(operands[0]))]]
    if name in _NEUTRAL:
        kept = [x for x in operands if isinstance(x, Tensor) or np.any(np.array(x) != _NEUTRAL[name])]
        if len(kept) == 1:
            return [kept[0].expand(step.outvars[0].aval.shape)]
    if name in _RULES:
        return [_RULES[name](*map(_tensor, operands), **options)]
    if name in _POINTWISE:
        return [_POINTWISE[name](*map(_tensor, operands))]
    if name == "scatter-add" and not isinstance(operands[1], Tensor):
        return [_added(step, *operands)]
    if name in _MOVES:
        return _moved(step, operands)
    raise _refusal(f"applies JAX's {name} to the input or the weights, and that has no version in torch here")


def _refusal(problem: str) -> UnsupportedError:
    return UnsupportedError(f"Cannot import this model. It {problem}.")


def _bound(step: Any, operands: Sequence[Any], options: dict[str, Any]) -> list[Any]:
    results = step.primitive.bind(*operands, **options)
    return list(results) if step.primitive.multiple_results else [results]


def _tensor(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else _cast(torch.tensor(np.array(value)), np.result_type(value))


def _cast(x: Tensor, new_dtype: Any, **_: Any) -> Tensor:
    if jnp.issubdtype(new_dtype, jnp.complexfloating):
        raise _refusal("computes with complex numbers outside its circuits")
    if jnp.issubdtype(new_dtype, jnp.floating):
        return x.double()
    return x.bool() if new_dtype == np.bool_ else x.long()


def _moved(step: Any, operands: list[Any]) -> list[Tensor]:
    """Let JAX move the elements' numbers in their place, which spares us its rules for indexing."""
    places = range(len(operands))[_MOVES[step.primitive.name]]
    if any(isinstance(operand, Tensor) for place, operand in enumerate(operands) if place not in places):
        raise _refusal(f"takes an index from the input or the weights (in JAX's {step.primitive.name})")
    options, numbered = dict(step.params), list(operands)
    filler = options.get("fill_value")  # for an index out of range
    if "fill_value" in options:
        options["fill_value"] = 0
    pool = [torch.tensor([math.nan if filler is None else float(filler)], dtype=torch.float64)]
    for place in places:
        tensor, first = _tensor(operands[place]), sum(map(len, pool))
        numbered[place] = np.arange(first, first + tensor.numel(), dtype=np.int32).reshape(tensor.shape)
        pool.append(tensor.double().flatten())
    elements = torch.cat(pool)
    picks = [_tensor(numbers) for numbers in _bound(step, numbered, options)]
    dtype = step.outvars[0].aval.dtype
    return [_cast(elements[pick.flatten()].reshape(pick.shape), dtype) for pick in picks]


def _added(step: Any, x: Any, indices: Any, updates: Any) -> Tensor:
    """Serve `x.at[indices].add(updates)`. Its transpose tells where each update goes, counted from 1."""
    x, updates = _tensor(x), _tensor(updates)
    numbers = np.arange(1, x.numel() + 1, dtype=np.float32).reshape(x.shape)
    _, transpose = jax.vjp(
        lambda some: step.primitive.bind(0 * numbers, indices, some, **step.params),
        np.zeros(updates.shape, np.float32),
    )
    goes_to = np.ravel(transpose(numbers)[0]) == numbers.reshape(-1, 1)
    return torch.add(x, torch.mv(_tensor(goes_to).double(), updates.double().flatten()).view(x.shape).to(x))


def _round(x: Tensor, rounding_method: Any) -> Tensor:
    to_even = rounding_method == jax.lax.RoundingMethod.TO_NEAREST_EVEN
    return x.round() if to_even else x.sign() * (x.abs() + 0.5).floor()


def _select(which: Tensor, *cases: Tensor, **_: Any) -> Tensor:
    chosen = cases[0]
    for number, case in enumerate(cases[1:], 1):
        chosen = torch.where(which if which.dtype == torch.bool else which == number, case, chosen)
    return chosen


def _broadcast(x: Tensor, shape: Any, broadcast_dimensions: Any, **_: Any) -> Tensor:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]).expand(shape)


def _slice(x: Tensor, start_indices: Any, limit_indices: Any, strides: Any) -> Tensor:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _dot(a: Tensor, b: Tensor, dimension_numbers: Any, **_: Any) -> Tensor:
    (summed_a, summed_b), (batch_a, batch_b) = dimension_numbers
    shared = dict(zip([*summed_b, *batch_b], [*summed_a, *batch_a], strict=True))
    labels_a, labels_b = list(range(a.ndim)), [shared.get(axis, a.ndim + axis) for axis in range(b.ndim)]
    free = [label for label in labels_a + labels_b if label not in shared.values()]
    return torch.einsum(a.double(), labels_a, b.double(), labels_b, [*batch_a, *free])


def _reduction(function: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    return lambda x, axes, **_: reduce(function, sorted(axes, reverse=True), x)


def _cumsum(x: Tensor, axis: int, reverse: bool) -> Tensor:
    return x.flip(axis).cumsum(axis).flip(axis) if reverse else x.cumsum(axis)


# Primitives that call a jaxpr, by the option that holds it. A custom derivative gives way to torch's own.
_CALLS = {
    **dict.fromkeys(["jit", "pjit", "remat2", "checkpoint"], "jaxpr"),
    **dict.fromkeys(["closed_call", "custom_jvp_call", "custom_vjp_call"], "call_jaxpr"),
}
# Primitives that only move elements, by the operands that hold those. Any others are indices.
_MOVES = {
    **dict.fromkeys(["gather", "dynamic_slice", "split", "rev"], slice(1)),
    **dict.fromkeys(["pad", "dynamic_update_slice"], slice(2)),
    "scatter": slice(0, 3, 2),
}
_NEUTRAL = {"max": -math.inf, "min": math.inf}
_SAME_NAME = (
    "add sub mul neg abs sign floor ceil exp exp2 expm1 log log1p sqrt rsqrt square pow erf erfc "
    "sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh eq ne lt le gt ge"
)
_POINTWISE: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in _SAME_NAME.split()},
    **{name: getattr(torch, f"bitwise_{name}") for name in ("and", "or", "xor", "not")},
    **dict.fromkeys(["copy", "device_put", "stop_gradient"], torch.clone),
    "add_any": torch.add,
    "div": lambda a, b: a / b if a.is_floating_point() else torch.div(a, b, rounding_mode="trunc"),
    "rem": torch.fmod,
    "max": torch.maximum,
    "min": torch.minimum,
    "clamp": lambda lowest, x, highest: x.maximum(lowest).minimum(highest),
    "logistic": torch.sigmoid,
    "erf_inv": torch.erfinv,
    "is_finite": lambda x: ~(x.isinf() | x.isnan()),
}
_RULES: dict[str, Callable[..., Tensor]] = {
    "convert_element_type": _cast,
    "select_n": _select,
    "integer_pow": lambda x, y: x if y == 1 else x**y,
    "broadcast_in_dim": _broadcast,
    "reshape": lambda x, new_sizes, dimensions, **_: (x.permute(dimensions) if dimensions else x).reshape(
        new_sizes
    ),
    "squeeze": lambda x, dimensions: x.squeeze(dimensions),
    "transpose": lambda x, permutation: x.permute(permutation),
    "concatenate": lambda *parts, dimension: torch.cat(parts, dimension),
    "slice": _slice,
    "dot_general": _dot,
    "cumsum": _cumsum,
    "round": _round,
    "reduce_sum": _reduction(torch.sum),
    "reduce_prod": _reduction(torch.prod),
    **dict.fromkeys(["reduce_max", "reduce_or"], _reduction(torch.amax)),
    **dict.fromkeys(["reduce_min", "reduce_and"], _reduction(torch.amin)),
}
