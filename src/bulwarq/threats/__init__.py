"""What an attacker may do: move an input within a norm ball and its bounds, or a state within a fidelity."""

import math
from dataclasses import KW_ONLY, dataclass, replace
from numbers import Real
from typing import ClassVar, Literal, Self

import numpy as np
import torch
from torch import Tensor

from bulwarq.arguments.states import as_states, real_rows, shaped_like
from bulwarq.arguments.tensors import ArrayLike, as_tensor
from bulwarq.errors import InputError, option
from bulwarq.threats.balls import Ball, L2Ball, LinfBall
from bulwarq.threats.fidelity_ball import FidelityBall


class InputLimits:
    """Marks a model or schema whose `bounds` and `fixed_features` describe its inputs.

    On a module of the user's own, such names may mean anything.
    """


@dataclass(frozen=True, eq=False)
class Threat:
    """Inputs within `eps` of the original, in the inputs' own units.

    `bounds` are hard limits (lower, upper), each a number or one per feature. Left out, they are the
    model's own; None means none. `scale` stretches the ball for each feature, and 0 freezes one.

    The methods take flat rows, [B, features]. With `bounds` left out, call `for_model` first.
    """

    norm: ClassVar[Literal["linf", "l2", "infidelity"]]
    largest_eps: ClassVar[float] = math.inf
    _ball: ClassVar[type[Ball]]

    eps: float
    _: KW_ONLY
    bounds: tuple[ArrayLike, ArrayLike] | Literal["model"] | None = "model"
    scale: ArrayLike | None = None

    def __post_init__(self) -> None:
        eps = self.eps.item() if isinstance(self.eps, Tensor) and self.eps.numel() == 1 else self.eps
        if not (isinstance(eps, Real) and 0 <= eps < math.inf):
            raise InputError(
                f"eps is {eps!r:.60}, but must be one finite number from 0. scale= varies it by feature."
            )
        object.__setattr__(self, "eps", float(eps))
        match self.bounds:
            case None | str("model"):
                pass
            case pair if isinstance(pair, str) or not np.iterable(pair) or len(pair) != 2:
                raise InputError(f"bounds are a pair (lower, upper) or None, not {pair!r:.60}.")

    def with_eps(self, eps: float) -> Self:
        """Return the same threat at another size."""
        return replace(self, eps=eps)

    def for_model(self, model: object, x: Tensor) -> Self:
        """Return this threat with bounds and scale as one value per feature, like a flattened row of `x`.

        The model supplies omitted bounds and the features that no attacker can reach. Rows of `x`
        outside the bounds are refused, since clipping them would change the figures reported.
        """
        if x.is_complex():
            raise InputError(
                f"These inputs are quantum states, and {type(self).__name__} would take them off the unit "
                "sphere and depend on their global phase. Use Infidelity, as in Infidelity(0.05)."
            )
        if self.eps > torch.finfo(torch.result_type(x, 1.0)).max:
            raise InputError(f"eps is {self.eps:g}, more than {x.dtype} can hold. Give a smaller one.")
        own = model if isinstance(model, InputLimits) else None
        bounds = getattr(own, "bounds", None) if isinstance(self.bounds, str) else self.bounds
        scale = _scale(self.scale, x)
        if fixed := list(getattr(own, "fixed_features", ())):
            scale[fixed] = 0
        return replace(self, bounds=_bounds(bounds, x), scale=scale)

    @property
    def stretch(self) -> Tensor:
        """`scale`, once it has a value for each feature."""
        return torch.as_tensor(self.scale)

    def around(self, x: Tensor) -> Ball:
        """Return the points within reach of each row. A loop should keep it, and save the set-up."""
        match self.bounds, self.scale:
            case (Tensor(ndim=1) as lower, Tensor(ndim=1) as upper), Tensor(ndim=1) as scale:
                return self._ball(x, x.new_full((len(x), 1), self.eps), scale, (lower, upper))
            case str(), _:
                raise InputError(
                    "This threat takes its bounds from a model. Call threat.for_model(model, x) first, "
                    "or give it bounds=(lower, upper) or bounds=None."
                )
        return self.for_model(None, x.flatten(1)[:0]).around(x)

    def project(self, x: Tensor, moved: Tensor) -> Tensor:
        """Return the nearest point to `moved` within reach of `x`."""
        return shaped_like(self.around(x).project(real_rows(moved.to(x) if x.is_complex() else moved)), x)

    def direction(self, gradient: Tensor) -> Tensor:
        """Return the step of size 1 that gains most along `gradient`."""
        return shaped_like(self.around(gradient).direction(real_rows(gradient)), gradient)

    def sample(self, x: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """Return a random point within reach of each row."""
        return shaped_like(self.around(x).sample(generator), x)


class Linf(Threat):
    """Each feature moves by at most eps."""

    norm = "linf"
    _ball = LinfBall


class L2(Threat):
    """The features together move by a Euclidean distance of at most eps."""

    norm = "l2"
    _ball = L2Ball


class Infidelity(Threat):
    """Every pure state whose fidelity with the input, |<x|y>|^2, is at least 1 - eps."""

    norm = "infidelity"
    largest_eps = 1
    _ball = FidelityBall

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.eps > self.largest_eps:
            raise InputError(f"eps is {self.eps:g}, but an infidelity is at most 1.")
        if self.scale is not None or not isinstance(self.bounds, str | None):
            raise InputError("An infidelity takes no bounds= or scale=. Leave them out.")

    def with_eps(self, eps: float) -> Self:
        return super().with_eps(min(eps, self.largest_eps))

    def for_model(self, model: object, x: Tensor) -> Self:
        if not x.is_complex():
            raise InputError(
                "Infidelity is a threat to states, and these inputs are real features. If each row is "
                f"a state, load the data with {option('states', True)}, or give a complex array."
            )
        as_states(x, "x")
        return self

    def around(self, x: Tensor) -> Ball:
        rows = real_rows(x)
        ones = rows.new_ones(rows.shape[1])
        return FidelityBall(rows, rows.new_full((len(rows), 1), self.eps), ones, (-ones, ones))


NORMS: dict[str, type[Threat]] = {"linf": Linf, "l2": L2, "infidelity": Infidelity}


def check_threat(threat: object) -> None:
    """Refuse a bare eps, a name or anything else in place of a threat."""
    if not isinstance(threat, Threat):
        raise InputError(f"threat is {threat!r:.60}. Give one such as Linf(0.1) or L2(0.5).")


def _bounds(bounds: tuple[ArrayLike, ArrayLike] | None, x: Tensor) -> tuple[Tensor, Tensor]:
    if bounds is None:
        bounds = -math.inf, math.inf
    lower, upper = (_per_feature(side, x, "bounds") for side in bounds)
    if not (lower <= upper).all():
        raise InputError(f"bounds are {bounds!r:.60}, but each lower one must be at most its upper one.")
    rows = x.reshape(len(x), len(lower))
    if (outside := rows.detach().clamp(lower, upper).ne_(rows)).sum():
        row, feature = outside.nonzero()[0].tolist()
        raise InputError(
            f"Feature {feature} of row {row} is {rows[row, feature]:g}, outside the bounds "
            f"[{lower[feature]:g}, {upper[feature]:g}]. Give the true bounds, or bounds=None."
        )
    return lower, upper


def _scale(given: ArrayLike | None, x: Tensor) -> Tensor:
    if given is None:
        return x.new_ones(x.shape[1:].numel())
    scale = _per_feature(given, x, "scale")
    if len(wrong := (~((scale >= 0) & (scale < math.inf))).nonzero()):
        feature = int(wrong[0])
        raise InputError(f"scale is {scale[feature]:g} for feature {feature}. Give a finite number from 0.")
    return scale


def _per_feature(values: ArrayLike, x: Tensor, name: str) -> Tensor:
    shape = x.shape[1:]
    if isinstance(values, int | float):  # the usual case, which a defence meets in every batch
        return torch.full((shape.numel(),), values, dtype=torch.float64, device="cpu").to(x)
    tensor = as_tensor(values, name).detach().to(x)
    if tensor.numel() == shape.numel():
        return tensor.flatten().clone()
    try:
        return tensor.broadcast_to(shape).flatten().clone()
    except RuntimeError as error:
        raise InputError(
            f"{name} has shape {tuple(tensor.shape)}, which does not fit inputs of shape {tuple(shape)}."
        ) from error
