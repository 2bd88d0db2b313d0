"""Small models whose worst cases are known, for testing attacks."""

import torch
from torch import nn

from bulwarq.threats import InputLimits


class Wrapped(nn.Module):
    """`function(x)` as a module that owns `parts`."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x)


def linear_task(n_classes=4, shape=(12,), n_rows=60, seed=0):
    """Return a linear model, rows in [0, 1] of which many touch a bound, and the model's own labels."""
    generator = torch.Generator().manual_seed(seed)
    x = (1.4 * torch.rand(n_rows, *shape, generator=generator) - 0.2).clamp(0, 1)
    layer = nn.Linear(x[0].numel(), n_classes)
    layer.weight.data = torch.randn(layer.weight.shape, generator=generator)
    layer.bias.data = -layer.weight.data.sum(1) / 2
    model = nn.Sequential(nn.Flatten(), layer)
    return model, x, model(x).argmax(1)


def margins(logits, y):
    return logits.gather(1, y[:, None])[:, 0] - logits.scatter(1, y[:, None], -torch.inf).amax(1)


def worst_margins(model, x, y, norm, eps):
    """Return a linear task's exact worst margins within [0, 1], by bisection on the Lagrange multiplier."""
    weight, rows = model[1].weight.detach().double(), x.flatten(1).double()[:, None]
    gain = weight - weight[y, None]  # [rows, rivals, features]
    step = (eps * gain.sign()).clamp(-rows, 1 - rows)
    if norm == "l2":
        low, high = (torch.full((*gain.shape[:2], 1), end, dtype=torch.float64) for end in (0, 1e6))
        for _ in range(80):
            middle = (low + high) / 2
            step = (middle * gain).clamp(-rows, 1 - rows)
            inside = step.norm(dim=2, keepdim=True) <= eps
            low, high = middle.where(inside, low), high.where(inside, middle)
    return margins(model(x).detach() + (gain * step).sum(2), y)


def limited(module, bounds, fixed=()):
    """Return `module` as one that states the limits of its inputs."""
    wrapper = type("Limited", (Wrapped, InputLimits), {})(module, module)
    wrapper.bounds, wrapper.fixed_features = bounds, fixed
    return wrapper
