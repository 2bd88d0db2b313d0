"""The N and S of the bounds as differentiable functions of a model's weights, for training."""

import math

import torch
from torch import Tensor, nn

from bulwarq.certification.reach import extent
from bulwarq.certification.recording import Call, jacobian, recording, refusal
from bulwarq.certification.spectra import slot_spans, spectrum
from bulwarq.models.declaration import declaration_of, outputs_of
from bulwarq.threats.balls import Ball


def half_ranges_and_shifts(
    model: nn.Module, ball: Ball, shape: torch.Size, labels: Tensor
) -> tuple[Tensor, Tensor]:
    """Return each row's half-range against each class, [B, classes, parts], and angle shift, [B, parts].

    The model must be one that `read_form` accepts. Nothing is checked, and no circuit runs.
    """
    centre, radii, length = extent(ball)
    circuit, outputs = declaration_of(model).circuit, outputs_of(model, centre.view(-1, *shape))
    known_rates = circuit.feature_rates() if circuit else None
    with torch.enable_grad(), recording(model, len(centre)) as calls:
        x = centre.detach().requires_grad_(known_rates is None)
        logits = outputs.scores(model(x.view(-1, *shape)))
        if not calls:
            raise refusal("it runs no circuit")
        heads = [torch.cat([*jacobian(logits, call.answer, differentiable=True)]) for call in calls]
        if calls[0].state is not None and calls[0].state.requires_grad:
            angle_shift = _amplitude_shift(calls[0].state, x, radii, length, ball.stretch)
        else:
            rates = torch.stack([_rates(call, x) for call in calls]) if known_rates is None else known_rates
            angle_shift = (radii @ rates.T).minimum(length[:, None] * (rates * ball.stretch).norm(dim=1))
    half_ranges = [
        spectrum(h[:, None] - h, call.observables)[1] for h, call in zip(heads, calls, strict=True)
    ]
    return torch.stack(half_ranges, 2)[labels], angle_shift


def _rates(call: Call, x: Tensor) -> Tensor:
    weight = torch.cat([*jacobian(call.angles, x, differentiable=True)])
    return weight.new_tensor(slot_spans(call.circuit)) @ weight.abs()


def _amplitude_shift(state: Tensor, x: Tensor, radii: Tensor, length: Tensor, stretch: Tensor) -> Tensor:
    """Return the angle shift whose curvature matches that of the bound for amplitudes."""
    columns = torch.cat([*jacobian(state, x)]).norm(dim=0)
    step = (radii * columns).norm(dim=1).minimum(length * (columns * stretch).max())
    return math.sqrt(2) * (step / state.detach().norm(dim=1))[:, None]  # type: ignore[no-any-return]
