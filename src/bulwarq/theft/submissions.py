"""What a provider is sent, found by running the model on a backend that keeps it all."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from bulwarq.backends import Simulator
from bulwarq.backends.base import OutcomeReader, StandIn
from bulwarq.circuits import Circuit, Slot
from bulwarq.circuits.outcomes import Observables, Outcomes
from bulwarq.circuits.paulis import z_strings


@dataclass(frozen=True)
class Submission:
    """One request to a backend. A row may run the circuit many times, such as once per image patch."""

    circuit: Circuit
    observables: Observables
    angles: Tensor  # [rows, repeats, slots]
    start: Tensor | None  # [rows, repeats, amplitudes]

    def simulate(self, observables: Observables | None = None) -> Tensor:
        """Return exact values [rows, repeats, observables], by default of those that the owner asked for."""
        start = None if self.start is None else self.start.flatten(0, 1)
        values = Simulator().expectations(
            self.circuit, self.angles.flatten(0, 1), observables or self.observables, state=start
        )
        return values.reshape(*self.angles.shape[:2], -1)

    @cached_property
    def results(self) -> Tensor:
        return self.simulate()

    @property
    def fidelities(self) -> Tensor:
        """One value for each circuit, [rows, repeats], which for a kernel is its fidelity.

        That is the chance of reading zeros, or the mean of the Pauli strings that make up its projector.
        """
        return self.results[:, :, 0] if isinstance(self.observables, Outcomes) else self.results.mean(2)

    def shots(self) -> Tensor:
        """All that the bit strings reveal: every Z string up to 6 qubits, and those of one or two beyond."""
        n_qubits = self.circuit.n_qubits
        strings = z_strings(n_qubits, 6 if n_qubits <= 6 else 2)
        if isinstance(self.observables, Outcomes):
            return torch.cat([self.results, self.simulate(strings)], 2)
        strings = tuple(dict.fromkeys(self.observables + strings))
        return self.results if strings == self.observables else self.simulate(strings)

    def numbers(self) -> Tensor:
        """Return the angles and then the start amplitudes, as real numbers [rows, repeats, count]."""
        if self.start is None:
            return self.angles
        start = torch.nn.functional.normalize(self.start, dim=2)
        return torch.cat(
            [self.angles, torch.view_as_real(start).flatten(2) if start.is_complex() else start], 2
        )

    def picked(self, index: Any) -> Self:
        """Keep some rows or repeats."""
        return replace(
            self, angles=self.angles[index], start=None if self.start is None else self.start[index]
        )

    def redrawn(self) -> Self:
        """Redraw all that is the same for every row. What repeats share, such as a filter, stays shared."""
        operations = [
            replace(op, angles=tuple(a if isinstance(a, Slot) else float(_angles(1)) for a in op.angles))
            for op in self.circuit.operations
        ]
        start = self.start
        if start is not None and (start == start[0]).all():
            start = _shared_like(start[0], torch.randn_like(start[0])).expand_as(start)
        first = self.angles[0]
        angles = self.angles.where((self.angles != first).any(0), _shared_like(first, _angles(*first.shape)))
        return replace(self, circuit=Circuit(self.circuit.n_qubits, operations), angles=angles, start=start)


class Provider(StandIn, OutcomeReader):
    """Keeps what it is sent for one batch of rows, and runs it. A later circuit may depend on the results."""

    def __init__(self, n_rows: int, change: Callable[[Submission], Submission] | None = None) -> None:
        self.submissions: list[Submission] = []
        self._n_rows, self._change = n_rows, change

    def answer(self, circuit: Circuit, angles: Tensor, observables: Observables, state: Any) -> Tensor:
        by_row = self._n_rows, len(angles) // self._n_rows
        start = None if state is None else state.expand(len(angles), -1).unflatten(0, by_row)
        sent = Submission(circuit, observables, angles.unflatten(0, by_row), start)
        self.submissions.append(self._change(sent) if self._change else sent)
        return self.submissions[-1].results.flatten(0, 1)


def _angles(*shape: int) -> Tensor:
    return 2 * math.pi * torch.rand(shape)


def _shared_like(old: Tensor, new: Tensor) -> Tensor:
    return new.where((old != old[0]).any(0), new[0])
