"""Gradients from measurements alone: the parameter-shift rule and SPSA.

Both measure pairs of points on either side of each row. A `Probe` lists those points and how the
differences combine, so a whole batch's gradient is one request to the backend.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from bulwarq.arguments.settings import check_fields
from bulwarq.arguments.tensors import unit_rows
from bulwarq.circuits import GATES, Circuit, Factor, Slot
from bulwarq.circuits.angles import reduced_constant
from bulwarq.circuits.outcomes import Observables
from bulwarq.errors import InputError, LimitError, UnsupportedError

Measure = Callable[[Circuit, Tensor, Observables, Tensor | None], Tensor]

MAX_POINT_VALUES = 2**27  # angles and amplitudes in one gradient's circuits

# For a generator with 2 or 3 evenly spaced eigenvalues, span 1: f' = sum of weight * (f(+shift) - f(-shift)).
_SHIFT_RULES = {
    2: [(math.pi / 2, 1 / 2)],
    3: [(math.pi / 2, (2 + math.sqrt(2)) / 8), (3 * math.pi / 2, (math.sqrt(2) - 2) / 8)],
}


@dataclass(frozen=True, kw_only=True)
class Spsa:
    """Simultaneous perturbation: two circuits per row and random direction, however many angles there are."""

    step: Annotated[float, Field(gt=0, le=math.pi / 2)] = 0.2
    directions: PositiveInt = 1

    def __post_init__(self) -> None:
        check_fields(self)


MethodName = Literal["parameter-shift", "spsa"] | Spsa


def method_named(gradient: MethodName) -> MethodName:
    """Return the method that a backend's `gradient=` asks for."""
    if gradient == "spsa":
        return Spsa()
    if gradient != "parameter-shift" and not isinstance(gradient, Spsa):
        raise InputError(f"There is no gradient method {gradient!r}. Choose 'parameter-shift' or 'spsa'.")
    return gradient


class Probe(NamedTuple):
    """Points centre +- steps [B, P, D]. The gradient is the sum over P of weights * (f(+) - f(-))."""

    steps: Tensor
    weights: Tensor


class Untied(NamedTuple):
    """A circuit in which slot k is used once, in `factors[k]`, and takes its angle from `sources[k]`."""

    circuit: Circuit
    sources: list[int]
    factors: list[Factor]


@lru_cache(maxsize=256)
def untie(circuit: Circuit) -> Untied:
    """Give every occurrence of a slot its own, since a shift rule holds for one gate at a time."""
    sources: list[int] = []
    operations, factors = [], []
    for operation in circuit.operations:
        angles = [a if isinstance(a, Slot) else reduced_constant(a) for a in operation.angles]
        for factor in GATES[operation.gate].factors:
            if factor.angle is not None and isinstance(slot := angles[factor.angle], Slot):
                angles[factor.angle] = Slot(len(sources))
                sources.append(slot.index)
                factors.append(factor)
        operations.append(replace(operation, angles=tuple(angles)))
    return Untied(Circuit(circuit.n_qubits, operations), sources, factors)


