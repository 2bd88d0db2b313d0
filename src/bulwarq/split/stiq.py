"""STIQ: hybrid models that are each wrong alone and right together (Kundu and Ghosh, arXiv:2405.18746)."""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat
from torch import Tensor

from bulwarq.arguments.tensors import ArrayLike, as_labels
from bulwarq.backends import Backend
from bulwarq.data import Schema
from bulwarq.errors import InputError, option
from bulwarq.models.declaration import Declaration
from bulwarq.models.hybrid_model import Hybrid
from bulwarq.models.recipe import Schedule
from bulwarq.split.base import SplitConfig, SplitModel

Aggregator = Literal["mean", "sum", "max", "product"]
Aggregated = Literal["logits", "probabilities"]
Divergence = Literal["cosine", "l1", "l2"]

# Each folds [shares, B, classes] over the shares. Probabilities stay logarithms, lest small ones vanish.
_FOLDS: dict[Aggregated, dict[Aggregator, Callable[[Tensor, int], Tensor]]] = {
    "logits": {"mean": torch.mean, "sum": torch.sum, "max": torch.amax, "product": torch.prod},
    "probabilities": {
        "mean": torch.logsumexp,
        "sum": torch.logsumexp,
        "max": torch.amax,
        "product": torch.sum,
    },
}
_SIMILARITIES: dict[Divergence, Callable[[Tensor, Tensor], Tensor]] = {
    "cosine": F.cosine_similarity,
    "l1": lambda a, b: -(a - b).abs().sum(1),
    "l2": lambda a, b: -(a - b).square().sum(1),
}


class StiqConfig(SplitConfig):
    aggregator: Aggregator = "mean"
    outputs: Aggregated = "logits"
    divergence: Divergence = "cosine"
    penalty: NonNegativeFloat = 1.0


class Stiq(SplitModel):
    """Trained on cross_entropy(aggregate(y1, y2), label) + penalty * similarity(y1, y2).

    We depart from the paper in aggregating logits by default, since two wrong probability vectors give the
    true class at most 0.5. L1 and L2 always compare probabilities: on logits they have no lower bound.
    """

    kind = "stiq"
    Config = StiqConfig

    def __init__(self, schema: Schema, config: StiqConfig) -> None:
        super().__init__(schema, config, Hybrid)

    def declaration(self) -> Declaration:
        own = super().declaration()
        return replace(own, protection="stiq", combine=self.combine, loss=self.loss, penalty=self.penalty)

    def combine(self, expectations: Sequence[Tensor]) -> Tensor:
        return self._aggregate(self._share_logits(expectations))

    def loss(self, x: ArrayLike, y: ArrayLike) -> Tensor:
        """Return the paper's total loss, from one run of each share."""
        logits = self._share_logits(self._measure(self.rows(x)))
        labels = as_labels(y, logits.shape[1], self.schema.n_classes).to(logits.device)
        return F.cross_entropy(self._aggregate(logits), labels) + self._penalty(logits)

    def penalty(self, x: ArrayLike) -> Tensor:
        """Return the term that keeps the shares apart, to add to a loss of one's own."""
        return self._penalty(self._share_logits(self._measure(self.rows(x))))

    def schedule(self) -> Schedule:
        return self.shares[0].schedule()

    def _share_logits(self, expectations: Sequence[Tensor]) -> Tensor:
        return torch.stack([s.head(values) for s, values in zip(self.shares, expectations, strict=True)])

    def _aggregate(self, logits: Tensor) -> Tensor:
        fold = _FOLDS[self.config.outputs][self.config.aggregator]
        if self.config.outputs == "logits":
            return fold(logits, 0)
        return fold(logits.log_softmax(2), 0).log_softmax(1)

    def _penalty(self, logits: Tensor) -> Tensor:
        config: StiqConfig = self.config
        compared = (
            logits if (config.outputs, config.divergence) == ("logits", "cosine") else logits.softmax(2)
        )
        pairs = itertools.combinations(compared, 2)
        return config.penalty * torch.cat([_SIMILARITIES[config.divergence](*pair) for pair in pairs]).mean()

    def _check_hosts(self, backends: Sequence[Backend], *, allow_same_provider: bool) -> None:
        for provider, count in Counter(backend.provider for backend in backends).items():
            if provider is not None and count > 1 and not allow_same_provider:
                raise InputError(
                    f"{count} STIQ shares would run at {provider!r}, which could then put them together. "
                    "Use different providers or a sealed model, or pass "
                    f"{option('allow_same_provider', True)}."
                )
