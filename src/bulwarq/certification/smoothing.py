"""Randomised smoothing, by the CERTIFY procedure of Cohen, Rosenfeld and Kolter (arXiv:1902.02918)."""

import numpy as np
import torch
from pydantic import PositiveFloat, PositiveInt
from scipy.special import betaincinv, ndtri
from torch import Tensor

from bulwarq.arguments.settings import checked
from bulwarq.arguments.tensors import ArrayLike, as_labels
from bulwarq.attacks import Victim, examined
from bulwarq.certification.confidence import Confidence
from bulwarq.errors import InputError, UnsupportedError
from bulwarq.models.model_state import Model
from bulwarq.output.progress import tracked
from bulwarq.results.base import ThreatRecord
from bulwarq.results.certification import SmoothedCertification
from bulwarq.threats import L2


@checked
def certify_smoothed(
    model: Model,
    x: ArrayLike,
    y: ArrayLike,
    *,
    sigma: PositiveFloat,
    scale: ArrayLike | None = None,
    n_select: PositiveInt = 100,
    n_certify: PositiveInt = 2000,
    confidence: Confidence = 0.999,
    seed: int = 0,
    batch_size: int | None = None,
    progress: bool = True,
) -> SmoothedCertification:
    """Certify L2 radii for the class that `model` gives most often under Gaussian noise.

    `n_select` draws choose a class, and `n_certify` others bound its probability from below. A row abstains
    unless that bound passes one half. The noise is `sigma` times `scale`, as a threat's reach is eps times
    it, and is not clipped to the input bounds. Any torch module will do, a random one included.
    """
    with examined(model, x, seed=seed, batch_size=batch_size) as victim:
        if victim.x.is_complex():
            raise UnsupportedError(
                "These inputs are quantum states, and Gaussian noise would take them off the unit sphere. "
                "Use certify(model, x, y, Infidelity(eps)), which is exact on states."
            )
        victim.check_not_empty()
        labels = as_labels(y, len(victim.rows), victim.n_classes).cpu()
        noise = victim.facing(L2(sigma, bounds=None, scale=scale))
        deviation = sigma * noise.stretch
        _check_resolved(victim.rows, deviation)
        generator = torch.Generator().manual_seed(int(seed))
        chosen = _votes(victim, deviation, n_select, generator, show=False).argmax(1)
        votes = _votes(victim, deviation, n_certify, generator, show=progress)
    votes = votes.gather(1, chosen[:, None])[:, 0]
    chance = betaincinv(votes.numpy(), n_certify - votes.numpy() + 1, 1 - confidence)
    radius = torch.from_numpy(sigma * ndtri(np.nan_to_num(chance)))  # NaN stands for no votes
    predictions = chosen.where(radius > 0, -1)
    return SmoothedCertification(
        labels=labels,
        predictions=predictions,
        radius=radius.where(predictions == labels, 0),
        votes=votes,
        scale=ThreatRecord.of(noise).scale,
        seed=seed,
        sigma=sigma,
        n_select=n_select,
        n_certify=n_certify,
        confidence=confidence,
    )


def _check_resolved(rows: Tensor, deviation: Tensor) -> None:
    """Refuse noise that rounding would swallow, since every draw would then agree for no good reason."""
    spacing = torch.finfo(rows.dtype).eps * rows.abs().amax(0)
    if len(lost := ((deviation > 0) & (deviation < 16 * spacing)).nonzero()):
        feature = int(lost[0])
        raise InputError(
            f"The noise on feature {feature} is {deviation[feature]:g}, too fine for {rows.dtype} values of "
            f"{rows[:, feature].abs().max():g}. Raise sigma, or give each feature its own size with scale=."
        )


def _votes(
    victim: Victim, deviation: Tensor, n_draws: int, generator: torch.Generator, *, show: bool
) -> Tensor:
    """Count each class's wins over noisy copies of each row, [B, classes]. NaN logits win nothing."""
    assert victim.n_classes is not None
    votes = torch.zeros(len(victim.rows), victim.n_classes, dtype=torch.long, device="cpu")
    total = len(victim.rows) * n_draws
    for first in tracked(range(0, total, victim.batch_size), "Smoothing", show=show):
        rows = torch.arange(first, min(first + victim.batch_size, total), device="cpu") // n_draws
        noise = torch.randn(len(rows), len(deviation), generator=generator, device="cpu").to(deviation)
        best, winner = victim.draw(torch.addcmul(victim.rows[rows], noise, deviation)).cpu().max(1)
        votes.index_put_((rows, winner), (~best.isnan()).long(), accumulate=True)
    return votes
