"""Threats sized as a fraction of what each feature spans."""

import math

import torch
from torch import Tensor

from bulwarq.data import Schema
from bulwarq.data.schema import check_schema
from bulwarq.errors import InputError, option
from bulwarq.threats import NORMS, Infidelity, Threat

DEFAULT_INFIDELITY = 0.05


def feature_spans(schema: Schema) -> Tensor:
    """Return the width of each feature's bounds, or of its training range where it has none; else NaN.

    Pixels share one range, or those that are always dark in training would be out of an attacker's reach.
    """
    seen = schema.ranges
    common = (min(seen[0]), max(seen[1])) if seen and len(schema.input_shape) > 1 else None
    bounds, ranges = (_width(limits, schema.n_features) for limits in (schema.bounds, common or seen))
    return bounds.where(bounds.isfinite(), ranges)


def relative_threat(schema: Schema, eps: float | None = None, norm: str | None = None) -> Threat:
    """Return the threat whose `eps` is a fraction of each feature's span, as on the command line.

    By default it is 0.1. An L2 length is shared among all features, so there it grows past 16 of them.
    States have no spans: there `eps` is an infidelity, and 0.05 by default.
    """
    check_schema(schema)
    choices = ["infidelity"] if schema.states else ["linf", "l2"]
    if (norm := choices[0] if norm is None else norm) not in choices:
        raise InputError(
            f"{option('norm')} is '{norm!s:.60}', and these inputs are "
            f"{'quantum states' if schema.states else 'real features'}. "
            f"Choose {' or '.join(map(repr, choices))}."
        )
    if schema.states:
        return Infidelity(DEFAULT_INFIDELITY if eps is None else eps)
    spans = feature_spans(schema)
    if spans.isnan().any():
        raise InputError("This schema has neither bounds nor ranges. Give the schema of the training data.")
    if eps is None:
        n_free = schema.n_features - len(schema.fixed_features)
        eps = max(0.1, round(math.sqrt(n_free) / 40, 2)) if norm == "l2" else 0.1
    return NORMS[norm](eps, scale=None if (spans == 1).all() else spans)


def _width(limits: tuple[object, object] | None, n_features: int) -> Tensor:
    lower, upper = (torch.tensor(side, dtype=torch.float64) for side in limits or (math.nan, math.nan))
    return (upper - lower).expand(n_features)
