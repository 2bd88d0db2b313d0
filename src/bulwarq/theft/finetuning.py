"""Training stolen circuits further on the thief's labels. Every run is a row block of one batch."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from bulwarq.theft.draws import Draws
from bulwarq.theft.learners import probe_weights
from bulwarq.theft.stolen_circuit import StolenCircuit
from bulwarq.training import Adam

_STEPS = 20
_BATCH = 24
_SHARPNESS = 6.0  # turns a probe's scores, which lie near [0, 1], into logits
_ANGLE_RATE, _LAYER_RATE = 0.06, 0.2
_ANGLES_AT_ONCE = 2**22


def fine_tune(
    circuits: Sequence[StolenCircuit], draws: Draws, head: Callable[[Tensor], Tensor] | None = None
) -> Tensor:
    """Return classes [runs, test rows] after tuning every angle and a last linear layer.

    That layer follows the stolen `head`, if there is one, and starts from a linear probe.
    """

    def read(outputs: list[Tensor]) -> Tensor:
        joined = torch.cat(outputs, -1)
        if head is None:
            return joined
        return head(joined.flatten(0, -2)).reshape(*joined.shape[:-1], -1)

    before = read([stolen.outputs for stolen in circuits])
    mean, n_runs = before.mean(0), len(draws.known)
    gain = before.var(0, correction=0).sum().clamp_min(1e-12).rsqrt()
    weights, biases = (_SHARPNESS * part for part in probe_weights((before - mean) * gain, draws, 0.3))
    shifts = [torch.zeros(n_runs, sum(stolen.slots)) for stolen in circuits]

    def logits(rows: Tensor, runs: Tensor | slice) -> Tensor:
        values = read([stolen.shifted(rows, own[runs]) for stolen, own in zip(circuits, shifts, strict=True)])
        return torch.baddbmm(biases[runs], (values - mean) * gain, weights[runs])

    tuned = [tensor.requires_grad_() for tensor in (*shifts, weights, biases)]
    # A step moves every angle at once, so a longer circuit takes shorter ones.
    rates = [_ANGLE_RATE / max(own.shape[1], 1) ** 0.5 for own in shifts] + 2 * [_LAYER_RATE]
    optimisers = [Adam([tensor], rate) for tensor, rate in zip(tuned, rates, strict=True)]
    picks = [
        rows.gather(1, torch.randint(rows.shape[1], (len(rows), _STEPS * _BATCH))) for rows in draws.labelled
    ]
    with torch.enable_grad():
        for step, rows in enumerate(torch.cat(picks).split(_BATCH, 1)):
            loss = F.cross_entropy(logits(rows, slice(None)).mT, draws.y[rows], reduction="sum")
            gradients = torch.autograd.grad(loss, tuned, allow_unused=True)
            for tensor, gradient, optimiser, rate in zip(tuned, gradients, optimisers, rates, strict=True):
                tensor.grad = None if gradient is None else gradient.contiguous()
                optimiser.param_groups[0]["lr"] = rate * (1 - step / _STEPS)
                optimiser.step()
    test = torch.arange(draws.n_pool, len(draws.y))
    at_once = max(1, _ANGLES_AT_ONCE // (len(test) * max(1, *(own.shape[1] for own in shifts))))
    groups = torch.arange(n_runs).split(at_once)
    return torch.cat([logits(test.expand(len(runs), -1), runs).argmax(2) for runs in groups])
