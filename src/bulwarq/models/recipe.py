"""How a model was made, in enough detail to make it again from other rows."""

import hashlib
import math
from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import ConfigDict, PositiveFloat, PositiveInt
from torch import nn
from typing_extensions import TypeAliasType

from bulwarq.arguments.settings import Settings
from bulwarq.arguments.tensors import as_tensor
from bulwarq.threats import NORMS, Threat

_FEW_ROWS, _MANY_ROWS = 400, 10_000
Values = TypeAliasType("Values", "float | list[Values]")


class Schedule(Settings):
    """How long and how fast to train, on about a thousand rows."""

    epochs: PositiveInt = 30
    batch_size: PositiveInt = 32
    learning_rate: PositiveFloat = 0.01

    def for_rows(self, n_rows: int) -> Self:
        """Adapt the schedule to a data set: more passes over a small one, and fewer over a large one."""
        if n_rows < _FEW_ROWS:
            return self.model_copy(update={"epochs": round(self.epochs * min(_FEW_ROWS / n_rows, 4))})
        excess = max(1, n_rows / _MANY_ROWS)
        batch_size = self.batch_size * min(round(math.sqrt(excess)), 8)
        return self.model_copy(update={"epochs": math.ceil(self.epochs / excess), "batch_size": batch_size})


class StoredThreat(Settings):
    """The arguments of a threat."""

    model_config = ConfigDict(allow_inf_nan=True, ser_json_inf_nan="strings")

    norm: Literal["linf", "l2", "infidelity"]
    eps: float
    bounds: tuple[Values, Values] | Literal["model"] | None
    scale: Values | None

    @classmethod
    def of(cls, threat: Threat) -> Self:
        bounds = threat.bounds if isinstance(threat.bounds, str | None) else tuple(map(_plain, threat.bounds))
        return cls(norm=threat.norm, eps=threat.eps, bounds=bounds, scale=_plain(threat.scale))

    def threat(self) -> Threat:
        return NORMS[self.norm](self.eps, bounds=self.bounds, scale=self.scale)


class StoredDefense(Settings):
    """A built-in defence, by its name and arguments."""

    name: str
    threat: StoredThreat | None = None
    settings: dict[str, Any]

    @classmethod
    def of(cls, name: str, arguments: Mapping[str, Any]) -> Self:
        threat = arguments.get("threat")
        settings = {key: _plain(value) for key, value in arguments.items() if key != "threat"}
        return cls(name=name, threat=threat and StoredThreat.of(threat), settings=settings)

    def arguments(self) -> dict[str, Any]:
        return self.settings | ({"threat": self.threat.threat()} if self.threat else {})


class Stage(Settings):
    """One call of `train`, or of the `fit` of the model's kind. `settings` are the arguments it was given."""

    by_kind: bool
    defenses: tuple[StoredDefense, ...]
    settings: dict[str, Any]


class Recipe(Settings):
    """The arguments that built a model, and each stage of its training."""

    settings: dict[str, Any]
    stages: tuple[Stage, ...] = ()
    digest: str  # of the weights that they led to, so that any other change to those shows

    def then(self, stage: Stage, model: nn.Module) -> Self:
        """Add the stage that has just given `model` its weights."""
        return self.model_copy(update={"stages": (*self.stages, stage), "digest": weights_digest(model)})


def _plain(values: Any) -> Any:
    """Return a number or an array as plain numbers, in nested lists."""
    return (
        values if values is None or type(values) in (int, float) else as_tensor(values, "A setting").tolist()
    )


def weights_digest(model: nn.Module) -> str:
    """Hash the weights in a form that no change of device, and no wider precision, alters."""
    digest = hashlib.sha256()
    for weight in model.parameters():
        digest.update(weight.detach().cpu().float().contiguous().numpy().data)
    return digest.hexdigest()[:32]
