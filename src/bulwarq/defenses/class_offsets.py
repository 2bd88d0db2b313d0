"""Per-class offsets of the logits, which certified training frees at first and then takes away.

One step on a circuit's biases moves all logits by far more than the signal in them. So the loss lets each
class take an offset, at a quadratic penalty. A weak penalty lets training see past those moves, and a
strong one at the end makes the model's own logits right. No proof depends on a constant here.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

# The penalty starts at _FIRST_PENALTY / sharpness^2 and rises geometrically to _LAST_PENALTY, which grows
# in proportion as sharpness falls below _REFERENCE_SHARPNESS. Higher values hold the offsets nearer zero.
_FIRST_PENALTY, _LAST_PENALTY, _REFERENCE_SHARPNESS = 0.1, 0.01, 1000
_RAMP_POWER = 4  # of the progress of training; a higher power keeps the penalty weak for longer
# Steps of gradient descent on the offsets, for each batch and for the final correction. More get closer.
_STEPS_PER_BATCH, _STEPS_PER_CORRECTION = 10, 300
_LOSS_CURVATURE = 0.5  # assumed along an offset, over the number of classes; higher takes shorter steps
_NEWTON_ROUNDS = 8  # the most sets of weights that the final correction tries
_MIN_LOSS_GAIN = 0.1  # it stops below this gain, which its few rows cannot judge; higher stops sooner
_SINGULAR_CUTOFF = 1e-4  # it ignores directions this much weaker than the strongest; higher ignores more


def loss_with_offsets(logits: Tensor, y: Tensor, mean: Tensor, sharpness: float, progress: float) -> Tensor:
    """Return the least of cross_entropy(logits + u) + penalty |u|^2 / 2 over an offset u for each class.

    `mean` is the model's mean logit for each class, and the search for u starts by cancelling it.
    """
    first, last = _FIRST_PENALTY / sharpness**2, _LAST_PENALTY * max(1, _REFERENCE_SHARPNESS / sharpness)
    penalty: float = first * (last / first) ** (progress**_RAMP_POWER)
    offsets = _best_offsets(logits, y, mean, penalty, _STEPS_PER_BATCH)
    offsets = offsets + mean.detach() - mean  # so that inexact offsets leak no gradient through the mean
    return F.cross_entropy(logits + offsets, y) + penalty / 2 * offsets.square().sum()


def absorb_offsets(weights: list[nn.Parameter], y: Tensor, run: Callable[[], tuple[Tensor, Tensor]]) -> None:
    """Move `weights` by Newton's method until offsets would gain little, and keep the best that were seen.

    `run` returns the logits and their means for the weights as they are.
    """
    best_loss, best_weights = math.inf, parameters_to_vector(weights).detach()
    for _ in range(_NEWTON_ROUNDS):
        with torch.enable_grad():
            logits, mean = run()
            gradients = [
                torch.autograd.grad(one, weights, retain_graph=True, materialize_grads=True) for one in mean
            ]
        with torch.no_grad():
            current, loss = parameters_to_vector(weights), float(F.cross_entropy(logits, y))
            if loss < best_loss:
                best_loss, best_weights = loss, current
            offsets = _best_offsets(logits, y, mean, 0, _STEPS_PER_CORRECTION)
            if not loss > F.cross_entropy(logits + offsets, y) + _MIN_LOSS_GAIN:  # NaN stops it too
                break
            jacobian = torch.stack([torch.cat([part.flatten() for part in row]) for row in gradients])
            _assign(weights, current + torch.linalg.pinv(jacobian, rtol=_SINGULAR_CUTOFF) @ offsets)
    _assign(weights, best_weights)


@torch.no_grad()
def _best_offsets(logits: Tensor, y: Tensor, mean: Tensor, penalty: float, steps: int) -> Tensor:
    n_classes = logits.shape[1]
    offsets, frequencies = -mean, F.one_hot(y, n_classes).to(logits).mean(0)
    for _ in range(steps):
        gradient = (logits + offsets).softmax(1).mean(0) - frequencies + penalty * offsets
        offsets = offsets - gradient / (_LOSS_CURVATURE / n_classes + penalty)
    return offsets


@torch.no_grad()
def _assign(weights: list[nn.Parameter], values: Tensor) -> None:
    for weight, own in zip(weights, values.split([weight.numel() for weight in weights]), strict=True):
        weight.copy_(own.view_as(weight))
