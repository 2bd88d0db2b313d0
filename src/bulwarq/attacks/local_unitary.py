"""An attack on states by one layer of one-qubit rotations (Lu, Duan and Deng, arXiv:2001.00030)."""

import math

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor

from bulwarq.arguments.states import complex_rows, real_rows
from bulwarq.arguments.tensors import unit_rows
from bulwarq.attacks.base import Attack
from bulwarq.attacks.judge import Lowest
from bulwarq.attacks.problem import LOSSES, LossName, Problem
from bulwarq.errors import InputError
from bulwarq.threats import Infidelity, Threat

_SHRINKS = 16  # the last one leaves no rotation at all


class LocalUnitary(Attack):
    """Rotates each qubit about an axis of its own, by at most `max_angle` radians on the Bloch sphere.

    The first run starts from no rotation, and `restarts` more start at random. Where the paper bounds only
    the angles, the layer here also stays within the threat. It does so by shrinking its angles, so that the
    judge changes nothing but the global phase.
    """

    max_angle: NonNegativeFloat | None = None
    steps: PositiveInt = 40
    restarts: NonNegativeInt = 2
    loss: LossName = "cross-entropy"

    def check(self, threat: Threat) -> None:
        if not isinstance(threat, Infidelity):
            raise InputError(
                f"LocalUnitary rotates the qubits of a state, and {type(threat).__name__} is a threat to "
                "real features. Give states and a threat such as Infidelity(0.05), or use PGD."
            )

    def propose(self, problem: Problem) -> Tensor:
        best = Lowest(problem.ball.centre)
        for run in range(1 + self.restarts):
            self._climb(problem, best, at_random=run > 0)
        return best.points

    def _climb(self, problem: Problem, best: Lowest, *, at_random: bool) -> None:
        """Follow the gradient in the angles, [B, qubits, 3], sliding along the edge of the threat."""
        ball, limit = problem.ball, math.pi if self.max_angle is None else min(self.max_angle, math.pi)
        states, allowed = unit_rows(complex_rows(ball.centre.double())), ball.radius.double()[:, :, None]
        n_qubits = states.shape[1].bit_length() - 1
        reach = (2 * allowed.sqrt().asin()).clamp(max=limit * math.sqrt(n_qubits))
        angles = at_random * reach * _unit(problem.uniform(len(states), n_qubits, 3).double() - 0.5)
        for step in range(self.steps + 1):
            angles = _shrunk(states, angles * (limit / _lengths(angles)).clamp(max=1), allowed)
            moved = _rotated(states, angles.requires_grad_())
            points, used = real_rows(moved), _infidelity(states, moved)
            rounded = points.detach().to(ball.centre)
            logits, gradient = problem.slope(rounded, LOSSES[self.loss])
            best.offer(rounded, problem.goal.margin(logits))

            (uphill,) = torch.autograd.grad(points, angles, gradient.double(), retain_graph=True)
            (outwards,) = torch.autograd.grad(used.sum(), angles)
            change = reach * (1 + math.cos(math.pi * step / self.steps)) / 2 * _unit(uphill)
            excess = (used.detach() + _dot(outwards, change) - allowed).clamp(min=0)
            angles = (
                angles.detach() + change - (outwards * excess / _dot(outwards, outwards)).nan_to_num(0, 0, 0)
            )


def _rotated(states: Tensor, angles: Tensor) -> Tensor:
    """Apply exp(-i (a X + b Y + c Z) / 2) to each qubit, where (a, b, c) are its three angles."""
    lengths = _lengths(angles)
    w, (x, y, z) = (lengths[..., 0] / 2).cos(), (angles * (lengths / 2).sin() / lengths).unbind(-1)
    gates = torch.complex(torch.stack([w, -y, y, w], -1), torch.stack([-z, -x, -x, z], -1))
    for gate in gates.unflatten(-1, (2, 2)).unbind(1):  # each acts on the first qubit, which then goes last
        states = (gate @ states.unflatten(1, (2, -1))).mT.flatten(1)
    return states


def _shrunk(states: Tensor, angles: Tensor, allowed: Tensor) -> Tensor:
    """Scale each row's angles down until its infidelity is allowed, giving up more at each attempt."""
    for attempt in range(1, _SHRINKS + 1):
        used = _infidelity(states, _rotated(states, angles))
        if not (used > allowed).any():
            break
        angles = angles.where(
            used <= allowed, angles * (allowed / used).sqrt() * (1 - 2 ** (attempt - _SHRINKS))
        )
    return angles


def _infidelity(states: Tensor, moved: Tensor) -> Tensor:
    return 1 - real_rows(torch.linalg.vecdot(states, moved)[:, None]).square().sum(1)[:, None, None]


def _lengths(angles: Tensor) -> Tensor:
    """Return each qubit's angle of rotation, in a form that has a gradient at zero."""
    return (angles.square().sum(-1, keepdim=True) + 1e-60).sqrt()


def _dot(one: Tensor, other: Tensor) -> Tensor:
    return (one * other).sum((1, 2), keepdim=True)


def _unit(angles: Tensor) -> Tensor:
    return (angles / _dot(angles, angles).sqrt()).nan_to_num(0, 0, 0)
