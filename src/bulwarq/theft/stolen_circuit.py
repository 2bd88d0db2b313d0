"""What a provider holds after running a share, and the same from a share that was never trained."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from bulwarq.backends import Simulator
from bulwarq.circuits import Circuit, Slot
from bulwarq.circuits.outcomes import Observables, Outcomes
from bulwarq.circuits.paulis import z_strings
from bulwarq.models.quantum import QuantumClassifier


@dataclass(frozen=True)
class StolenCircuit:
    """A circuit with its angles for every row. The thief simulates it, so shots and noise do not hinder."""

    circuit: Circuit
    observables: Observables
    angles: Tensor
    start: Tensor | None
    head: Callable[[Tensor], Tensor] | None  # it stays at home, unless the access audited includes it
    learned_encoding: bool  # whether the angles that vary with the input were shaped by training

    @classmethod
    def of(cls, share: QuantumClassifier, rows: Tensor) -> Self:
        angles, start = share.encode(rows)
        return cls(
            share.circuit,
            share.observables,
            angles,
            None if start is None else start.expand(len(rows), -1),
            head=share.standalone_head(),
            learned_encoding=not share.fixed_encoding and start is None,
        )

    @classmethod
    def untrained(cls, share: QuantumClassifier, rows: Tensor) -> Self:
        """Keep the share's structure and its label-free front, and redraw all that may have been learned."""
        blank = copy.deepcopy(share)
        for weight in blank.parameters():
            weight.copy_(torch.randn_like(weight) * weight.square().mean().sqrt())
        stolen = cls.of(blank, rows)
        constant = (stolen.angles == stolen.angles[0]).all(0)
        operations = [
            replace(
                op, angles=tuple(a if isinstance(a, Slot) else float(_random_angles(1)) for a in op.angles)
            )
            for op in stolen.circuit.operations
        ]
        circuit = Circuit(stolen.circuit.n_qubits, operations)
        return replace(
            stolen, circuit=circuit, angles=stolen.angles.where(~constant, _random_angles(len(constant)))
        )

    @cached_property
    def outputs(self) -> Tensor:
        """The expectations that the owner asked for."""
        return Simulator().expectations(self.circuit, self.angles, self.observables, state=self.start)

    @cached_property
    def shots(self) -> Tensor:
        """All that the bit strings reveal: every Z string up to 6 qubits, and those of one or two beyond."""
        n_qubits = self.circuit.n_qubits
        strings = z_strings(n_qubits, 6 if n_qubits <= 6 else 2)
        if isinstance(self.observables, Outcomes):
            values = Simulator().expectations(self.circuit, self.angles, strings, state=self.start)
            return torch.cat([self.outputs, values], 1)
        strings = tuple(dict.fromkeys(self.observables + strings))
        if strings == self.observables:
            return self.outputs
        return Simulator().expectations(self.circuit, self.angles, strings, state=self.start)

    def shifted(self, rows: Tensor, shifts: Tensor) -> Tensor:
        """Return outputs [runs, rows, observables], each run adding its own `shifts` to the angles."""
        n_rows = len(self.angles)  # a run with few labels draws the same rows many times over
        pairs, places = (rows + n_rows * torch.arange(len(rows))[:, None]).unique(return_inverse=True)
        angles = shifts.index_select(0, pairs // n_rows).add_(self.angles.index_select(0, pairs % n_rows))
        start = None if self.start is None else self.start[pairs % n_rows]
        values = Simulator().expectations(self.circuit, angles, self.observables, state=start)
        return values.index_select(0, places.flatten()).reshape(*rows.shape, -1)


def _random_angles(count: int) -> Tensor:
    return 2 * math.pi * torch.rand(count)
