"""Torch code that calls PennyLane's QNodes, as a source to import."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bulwarq.arguments.extras import needs_extra
from bulwarq.errors import BulwarqError, LimitError, UnsupportedError
from bulwarq.interop.numpy.arrays import holds_traced, tensor_of, unwrapped
from bulwarq.interop.numpy.tracing import for_caller, run_numpy
from bulwarq.interop.pennylane.decomposition import decomposed
from bulwarq.interop.pennylane.internals import (
    patched_construction,
    patched_qnode_call,
    patched_state_preparation,
)
from bulwarq.interop.pennylane.tapes import pauli_sums, read_tape, wire_order
from bulwarq.interop.sources import Source
from bulwarq.interop.weights import input_first, mapped, named_tensors
from bulwarq.program.tracer import Tracer

with needs_extra("pennylane"):
    import pennylane as qml

_LOCAL_DEVICES = ("default.qubit", "default.mixed", "lightning.", "reference.qubit", "bulwarq.qubit")
_MOST_PROBABILITY_WIRES = 10


class QNodes:
    """Takes over every call of a QNode, from torch code or from NumPy code."""

    shots: int | None = None

    def traced(self, tracer: Tracer) -> AbstractContextManager[None]:
        return _recorded(tracer)

    def exact(self) -> AbstractContextManager[None]:
        return patched_qnode_call(self._call_exactly)

    def follows_input_type(self, part: nn.Module) -> bool:
        return isinstance(part, qml.qnn.TorchLayer)

    def _call_exactly(self, call: Any, qnode: Any, *args: Any, **kwargs: Any) -> Any:
        if shots := qnode.shots.total_shots:
            self.shots = min(shots, self.shots or shots)
        device = qnode.device
        if not _is_local(device) or _name(device) == "bulwarq.qubit":  # our engine is no check of itself
            device = qml.device("default.qubit", wires=device.wires)
        # No gradient is needed, but some operators survive only the path that leaves tensors as they are.
        method = "backprop" if device.name == "default.qubit" else None
        interface = "torch" if holds_traced([args, kwargs], Tensor) else qnode.interface
        return call(_refusing_collapse(_placed(qnode, device, method, interface)), *args, **kwargs)


def refusing_remote() -> AbstractContextManager[None]:
    """Inside the block, refuse a QNode that is not on a local simulator before it sends anything."""

    def call_locally(call: Any, qnode: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_local(qnode.device):
            raise UnsupportedError(
                f"This model runs a QNode on the device {_name(qnode.device)!r}, which may be remote and "
                "cost money. Put it on a local simulator, such as default.qubit."
            )
        return call(qnode, *args, **kwargs)

    return patched_qnode_call(call_locally)


def function_source(function: Any, weights: Mapping[str, Any], rows: Tensor | None) -> Source:
    """Describe a QNode, or a function that calls QNodes. It may be written for torch or for NumPy."""
    tensors, qnodes, call = named_tensors(weights), QNodes(), input_first(function, weights)

    def copies(x: Tensor, convert: Callable[[Tensor], Any] = torch.clone) -> tuple[Any, Any]:
        return convert(x), mapped(weights, lambda name, _: convert(tensors[name]))

    def in_torch(x: Tensor) -> Any:
        with qnodes.exact():
            return call(*copies(x))

    def in_numpy(x: Tensor) -> Any:
        with qnodes.exact():
            return call(*copies(x, lambda tensor: tensor.double().numpy(force=True).copy()))

    if holds_traced(dict(weights), Tensor) or rows is None:
        for_numpy = False
    elif (output := _first_output(in_numpy, rows)) is not None:
        for_numpy = not holds_traced(output, Tensor)
    else:  # if it runs on neither, the error to show is that on the user's own kind of array
        for_numpy = bool(tensors) and _first_output(in_torch, rows) is None

    def traced(x: Tensor, tracer: Tracer) -> Any:
        # Code that suits both, as with qml.math, may be traceable in only one. The check is against its own.
        ways = [lambda: run_numpy(call, *copies(x))] * for_numpy + [lambda: call(*copies(x))]
        with qnodes.traced(tracer):
            return tracer.first_of(*ways)

    name = getattr(function, "__name__", type(function).__name__)
    exact, dtype = in_numpy if for_numpy else in_torch, torch.float64 if tensors else None
    return Source(name, traced, exact, tensors, dtype=dtype, shots=lambda: qnodes.shots)


def _first_output(run: Callable[[Tensor], Any], rows: Tensor) -> Any:
    """Return the output for one sample, in whichever form the function takes it, or None if it fails."""
    rows = torch.atleast_1d(rows if rows.is_floating_point() else rows.float())
    for x in [rows[0], rows[:1], rows[0].flatten(), rows] if rows.ndim > 1 else [rows, rows[None]]:
        try:
            return run(x)
        except BulwarqError:
            raise
        except Exception:  # the user's own code, which may raise anything
            continue
    return None


def _name(device: Any) -> str:
    return str(getattr(device, "short_name", device.name))


def _is_local(device: Any) -> bool:
    return _name(device).startswith(_LOCAL_DEVICES)


def _placed(qnode: Any, device: Any, diff_method: str | None, interface: str = "torch") -> Any:
    """Return a copy of the QNode, with its transforms, that runs on `device` without shots."""
    placed = copy.copy(qnode)
    placed.device, placed.diff_method, placed.interface = device, diff_method, interface
    placed.execute_kwargs = {"cache": False}
    return qml.set_shots(placed, None)


@qml.transform  # type: ignore[untyped-decorator]
def _refusing_collapse(tape: Any) -> Any:
    for operation in tape.operations:
        if isinstance(operation, qml.ops.MidMeasure):
            what = "a reset" if operation.reset else "a mid-circuit measurement"
            raise UnsupportedError(
                f"The circuit has {what} on wire {operation.wires[0]!r}, and only unitary circuits can be "
                "imported. Apply qml.defer_measurements to the QNode first."
            )
        if isinstance(operation, qml.operation.Channel):
            raise UnsupportedError(
                f"The circuit has the noise channel {operation.name}, and only unitary circuits can be "
                "imported. Import it without noise, then use model.on(Simulator(noise=...))."
            )
    return [tape], lambda results: results[0]


@contextmanager
def _recorded(tracer: Tracer) -> Iterator[None]:
    def call_recorded(call: Any, qnode: Any, *args: Any, **kwargs: Any) -> Any:
        placed = _placed(qnode, _TracingDevice(qnode.device.wires, tracer), "backprop")
        return for_caller(call(placed, *args, **kwargs))

    def construct(original: Any, kind: type, *args: Any, **kwargs: Any) -> Any:
        return original(kind, *map(parameter, args), **{key: parameter(x) for key, x in kwargs.items()})

    def parameter(thing: Any) -> Any:
        # PennyLane would turn a list into a NumPy array. It gets tensors, whatever the user's code holds.
        thing = unwrapped(thing)
        return tensor_of(thing) if tracer.follows(thing) else thing

    def prepare(
        original: Any, state: Any, wires: Any, pad_with: Any, normalize: bool, validate_norm: bool
    ) -> Any:
        # PennyLane divides by the norm only if that is not 1, which is a branch on the data. Our
        # backends always divide, and the amplitudes that they are given stay affine for proofs.
        if not tracer.follows(state):
            return original(state, wires, pad_with, normalize, validate_norm)
        state = torch.as_tensor(state)
        return F.pad(state, (0, 2 ** len(qml.wires.Wires(wires)) - state.shape[-1]), value=pad_with or 0)

    with (
        patched_qnode_call(call_recorded),
        patched_construction(construct),
        patched_state_preparation(prepare),
    ):
        yield


class _TracingDevice(qml.devices.Device):  # type: ignore[misc]
    """Hands each tape to the tracer, with every measurement written in Pauli strings."""

    def __init__(self, wires: Any, tracer: Tracer) -> None:
        super().__init__(wires=wires)
        self._tracer = tracer

    def supports_derivatives(self, execution_config: Any = None, circuit: Any = None) -> bool:
        return True

    def execute(self, circuits: Any, execution_config: Any = None) -> tuple[Any, ...]:
        return tuple(map(self._run, circuits))

    def _run(self, tape: Any) -> Any:
        try:
            # A fixed start state becomes gates, which leaves the angles' certificates in force.
            varies = self._tracer.follows([operation.data for operation in tape.operations[:1]])
            tape = decomposed(tape, self.wires, keep_state=varies)
        except qml.exceptions.DeviceError as error:
            raise UnsupportedError(f"The circuit cannot be imported. {error}") from error
        wires = tuple(self.wires or wire_order(tape.wires))

        circuit_call = read_tape(tape, wires, torch.float64)
        sentences = [_sentences(measurement, wires) for measurement in tape.measurements]
        values = iter(pauli_sums(circuit_call, [s for some in sentences for s in some], self._tracer))
        results = [
            _combined(measurement, [next(values) for _ in some])
            for measurement, some in zip(tape.measurements, sentences, strict=True)
        ]
        return results[0] if len(results) == 1 else tuple(results)


def _sentences(measurement: Any, all_wires: tuple[Any, ...]) -> list[Any]:
    """List the sums of Pauli strings whose expectations give a measurement."""
    observable, kinds = measurement.obs, qml.measurements
    if isinstance(measurement, kinds.ProbabilityMP) and observable is None:
        wires = measurement.wires or all_wires
        if len(wires) > _MOST_PROBABILITY_WIRES:
            raise LimitError(
                f"The circuit returns probabilities on {len(wires)} wires, and an import takes up to "
                f"{_MOST_PROBABILITY_WIRES}. Measure fewer wires, or run it on the device bulwarq.qubit."
            )
        words = [
            {w: "Z" for w, bit in zip(wires, bits, strict=True) if bit}
            for bits in np.ndindex(*[2] * len(wires))
        ]
        return [qml.pauli.PauliSentence({qml.pauli.PauliWord(word): 1}) for word in words]
    if not isinstance(measurement, kinds.ExpectationMP | kinds.VarianceMP):
        raise UnsupportedError(
            f"The circuit returns {measurement}. An imported circuit returns expval, var, or probs on wires."
        )
    sentence = observable.pauli_rep
    if sentence is None:
        sentence = qml.pauli_decompose(qml.matrix(observable), wire_order=observable.wires, pauli=True)
    return [sentence] if isinstance(measurement, kinds.ExpectationMP) else [sentence, sentence @ sentence]


def _combined(measurement: Any, values: list[Tensor]) -> Tensor:
    if isinstance(measurement, qml.measurements.ExpectationMP):
        return values[0]
    if isinstance(measurement, qml.measurements.VarianceMP):
        return values[1] - values[0] * values[0]
    # Probabilities are the Walsh-Hadamard transform of the Z strings, taken here one wire at a time.
    spectrum = torch.stack(values, -1)
    for _ in range(len(values).bit_length() - 1):
        even, odd = spectrum[..., 0::2], spectrum[..., 1::2]
        spectrum = torch.cat([even + odd, even - odd], -1)
    return spectrum / len(values)
