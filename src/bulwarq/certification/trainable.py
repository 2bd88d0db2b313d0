"""The N and S of the bounds as differentiable functions of a model's weights, for training."""

import math
from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bulwarq.balls import Ball
from bulwarq.certification.reach import extent
from bulwarq.certification.recording import Call, jacobian, recording, refusal
from bulwarq.certification.spectra import slot_spans, spectrum
from bulwarq.models.layers import Scaling
from bulwarq.models.outputs import class_logits
from bulwarq.models.reuploading_model import Reuploading


def is_plain_reuploading(model: nn.Module) -> TypeGuard[Any]:
    """Tell whether the encoding is known to be as built, and is being trained."""
    return type(model) is Reuploading and type(model.front) is Scaling and model.weight.requires_grad


def swings_and_turns(
    model: nn.Module, ball: Ball, shape: torch.Size, labels: Tensor
) -> tuple[Tensor, Tensor]:
    """Return each row's swing against each class, [B, classes, parts], and its turn, [B, parts].

    The model must be one that `read_form` accepts. Nothing is checked, and no circuit runs.
    """
    centre, radii, length = extent(ball)
    plain = is_plain_reuploading(model)
    with torch.enable_grad(), recording(model, len(centre)) as calls:
        x = centre.detach().requires_grad_(not plain)
        logits = class_logits(model(x.view(-1, *shape)))
        if not calls:
            raise refusal("it runs no circuit")
        heads = [torch.cat([*jacobian(logits, call.answer, differentiable=True)]) for call in calls]
        if calls[0].state is not None and calls[0].state.requires_grad:
            turn = _amplitude_turn(calls[0].state, x, radii, length, ball.stretch)
        else:
            rates = _reuploading_rates(model) if plain else torch.stack([_rates(call, x) for call in calls])
            turn = (radii @ rates.T).minimum(length[:, None] * (rates * ball.stretch).norm(dim=1))
    swings = [spectrum(h[:, None] - h, call.observables)[1] for h, call in zip(heads, calls, strict=True)]
    return torch.stack(swings, 2)[labels], turn


def _rates(call: Call, x: Tensor) -> Tensor:
    weight = torch.cat([*jacobian(call.angles, x, differentiable=True)])
    return weight.new_tensor(slot_spans(call.circuit)) @ weight.abs()


def _reuploading_rates(model: Any) -> Tensor:
    """The same as `_rates`, without a matrix that is nearly all zero."""
    weight, gain = model.weight, model.front.gain
    return F.pad(weight.abs(), (0, -len(weight) % len(gain))).view(1, -1, len(gain)).sum(1) * gain.abs()  # type: ignore[no-any-return]


def _amplitude_turn(state: Tensor, x: Tensor, radii: Tensor, length: Tensor, stretch: Tensor) -> Tensor:
    """Return the turn whose curvature matches that of the bound for amplitudes."""
    columns = torch.cat([*jacobian(state, x)]).norm(dim=0)
    step = (radii * columns).norm(dim=1).minimum(length * (columns * stretch).max())
    return math.sqrt(2) * (step / state.detach().norm(dim=1))[:, None]  # type: ignore[no-any-return]