@dataclass(frozen=True)
class Estimator:
    """Makes `measure`, which has no derivative of its own, differentiable in torch."""

    measure: Measure
    method: MethodName
    rng: "np.random.Generator"
    untied: Untied
    observables: Observables
    wrt: Sequence[int] | None

    def __call__(self, angles: Tensor, start: Tensor | None) -> Tensor:
        start = None if start is None else unit_rows(start)
        return _Measured.apply(self, angles[:, self.untied.sources], start)  # type: ignore[no-any-return, no-untyped-call]

    def shifted(self) -> dict[int, Factor]:
        """Return the untied slots that need a gradient, each with its factor."""
        _, sources, factors = self.untied
        wanted = set(sources if self.wrt is None else map(int, self.wrt))
        return {slot: factors[slot] for slot, source in enumerate(sources) if source in wanted}

    def count_points(self, n_amplitudes: int = 0) -> int:
        """Return how many points one row's gradient measures, if it also covers so many real amplitudes."""
        pairs = sum(len(_SHIFT_RULES[len(factor.spectrum)]) for factor in self.shifted().values())
        if isinstance(self.method, Spsa):
            return 2 * self.method.directions * (bool(pairs) + bool(n_amplitudes))
        return 2 * (pairs + n_amplitudes)

    def probe_angles(self, angles: Tensor) -> Probe:
        (n_rows, n_slots), slots = angles.shape, self.shifted()
        if slots and isinstance(self.method, Spsa):
            signs = angles.new_zeros(n_rows, self.method.directions, n_slots)
            signs[:, :, list(slots)] = self._signs(n_rows, self.method.directions, len(slots)).to(signs)
            # Dividing by the step's sine, not the step, makes a lone Pauli rotation exact.
            scale = 2 * math.sin(self.method.step) * self.method.directions
            return Probe(signs * self.method.step, signs / scale)
        terms = [
            (slot, shift / factor.span, weight * factor.span)
            for slot, factor in slots.items()
            for shift, weight in _SHIFT_RULES[len(factor.spectrum)]
        ]
        table = angles.new_tensor(terms).view(len(terms), 3)
        chosen = table[:, :1] == torch.arange(n_slots, device=angles.device)
        return Probe(*((chosen * table[:, k, None]).expand(n_rows, -1, -1) for k in (1, 2)))

    def probe_start(self, start: Tensor) -> Probe:
        """For a unit t at right angles to the start s, the slope along t is exactly f(s + t) - f(s - t)."""
        parts = torch.view_as_real(start).flatten(1) if start.is_complex() else start
        n_rows, size = parts.shape
        if isinstance(self.method, Spsa):
            directions = self._signs(n_rows, self.method.directions, size).to(parts)
            weight = 1 / self.method.directions
        else:
            directions, weight = torch.eye(size).to(parts).expand(n_rows, -1, -1), 1.0
        tangents = directions - directions @ parts[:, :, None] * parts[:, None]
        lengths = tangents.norm(dim=2, keepdim=True)
        probe = Probe(tangents / lengths.clamp(min=1e-4), directions * lengths.clamp(min=1e-4) * weight)
        if start.is_complex():
            return Probe(*(torch.view_as_complex(t.unflatten(2, (-1, 2)).contiguous()) for t in probe))
        return probe

    def _signs(self, *shape: int) -> Tensor:
        return torch.from_numpy(self.rng.integers(0, 2, shape) * 2 - 1)


class _Measured(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, estimator: Estimator, angles: Tensor, start: Tensor | None) -> Tensor:
        ctx.estimator = estimator
        ctx.save_for_backward(angles, start)
        return estimator.measure(estimator.untied.circuit, angles, estimator.observables, start)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise UnsupportedError(
                "A measured gradient has no derivative of its own, so create_graph=True cannot work here. "
                "Take higher derivatives on bq.Simulator()."
            )
        _, for_angles, for_start = ctx.needs_input_grad
        estimator = ctx.estimator if for_angles else replace(ctx.estimator, wrt=())
        circuit, observables = estimator.untied.circuit, estimator.observables
        rows = cotangent.any(1).nonzero()[:, 0]  # the others would be paid for and multiplied by zero
        angles, start = (None if t is None else t[rows] for t in ctx.saved_tensors)
        assert angles is not None
        n_parts = 0 if start is None else start.shape[1] * (1 + start.is_complex())
        n_points = len(rows) * estimator.count_points(n_parts * for_start)
        if n_points * (angles.shape[1] + n_parts) > MAX_POINT_VALUES:
            raise LimitError(
                f"This gradient takes {n_points:,} circuits of {angles.shape[1] + n_parts:,} numbers each, "
                f"and a request holds {MAX_POINT_VALUES:,} numbers. Use smaller batches, or gradient='spsa'."
            )
        by_angle, by_start = estimator.probe_angles(angles), None
        n_angle_pairs, steps, starts = by_angle.steps.shape[1], by_angle.steps, None
        if start is not None:
            tangents = start.new_zeros(len(rows), n_angle_pairs, start.shape[1])
            if for_start:
                by_start = estimator.probe_start(start)
                tangents = torch.cat([tangents, by_start.steps], 1)
                steps = torch.nn.functional.pad(steps, (0, 0, 0, by_start.steps.shape[1]))
            starts = torch.nn.functional.normalize(_either_side(start, tangents))
        values = estimator.measure(circuit, _either_side(angles, steps), observables, starts)
        plus, minus = values.view(len(rows), steps.shape[1], 2, len(observables)).unbind(2)
        slopes = ((plus - minus) @ cotangent[rows, :, None]).tensor_split([n_angle_pairs], 1)
        gradients = [
            None
            if probe is None
            else saved.new_zeros(saved.shape).index_copy(0, rows, (s * probe.weights).sum(1))
            for saved, probe, s in zip(ctx.saved_tensors, (by_angle, by_start), slopes, strict=True)
        ]
        return None, *gradients


def _either_side(centres: Tensor, steps: Tensor) -> Tensor:
    return torch.stack([centres[:, None] + steps, centres[:, None] - steps], 2).flatten(0, 2)
