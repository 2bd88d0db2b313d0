"""Torch code that between it uses every operation of the table. Each takes [1, 2, 4, 4], within (0, 1)."""

from functools import partial

import torch
import torch.nn.functional as F

W = torch.linspace(-1, 2, 32, dtype=torch.float64).sin()
IMAGE = W.view(1, 2, 4, 4)


def each(library, names, call=lambda f, x: f(x)):
    return {name: partial(call, getattr(library, name)) for name in names.split()}


def whole(x):
    return (9 * x).long()


def derivative(function, x):
    return torch.func.grad(lambda x: function(x).sum())(x)


FUNCTIONS = {
    **each(torch, "sin cos tan asin acos atan sinh cosh tanh asinh atanh sinc angle exp exp2 expm1 log log2"),
    **each(torch, "log10 log1p sqrt rsqrt reciprocal sigmoid erf erfc erfinv lgamma digamma i0 logit square"),
    **each(
        torch, "isinf isnan isneginf isposinf neg deg2rad rad2deg nan_to_num sum mean max min prod std var"
    ),
    **each(torch, "abs sign sgn signbit ceil floor trunc frac round relu", lambda f, x: f(6 * x - 3)),
    **each(F, "silu mish hardsigmoid hardshrink softshrink elu selu celu gelu", lambda f, x: f(6 * x - 3)),
    **each(F, "hardtanh relu6 leaky_relu softplus softsign tanhshrink normalize", lambda f, x: f(6 * x - 3)),
    **each(torch, "add sub rsub mul div pow eq ne lt le gt ge copysign", lambda f, x: f(x, x.mT) + f(x, 0.4)),
    **each(torch, "fmod remainder xlogy", lambda f, x: f(x, x.mT) + f(x, 0.4)),
    **each(torch, "maximum minimum fmax fmin atan2 hypot logaddexp logaddexp2", lambda f, x: f(x, x.mT)),
    **each(torch, "nextafter igamma igammac heaviside", lambda f, x: f(x, x.mT)),
    **each(torch, "logical_and logical_or logical_xor", lambda f, x: f(x > 0.3, (x.mT < 0.6).logical_not())),
    **each(torch, "gcd lcm bitwise_and bitwise_or bitwise_xor", lambda f, x: f(~whole(x), whole(x.mT))),
    **each(torch, "bitwise_left_shift bitwise_right_shift", lambda f, x: f(whole(x), 1)),
    **each(torch, "addcmul addcdiv", lambda f, x: f(x, x.mT, x + 1, value=0.3)),
    **each(torch, "sum mean amax amin prod logsumexp std var cumsum", lambda f, x: f(x, 2).sum() + f(x, -1)),
    **each(torch.special, "entr erfcx i0e i1 i1e log_ndtr ndtri airy_ai spherical_bessel_j0"),
    **each(torch.special, "bessel_j0 bessel_j1 bessel_y0 bessel_y1 modified_bessel_i0 modified_bessel_i1"),
    **each(torch.special, "modified_bessel_k0 modified_bessel_k1"),
    **each(torch.special, "scaled_modified_bessel_k0 scaled_modified_bessel_k1"),
    **each(torch.special, "xlog1py zeta", lambda f, x: f(x + 2, x + 1) + f(3.0, x + 1)),
    "whole reductions": lambda x: x.sum() + x.mean() + x.prod() + x.std() + x.var(correction=0) + x.amax(),
    "acosh": lambda x: (x + 1).acosh(),
    "shifts": lambda x: (whole(x) << 2) + (whole(x) >> 1),
    "frexp": lambda x: torch.ldexp(x.frexp().mantissa, whole(x)),
    "gammas": lambda x: (x + 2).mvlgamma(2) + (x + 1).polygamma(1),
    "numbers first": lambda x: 2**x + (1 - x) + 3 / x + 0.7 % x + torch.add(x, x.mT, alpha=3),
    "rounding": lambda x: x.div(0.3, rounding_mode="floor") + x.round(decimals=1),
    "clamp": lambda x: x.clamp(0.2, 0.7) + x.clamp_min(0.4) + x.clamp_max(x.mT) + x.clamp(min=x.mT),
    "where": lambda x: torch.where(x > 0.5, x, 2.0) + x.masked_fill(x < 0.4, -1),
    "lerp": lambda x: x.lerp(x.mT, 0.3) + x.lerp(IMAGE, x),
    "options": lambda x: (
        F.threshold(x, 0.5, 2) + F.softplus(x, 3, 2) + F.gelu(x, approximate="tanh") + F.elu(-x, 2)
    ),
    "prelu": lambda x: F.prelu(x - 0.5, W[:2]),
    "extremes": lambda x: x.max(2).values + x.min(3, keepdim=True).indices[..., 0] + x.norm(3, dim=2),
    "softmax": lambda x: x.softmax(1) + x.log_softmax(-1),
    "products": lambda x: x.flatten() @ W + x[0, 0] @ W[:4] + x @ x.mT + F.linear(x, IMAGE[0, 0], W[:4]),
    "convolution": lambda x: F.conv2d(x, W.view(4, 2, 2, 2), W[:4], stride=2, padding=1),
    "transposed": lambda x: F.conv_transpose1d(x[0, :1], W.view(4, 4, 2)),
    "average": lambda x: F.avg_pool2d(x, 2) + F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
    "adaptive": lambda x: F.adaptive_avg_pool2d(x, 3) + F.adaptive_max_pool2d(x, 3),
    "max pool": lambda x: F.max_pool2d(x, 2) + F.max_pool2d(x, 3, 2, ceil_mode=True),
    "nearest": lambda x: F.interpolate(x, 6) + F.interpolate(x, scale_factor=1.7),
    "bilinear": lambda x: (
        F.interpolate(x, 6, mode="bilinear", align_corners=True) + F.interpolate(x, None, 1.7, "bilinear")
    ),
    "batch norm": lambda x: F.batch_norm(x, W[:2], W[:2].exp(), W[2:4], W[4:6]),
    "norms": lambda x: F.layer_norm(x, [4], W[:4]) + F.group_norm(x, 1, W[:2], W[:2]) + F.instance_norm(x),
    **{f"{f.__name__}'": partial(derivative, f) for f in (torch.tanh, torch.sigmoid, F.relu, F.gelu)},
}
