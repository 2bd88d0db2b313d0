"""Reading a module's output: logits or probabilities, one for each class or a lone one for two."""

import torch
import torch.nn.functional as F
from torch import Tensor


def class_logits(output: Tensor) -> Tensor:
    """Return a module's output as [B, classes]. A single output is class 1's lead over class 0."""
    if output.shape[1:] in ((), (1,)):
        return F.pad(output.reshape(-1, 1), (1, 0))
    return output


def both_probabilities(outputs: Tensor) -> Tensor:
    """Return probabilities as [B, classes]. A lone one is that of class 1."""
    if outputs.shape[1:].numel() > 1:
        return outputs
    return torch.stack([1 - outputs.flatten(), outputs.flatten()], 1)


def class_probabilities(output: Tensor) -> Tensor:
    """Return a module's output as float64 probabilities. Rows that all are probabilities stay as they are."""
    return output.double() if are_probabilities(output) else class_logits(output).double().softmax(1)


def loss_logits(output: Tensor) -> Tensor:
    """Return a module's output as a loss needs it: logits, or the logarithms of probabilities."""
    return (output + 1e-12).log() if are_probabilities(output) else class_logits(output)


def are_probabilities(output: Tensor, tolerance: float = 1e-5) -> bool:
    """Say whether every row holds a chance for each class. Values cannot tell that of a lone output."""
    scores = output.detach()
    if scores.shape[1:] in ((), (1,)) or not scores.numel() or scores.min().item() < 0:
        return False
    return bool(((scores.sum(1) - 1).abs() <= tolerance).all())


def leaves_0_to_1(output: Tensor, rounding: float = 1e-5) -> bool:
    """Say whether some value shows that this is no probability. NaN shows nothing."""
    return bool(((output - 0.5).abs() > 0.5 + rounding).any())
