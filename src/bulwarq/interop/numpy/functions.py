"""NumPy's arithmetic in torch. Each function takes tensors, under NumPy's names and defaults."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

_SAME_NAME = (
    "sin cos tan arcsin arccos arctan arctan2 sinh cosh tanh arcsinh arccosh arctanh hypot deg2rad rad2deg "
    "exp exp2 expm1 log log2 log10 log1p logaddexp sqrt square reciprocal absolute sign floor ceil trunc "
    "add subtract multiply divide negative positive remainder fmod maximum minimum fmax fmin heaviside "
    "copysign less less_equal greater greater_equal not_equal isnan isinf isfinite matmul erf erfc logit "
    "logical_and logical_or logical_xor logical_not bitwise_and bitwise_or bitwise_xor"
)

# By the name of the ufunc, which may be SciPy's.
UFUNCS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in _SAME_NAME.split()},
    **dict.fromkeys(["power", "float_power"], torch.pow),
    "equal": torch.eq,
    "fabs": torch.abs,
    "rint": torch.round,
    "invert": torch.bitwise_not,
    "conjugate": torch.conj,
    "radians": torch.deg2rad,
    "degrees": torch.rad2deg,
    "expit": torch.sigmoid,
    "floor_divide": partial(torch.div, rounding_mode="floor"),
}


def _reduced(reduce: Any, a: Tensor, axis: Any = None, *, keepdims: bool = False, **options: Any) -> Any:
    return reduce(a, dim=tuple(range(a.ndim)) if axis is None else axis, keepdim=keepdims, **options)


def _spread(reduce: Any, a: Tensor, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Any:
    return _reduced(reduce, a.double(), axis, keepdims=keepdims, correction=ddof)


def _along(function: Any, a: Tensor, axis: int | None = None) -> Any:
    return function(a.flatten(), 0) if axis is None else function(a, axis)


def _norm(x: Tensor, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    if ord is None:
        return _reduced(torch.linalg.vector_norm, x.double(), axis, keepdims=keepdims)
    return torch.linalg.norm(x.double(), ord, axis, keepdims)


def _average(a: Tensor, axis: Any = None, weights: Any = None) -> Any:
    weights = torch.ones(a.shape) if weights is None else torch.as_tensor(weights, dtype=torch.float64)
    if weights.ndim < a.ndim:
        weights = weights.reshape(-1, *[1] * (a.ndim - 1 - axis % a.ndim)).expand(a.shape)
    return _reduced(torch.sum, a * weights, axis) / _reduced(torch.sum, weights.double(), axis)


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return torch.tensordot(a, b, ([-1], [-min(2, b.ndim)])) if a.ndim and b.ndim else a * b


# With the number of leading arguments that are arrays, and so are brought to one type.
FUNCTIONS: dict[str, tuple[int, Callable[..., Tensor]]] = {
    "sum": (1, partial(_reduced, torch.sum)),
    "mean": (1, lambda a, *args, **options: _reduced(torch.mean, a.double(), *args, **options)),
    **dict.fromkeys(["max", "amax"], (1, partial(_reduced, torch.amax))),
    **dict.fromkeys(["min", "amin"], (1, partial(_reduced, torch.amin))),
    "average": (1, _average),
    "std": (1, partial(_spread, torch.std)),
    "var": (1, partial(_spread, torch.var)),
    "prod": (1, partial(_along, torch.prod)),
    "cumsum": (1, partial(_along, torch.cumsum)),
    "norm": (1, _norm),
    "diff": (1, lambda a, n=1, axis=-1: a.diff(n, axis)),
    "real": (1, torch.real),
    **dict.fromkeys(["round", "around"], (1, lambda a, decimals=0: a.double().round(decimals=decimals))),
    "clip": (1, lambda a, a_min=None, a_max=None: a.clamp(a_min, a_max)),
    "dot": (2, _dot),
    "vdot": (2, lambda a, b: a.flatten().conj() @ b.flatten()),
    "inner": (2, torch.inner),
    "outer": (2, lambda a, b: torch.outer(a.flatten(), b.flatten())),
    "kron": (2, lambda a, b: torch.kron(a.contiguous(), b.contiguous())),
    "tensordot": (2, lambda a, b, axes=2: torch.tensordot(a, b, axes)),
    "where": (3, lambda condition, x, y: torch.where(condition.bool(), x, y)),
}

# These only rearrange their first argument or fill in zeros, so NumPy can say where each element goes.
_MOVES = (
    "reshape ravel transpose swapaxes moveaxis squeeze expand_dims atleast_1d atleast_2d broadcast_to copy "
    "concatenate stack hstack vstack dstack column_stack split array_split tile repeat resize take delete "
    "flip fliplr flipud roll rot90 diag diagonal triu tril pad"
)
MOVES = frozenset(_MOVES.split())
