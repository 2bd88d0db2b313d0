"""Sending QNodes' circuits to a tracer."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bulwarq.arguments.extras import needs_extra
from bulwarq.interop.numpy.arrays import tensor_of, unwrapped
from bulwarq.interop.pennylane import internals
from bulwarq.interop.pennylane.decomposition import decomposed
from bulwarq.interop.pennylane.measurements import recorded_results
from bulwarq.interop.pennylane.tapes import read_tape, wire_order
from bulwarq.program.tracer import Tracer, users_line

with needs_extra("pennylane"):
    import pennylane as qml

_PREPARATIONS = qml.StatePrep, qml.MottonenStatePreparation


class CircuitRecorder:
    """Makes PennyLane build operators that a tracer can follow, and hands it their tapes."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._lines: dict[int, tuple[Any, str]] = {}  # by an operator's id, which holding it keeps from reuse

    @contextmanager
    def patching(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(internals.patched_construction(self._construct))
            stack.enter_context(internals.patched_state_preparation(self._amplitudes))
            stack.enter_context(internals.patched_mottonen_angles(self._mottonen_angles))
            # Written for JAX, this is how PennyLane learns that it must not branch on a value.
            stack.enter_context(internals.patched_is_abstract(self._is_abstract))
            yield

    def run(self, tape: Any, device_wires: Any) -> Any:
        """Record a unitary tape, which may use more wires than its device has."""
        opening, others = self._opening(tape.operations)
        gates = [gate for operation in others for gate in self._gates(operation)]
        added = [wire for wire in tape.wires if wire not in (device_wires or ())]
        wires = (*(device_wires or ()), *wire_order(added))
        call = read_tape(qml.tape.QuantumScript(opening + gates), wires, torch.float64)
        return recorded_results(call, tape.measurements, self._tracer)

    def _is_abstract(self, original: Any, tensor: Any, like: Any = None) -> bool:
        return self._tracer.follows(unwrapped(tensor)) or original(tensor, like)

    def _construct(self, original: Any, kind: type, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = tuple(map(self._parameter, args)), {k: self._parameter(x) for k, x in kwargs.items()}
        with self._tracer.blaming(f"qml.{kind.__name__}"):
            if issubclass(kind, qml.BasisState) and self._tracer.follows([*args, *kwargs.values()]):
                state, wires, *_ = inspect.signature(kind).bind(*args, **kwargs).args
                bits = self._bits(state, len(qml.wires.Wires(wires)))
                operator = original(kind, bits, wires)
                operator.data = (bits,)  # as integers, they would give angles in single precision
            else:
                operator = original(kind, *args, **kwargs)
        self._lines[id(operator)] = operator, users_line()
        return operator

    def _parameter(self, thing: Any) -> Any:
        """Give PennyLane a tensor, whatever the user's code holds. It would read a list into NumPy."""
        thing = unwrapped(thing)
        return tensor_of(thing) if self._tracer.follows(thing) else thing

    def _bits(self, state: Tensor, n_wires: int) -> Tensor:
        """PennyLane refuses all but bits, so attacks must leave them fixed. Others go to the nearest bit."""
        self._tracer.fix_inputs(state)
        if state.ndim:
            return state.double().round().clamp(0, 1)
        return ((state.double() + 0.5) / 2.0 ** torch.arange(n_wires).flip(0)).floor() % 2

    def _amplitudes(
        self, original: Any, state: Any, wires: Any, pad_with: Any, normalize: bool, validate_norm: bool
    ) -> Any:
        """Leave the division by the norm to our backends, so that amplitudes stay affine for proofs."""
        if not self._tracer.follows(state):
            return original(state, wires, pad_with, normalize, validate_norm)
        return F.pad(state, (0, 2 ** len(qml.wires.Wires(wires)) - state.shape[-1]), value=pad_with or 0)

    def _mottonen_angles(self, original: Any, amplitudes: Any, n_wires: int, level: int) -> Any:
        """PennyLane's arcsine of a root gives the same angles, but no gradient where an amplitude is 0."""
        if not self._tracer.follows(amplitudes):
            return original(amplitudes, n_wires, level)
        norms = torch.linalg.vector_norm(amplitudes.unflatten(-1, (-1, 2, 2 ** (level - 1))), dim=-1)
        return 2 * torch.atan2(norms[..., 1], norms[..., 0])

    def _opening(self, operations: list[Any]) -> tuple[list[Any], list[Any]]:
        """Join the varying states that are prepared on unused wires into one, and return it and the rest.

        A fixed state becomes gates, which leaves the angles' certificates in force.
        """
        state, wires, others = None, [], []
        used: set[Any] = set()
        for operation in operations:
            varies = isinstance(operation, _PREPARATIONS) and self._tracer.follows(operation.data)
            if varies and used.isdisjoint(operation.wires):
                part = operation.data[0]
                state = part if state is None else (state[..., None] * part[..., None, :]).flatten(-2)
                wires += operation.wires
            else:
                others.append(operation)
            used.update(() if isinstance(operation, qml.Barrier) else operation.wires)
        return [] if state is None else [qml.StatePrep(state, wires)], others

    def _gates(self, operation: Any) -> list[Any]:
        _, line = self._lines.get(id(operation), (None, ""))
        with self._tracer.blaming(f"qml.{operation.name}", line):
            try:
                gates = decomposed(qml.tape.QuantumScript([operation]), None, keep_state=False).operations
            except qml.exceptions.DeviceError:
                self._tracer.refuse("has an operation with no decomposition", "Write it in simpler gates")
            gates = [gate for gate in gates if not isinstance(gate, qml.GlobalPhase)]
            for gate in gates:
                self._tracer.check_real([x for x in gate.data if self._tracer.follows(x)])
        return gates


class TracingDevice(qml.devices.Device):  # type: ignore[misc]
    """Passes tapes on as they are, with their tensors."""

    def __init__(self, wires: Any, recorder: CircuitRecorder) -> None:
        super().__init__(wires=wires)
        self._recorder = recorder

    def supports_derivatives(self, execution_config: Any = None, circuit: Any = None) -> bool:
        return True

    def execute(self, circuits: Any, execution_config: Any = None) -> tuple[Any, ...]:
        return tuple(self._recorder.run(tape, self.wires) for tape in circuits)
