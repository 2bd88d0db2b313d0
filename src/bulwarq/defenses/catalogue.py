"""Defences by name, as the command line, study files and recipes give them."""

import operator
from collections.abc import Iterable
from functools import reduce
from typing import Any

from bulwarq import defenses
from bulwarq.models.recipe import StoredDefense
from bulwarq.threats import Threat
from bulwarq.training import Objective

DEFENSES: dict[str, type[Objective]] = {
    cls.name: cls
    for cls in (
        defenses.Adversarial,
        defenses.Trades,
        defenses.Certified,
        defenses.Lipschitz,
        defenses.GaussianNoise,
    )
}


def defense_named(name: str, threat: Threat, **options: Any) -> Objective:
    """Return a defence against `threat`. Gaussian noise takes its eps for sigma, and Lipschitz needs none."""
    sizes: dict[str, dict[str, Any]] = {
        "lipschitz": {},
        "gaussian-noise": {"sigma": threat.eps, "scale": threat.scale},
    }
    return DEFENSES[name](**sizes.get(name, {"threat": threat}), **options)


def joined(parts: Iterable[Objective]) -> Objective | None:
    """Return the defences combined, or None if there are none."""
    listed = list(parts)
    return reduce(operator.add, listed) if listed else None


def restored(stored: Iterable[StoredDefense]) -> Objective | None:
    """Return the defence that a stage of a recipe describes."""
    return joined(DEFENSES[part.name](**part.arguments()) for part in stored)
