"""The operations that a model file may name, none of which reaches beyond its arguments.

Their names and parameters are part of the file format. If torch changes a function, adapt the row's
function and keep the rest. A traced model may also use other operators of torch, under torch's names.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from operator import lshift, rshift
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bulwarq.torch_internals import aten_operator

CIRCUIT, LINEAR = "circuit", "linear"


@dataclass(frozen=True)
class Operator:
    """`function` takes the first of its `parameters` by position, and the others by name."""

    function: Callable[..., Any]
    parameters: str = "self"
    affine_in: tuple[str, ...] = ()  # it is affine if all its varying arguments lie in one of these groups
    pointwise: bool = False  # each element of the result comes from the matching elements alone


_pointwise = partial(Operator, pointwise=True)


def _each(library: Any, names: str, parameters: str = "self", prefix: str = "") -> dict[str, Operator]:
    return {prefix + name: _pointwise(getattr(library, name), parameters) for name in names.split()}


def _elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    return scale * F.elu(x if input_scale == 1 else x.where(x > 0, x * input_scale), alpha)


def _upsample(
    mode: str, x: Tensor, output_size: Any, scales_h: Any = None, scales_w: Any = None, **options: Any
) -> Any:
    size, scales = (output_size, None) if scales_h is None else (None, (scales_h, scales_w))
    return F.interpolate(x, size, scales, mode, **options)


def _gelu_backward(grad_output: Tensor, self: Tensor, **options: Any) -> Any:
    return grad_output * torch.func.grad(lambda x: F.gelu(x, **options).sum())(self)


_SELF, _SUM, _LAYER = ("self",), ("self other",), ("input bias", "weight bias")
_REDUCTION, _WINDOW = "self dim keepdim", "self kernel_size stride padding ceil_mode"

OPERATIONS: dict[str, Operator] = {
    "add": _pointwise(torch.add, "self other alpha", _SUM),
    "sub": _pointwise(torch.sub, "self other alpha", _SUM),
    "rsub": _pointwise(torch.rsub, "self other alpha", _SUM),
    "mul": _pointwise(torch.mul, "self other", ("self", "other")),
    "div": _pointwise(torch.div, "self other rounding_mode", _SELF),
    "neg": _pointwise(torch.neg, "self", _SELF),
    "deg2rad": _pointwise(torch.deg2rad, "self", _SELF),
    "rad2deg": _pointwise(torch.rad2deg, "self", _SELF),
    "addcmul": _pointwise(torch.addcmul, "self tensor1 tensor2 value", ("self tensor1", "self tensor2")),
    "addcdiv": _pointwise(torch.addcdiv, "self tensor1 tensor2 value", ("self tensor1",)),
    "lerp": _pointwise(torch.lerp, "self end weight", ("self end", "weight")),
    "where": _pointwise(lambda c, self, other: torch.where(c, self, other), "condition self other", _SUM),
    "masked_fill": _pointwise(
        lambda x, mask, value: torch.where(mask, value, x), "self mask value", ("self value",)
    ),
    **_each(torch, "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh sinc angle"),
    **_each(torch, "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt reciprocal sigmoid relu"),
    **_each(torch, "abs sign sgn signbit ceil floor trunc frac frexp erf erfc erfinv lgamma digamma i0"),
    **_each(torch, "isinf isnan isneginf isposinf logical_not bitwise_not"),
    **_each(
        torch, "eq ne lt le gt ge logical_and logical_or logical_xor maximum minimum fmax fmin", "self other"
    ),
    **_each(
        torch, "atan2 hypot copysign fmod remainder logaddexp logaddexp2 xlogy ldexp nextafter", "self other"
    ),
    **_each(torch, "igamma igammac gcd lcm bitwise_and bitwise_or bitwise_xor", "self other"),
    **_each(torch, "bitwise_left_shift bitwise_right_shift", "self other"),
    **_each(torch.special, "entr erfcx i0e i1 i1e log_ndtr ndtri", prefix="special_"),
    **_each(torch.special, "bessel_j0 bessel_j1 bessel_y0 bessel_y1", prefix="special_"),
    **_each(torch.special, "modified_bessel_i0 modified_bessel_i1", prefix="special_"),
    **_each(torch.special, "modified_bessel_k0 modified_bessel_k1", prefix="special_"),
    **_each(torch.special, "airy_ai spherical_bessel_j0", "x", "special_"),
    **_each(torch.special, "scaled_modified_bessel_k0 scaled_modified_bessel_k1", "x", "special_"),
    **_each(torch.special, "xlog1py zeta", "self other", "special_"),
    **_each(F, "silu mish hardsigmoid hardswish"),
    **_each(F, "hardshrink softshrink", "self lambd"),
    **dict.fromkeys(["clamp", "clamp_min", "clamp_max"], _pointwise(torch.clamp, "self min max")),
    "pow": _pointwise(torch.pow, "self exponent"),
    "round": _pointwise(torch.round, "self decimals"),
    "logit": _pointwise(torch.logit, "self eps"),
    "heaviside": _pointwise(torch.heaviside, "self values"),
    "nan_to_num": _pointwise(torch.nan_to_num, "self nan posinf neginf"),
    "mvlgamma": _pointwise(torch.mvlgamma, "self p"),
    "polygamma": _pointwise(lambda n, self: torch.polygamma(n, self), "n self"),
    "lshift": _pointwise(lambda x, other: lshift(x, other), "self other"),
    "rshift": _pointwise(lambda x, other: rshift(x, other), "self other"),
    "elu": _pointwise(_elu, "self alpha scale input_scale"),
    "celu": _pointwise(F.celu, "self alpha"),
    "gelu": _pointwise(F.gelu, "self approximate"),
    "hardtanh": _pointwise(F.hardtanh, "self min_val max_val"),
    "leaky_relu": _pointwise(F.leaky_relu, "self negative_slope"),
    "softplus": _pointwise(F.softplus, "self beta threshold"),
    "threshold": _pointwise(F.threshold, "self threshold value"),
    # A front may hold a derivative.
    "tanh_backward": _pointwise(lambda g, output: g * (1 - output * output), "grad_output output"),
    "sigmoid_backward": _pointwise(lambda g, output: g * (1 - output) * output, "grad_output output"),
    "threshold_backward": _pointwise(
        lambda g, self, threshold: g * (self > threshold), "grad_output self threshold"
    ),
    "gelu_backward": _pointwise(_gelu_backward, "grad_output self approximate"),
    "sum": Operator(torch.sum, _REDUCTION, _SELF),
    "mean": Operator(torch.mean, _REDUCTION, _SELF),
    "cumsum": Operator(torch.cumsum, "self dim", _SELF),
    **{
        name: Operator(getattr(torch, name), _REDUCTION)
        for name in ("amax", "amin", "max", "min", "prod", "logsumexp")
    },
    "std": Operator(torch.std, f"{_REDUCTION} correction"),
    "var": Operator(torch.var, f"{_REDUCTION} correction"),
    "linalg_vector_norm": Operator(torch.linalg.vector_norm, f"{_REDUCTION} ord"),
    "softmax": Operator(lambda x, dim, **_: x.softmax(dim), "self dim half_to_float"),
    "log_softmax": Operator(lambda x, dim, **_: x.log_softmax(dim), "self dim half_to_float"),
    "dot": Operator(torch.dot, "self tensor", ("self", "tensor")),
    "mv": Operator(torch.mv, "self vec", ("self", "vec")),
    "bmm": Operator(torch.bmm, "self mat2", ("self", "mat2")),
    LINEAR: Operator(F.linear, "input weight bias", _LAYER),
    "convolution": Operator(
        torch.convolution,
        "input weight bias stride padding dilation transposed output_padding groups",
        _LAYER,
    ),
    "prelu_kernel": Operator(lambda x, weight: x.where(x > 0, x * weight), "self weight"),
    "avg_pool2d": Operator(F.avg_pool2d, f"{_WINDOW} count_include_pad divisor_override", _SELF),
    "adaptive_avg_pool2d": Operator(F.adaptive_avg_pool2d, "self output_size", _SELF),
    "max_pool2d_with_indices": Operator(partial(F.max_pool2d, return_indices=True), f"{_WINDOW} dilation"),
    "adaptive_max_pool2d": Operator(partial(F.adaptive_max_pool2d, return_indices=True), "self output_size"),
    "upsample_nearest2d": Operator(
        partial(_upsample, "nearest"), "self output_size scales_h scales_w", _SELF
    ),
    "upsample_bilinear2d": Operator(
        partial(_upsample, "bilinear"), "self output_size scales_h scales_w align_corners", _SELF
    ),
    "native_batch_norm": Operator(
        torch.native_batch_norm,
        "input weight bias running_mean running_var training momentum eps",
        ("input",),
    ),
    "native_layer_norm": Operator(torch.native_layer_norm, "input normalized_shape weight bias eps"),
    "native_group_norm": Operator(torch.native_group_norm, "input weight bias N C HxW group eps"),
}

# Operators of torch that proofs accept, though no file may hold them.
_ALSO_AFFINE = {
    "addmm": ("self mat1", "self mat2"),
    "addmv": ("self mat", "self vec"),
    "baddbmm": ("self batch1", "self batch2"),
    "index_add": ("self source",),
    **dict.fromkeys(["upsample_linear1d", "upsample_bicubic2d", "upsample_trilinear3d"], _SELF),
    **dict.fromkeys(["upsample_bilinear2d_aa", "upsample_bicubic2d_aa", "adaptive_avg_pool3d"], _SELF),
}


def short_name(name: str) -> str:
    """Return "softmax" for "_softmax.default", which is how torch and files of format 1 spell it."""
    return name.partition(".")[0].strip("_")


def is_storable(name: str, arguments: Collection[str]) -> bool:
    """Say whether a model file may name this operation with these arguments."""
    if name == CIRCUIT:
        return {*arguments} - {"state"} == {"run", "angles"}
    return name in OPERATIONS and {*arguments} <= {*OPERATIONS[name].parameters.split()}


def is_pointwise(name: str) -> bool:
    return name in OPERATIONS and OPERATIONS[name].pointwise


def is_affine(name: str, varying: set[str], options: Mapping[str, Any]) -> bool:
    """Say whether the operation is affine in the arguments called `varying`, the others held fixed."""
    # In training, batch normalisation divides by the spread of its own input.
    if options.get("training") or options.get("rounding_mode"):
        return False
    groups = OPERATIONS[name].affine_in if name in OPERATIONS else _ALSO_AFFINE.get(short_name(name), ())
    return any(varying <= {*group.split()} for group in groups)


def run_operation(name: str, arguments: dict[str, Any]) -> Any:
    if name not in OPERATIONS:
        return aten_operator(name)(**arguments)
    operator, named = OPERATIONS[name], dict(arguments)
    return operator.function(named.pop(operator.parameters.partition(" ")[0]), **named)
