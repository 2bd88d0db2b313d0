"""The two forms of a change that all rows share. Both keep any flat row within the threat."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from bulwarq.arguments.states import complex_rows, real_rows
from bulwarq.arguments.tensors import unit_rows
from bulwarq.threats.balls import Ball
from bulwarq.threats.fidelity_ball import FidelityBall


@dataclass(frozen=True, eq=False)
class Shift:
    """One vector, added to each row. The sum is clipped to the bounds."""

    ball: Ball  # around any one row
    vector: Tensor  # [1, features]

    @classmethod
    def none(cls, ball: Ball) -> Self:
        return cls(ball[:1], torch.zeros_like(ball.centre[:1]))

    def __call__(self, rows: Tensor) -> Tensor:
        ball = self.ball.resized(self.ball.radius.expand(len(rows), 1)).moved_to(rows)
        return ball.project(rows + self.vector.to(rows))

    def stepped(self, rows: Tensor, gradient: Tensor, fraction: float) -> Self:
        """Move by a `fraction` of eps along `gradient`, which was taken at the changed rows."""
        (lower, upper), points = self.ball.bounds, self(rows)
        gradient = gradient.where(torch.where(gradient > 0, points < upper, points > lower), 0)
        unbounded = torch.full_like(lower, torch.inf)
        ball = replace(self.ball, centre=torch.zeros_like(self.vector), bounds=(-unbounded, unbounded))
        return replace(
            self, vector=ball.step(self.vector, gradient.sum(0, keepdim=True), fraction * ball.radius)
        )


@dataclass(frozen=True, eq=False)
class Unitary:
    """exp(iH), for a Hermitian H on a subspace.

    The eigenvalues of H lie within `angle` of zero, so every state keeps a fidelity of cos(angle)^2.
    """

    angle: float
    basis: Tensor  # [amplitudes, rank], with orthonormal columns
    generator: Tensor  # H in that basis

    @classmethod
    def none(cls, ball: FidelityBall, gradient: Tensor, rank: int) -> Self:
        """Start from the identity, on the subspace that holds most of the states and their gradients."""
        moving = gradient[gradient.any(1)].double()
        vectors = unit_rows(complex_rows(torch.cat([ball.centre.double(), moving])))
        basis = torch.linalg.svd(vectors.T, full_matrices=False).U[:, :rank]
        angle = float(ball.moved_to(ball.centre.float()).angle[0])  # so that it serves either precision
        return cls(angle, basis, basis.new_zeros(basis.shape[1], basis.shape[1]))

    @cached_property
    def _difference(self) -> Tensor:
        """exp(iH) less the identity, in the basis."""
        return torch.matrix_exp(1j * self.generator) - torch.eye(len(self.generator)).to(self.generator)

    @property
    def matrix(self) -> Tensor:
        return torch.eye(len(self.basis)).to(self.basis) + self.basis @ self._difference @ self.basis.mH

    def __call__(self, rows: Tensor) -> Tensor:
        states = complex_rows(rows.to(self.basis.device, torch.float64))
        return real_rows(states + states @ self.basis.conj() @ self._difference.T @ self.basis.T).to(rows)

    def stepped(self, rows: Tensor, gradient: Tensor, fraction: float) -> Self:
        """Move each eigenvalue by up to a `fraction` of `angle` along `gradient`, as `Shift` does."""
        leaf = self.generator.clone().requires_grad_()
        (slope,) = torch.autograd.grad(replace(self, generator=leaf)(rows.double()), leaf, gradient.double())
        values, vectors = torch.linalg.eigh(slope + slope.mH)
        signs = (values / (values.abs() + 1e-2 * values.abs().max())).nan_to_num(
            0
        )  # softened, to spare noise
        step = fraction * self.angle * (vectors * signs) @ vectors.mH
        values, vectors = torch.linalg.eigh(self.generator + step)
        return replace(self, generator=(vectors * values.clamp(-self.angle, self.angle)) @ vectors.mH)
