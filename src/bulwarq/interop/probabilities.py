"""Telling a lone probability from a lone logit. Read as a logit, it would be for class 1 on every input."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bulwarq.backends import Simulator
from bulwarq.circuits import Circuit
from bulwarq.models.imported import Imported
from bulwarq.models.outputs import leaves_0_to_1
from bulwarq.models.seeding import seeded

_ROWS, _REDRAWS, _ROUNDING = 64, 4, 1e-6


@torch.no_grad()
def gives_probability(model: Imported, sample: Tensor) -> bool:
    """Say whether the output stays from 0 to 1 when the weights and the measured states are drawn anew."""
    probe = copy.deepcopy(model).cpu().on(_AnyState())
    rows = sample.cpu().expand(_ROWS, *sample.shape)
    outputs = []
    with seeded(0):
        for _ in range(1 + _REDRAWS):
            outputs.append(probe(rows))
            probe.program.weight.normal_(std=3)
    seen = torch.cat(outputs)
    return bool(seen.isfinite().any()) and not leaves_0_to_1(seen, _ROUNDING)


class _AnyState(Simulator):
    """Measures random product states in place of the circuit's."""

    def expectations(self, circuit: Circuit, angles: Any, observables: Sequence[str], **_: Any) -> Tensor:
        # A row's qubits lean to one axis, or a long Pauli string would always be near zero.
        leaning = torch.rand(len(angles), 1, 3) ** 16
        bloch = F.normalize(leaning * torch.randn(len(angles), circuit.n_qubits, 3), dim=-1, eps=1e-30)
        letters = torch.tensor([list(map("IXYZ".index, string)) for string in observables])
        return F.pad(bloch, (1, 0), value=1)[:, torch.arange(circuit.n_qubits), letters].prod(-1).to(angles)
