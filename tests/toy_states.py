"""Classifiers of states whose worst case is known by other means."""

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from torch import nn


def random_states(n_rows, n_qubits, seed=0, dtype=torch.complex64):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(n_rows, 2**n_qubits, dtype=torch.complex128, generator=generator)
    return (x / x.norm(dim=1, keepdim=True)).to(dtype)


def with_phases(x):
    return x * (1j * torch.arange(1, len(x) + 1, dtype=x.real.dtype)).exp()[:, None]


def infidelity(x, y):
    x, y = (each.to(torch.complex128) for each in (x, y))
    return 1 - ((x.conj() * y).sum(1).abs() / x.norm(dim=1) / y.norm(dim=1)).square()


class Observables(nn.Module):
    """Each logit is the expectation of a random observable. It takes nothing but states."""

    def __init__(self, n_qubits, n_classes, seed=0):
        super().__init__()
        size, generator = 2**n_qubits, torch.Generator().manual_seed(seed)
        parts = torch.randn(n_classes, size, size, 2, generator=generator)
        self.parts = nn.Parameter(parts / size**0.5)

    @property
    def observables(self):
        matrices = torch.view_as_complex(self.parts)
        return matrices + matrices.mH

    def forward(self, x):
        assert ((x.norm(dim=1) - 1).abs() < 1e-5).all()
        return torch.einsum("bi,cij,bj->bc", x.conj(), self.observables, x).real


def state_task(n_qubits=3, n_classes=3, n_rows=40):
    model, x = Observables(n_qubits, n_classes), random_states(n_rows, n_qubits, seed=1)
    return model, x, model(x).argmax(1)


def least_margins(observables, x, y, eps):
    """Solve the dual of the semidefinite program, which has one variable and no gap."""
    observables = observables.detach().to(torch.complex128).numpy()

    def least(state, margin):
        def bound(weight):
            return (
                -weight * (1 - eps) - np.linalg.eigvalsh(margin - weight * np.outer(state, state.conj()))[0]
            )

        return -minimize_scalar(bound, bounds=(0, 20 * np.linalg.norm(margin, 2) / eps**0.5)).fun

    return torch.tensor(
        [
            min(least(state, observables[label] - rival) for rival in np.delete(observables, label, 0))
            for state, label in zip(x.to(torch.complex128).numpy(), y.tolist(), strict=True)
        ]
    )
