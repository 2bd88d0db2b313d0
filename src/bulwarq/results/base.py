"""What all results share."""

import base64
import io
import math
import platform
from functools import cache
from importlib.metadata import version
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict, Field, PlainSerializer, PlainValidator
from scipy.special import betaincinv
from torch import Tensor

from bulwarq import results
from bulwarq.threats import Threat
from bulwarq.version import __version__


def _values(values: Any) -> Tensor:
    """Read numbers back exactly, and in float32 if that holds them."""
    if isinstance(values, Tensor):
        return values
    wide = torch.from_numpy(np.array(values))
    return wide.float() if wide.is_floating_point() and (wide.float() == wide).all() else wide


def _reals(values: Any) -> Tensor:
    return torch.from_numpy(np.array(values.tolist() if isinstance(values, Tensor) else values, np.float64))


def _packed(inputs: Tensor) -> str:
    values, file = inputs.detach().cpu().resolve_conj(), io.BytesIO()
    np.savez_compressed(file, x=(values.float() if values.dtype == torch.bfloat16 else values).numpy())
    return base64.b64encode(file.getvalue()).decode()


def _unpacked(inputs: Any) -> Tensor:
    if not isinstance(inputs, str):
        return _values(inputs)
    try:
        return torch.from_numpy(np.load(io.BytesIO(base64.b64decode(inputs)))["x"])
    except Exception as error:  # zipfile, zlib and NumPy each raise their own
        raise ValueError("it is not the base64 of an .npz file with an array x") from error


def _listed(values: Tensor) -> Any:
    return _packed(values) if values.is_complex() else values.tolist()  # JSON has no complex numbers


# Tensors in Python and nested lists in JSON. `Reals` are always float64, and may be infinite.
_AS_LISTS = PlainSerializer(_listed, when_used="json")
Values = Annotated[Tensor, PlainValidator(_unpacked), _AS_LISTS]
Reals = Annotated[Tensor, PlainValidator(_reals), _AS_LISTS]
# A batch of inputs, which as decimals would be nearly all of a report. In JSON it is an .npz file in base64.
Inputs = Annotated[Tensor, PlainValidator(_unpacked), PlainSerializer(_packed, when_used="json")]


class Record(BaseModel):
    """Immutable data that `model_dump_json` writes and `model_validate_json` reads back."""

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings", defer_build=True)


@cache
def _versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("torch", "numpy", "numba")}
    return {"bulwarq": __version__, "python": platform.python_version(), **libraries}


class Result(Record):
    """A record that a public function returns, with what it takes to get it again."""

    seed: int | None = None
    versions: dict[str, str] = Field(default_factory=lambda: dict(_versions()), repr=False)

    def __eq__(self, other: object) -> bool:
        """Compare what is stored, since `==` on the tensors in it has no truth value."""
        return isinstance(other, type(self)) and self.model_dump_json() == other.model_dump_json()

    def __hash__(self) -> int:
        return hash(self.model_dump_json())

    def _repr_html_(self) -> str:
        return results.as_html(self)


class Interval(NamedTuple):
    """Confidence limits."""

    low: float
    high: float


def binomial_interval(successes: int, trials: int, confidence: float = 0.95) -> Interval:
    """Return the Clopper-Pearson limits of a proportion."""
    tail, failures = (1 - confidence) / 2, trials - successes
    low = betaincinv(successes, failures + 1, tail) if successes else 0
    high = betaincinv(successes + 1, failures, 1 - tail) if failures else 1
    return Interval(float(low), float(high))


class ThreatRecord(Record):
    """A threat as it was applied. A value that all features share is given once."""

    norm: str
    eps: float
    lower: float | tuple[float, ...]
    upper: float | tuple[float, ...]
    scale: float | tuple[float, ...]

    @classmethod
    def of(cls, threat: Threat) -> Self:
        """Record a threat that `for_model` returned."""
        if not isinstance(threat.bounds, tuple):  # an infidelity has none
            return cls(norm=threat.norm, eps=threat.eps, lower=-math.inf, upper=math.inf, scale=1)
        lower, upper, scale = (
            values[0].item() if (values == values[0]).all() else tuple(values.tolist())
            for values in (*threat.bounds, threat.stretch)
        )
        return cls(norm=threat.norm, eps=threat.eps, lower=lower, upper=upper, scale=scale)
