"""Torch code that calls PennyLane's QNodes, as a source to import."""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bulwarq.arguments.extras import needs_extra
from bulwarq.arguments.tensors import as_tensor, check_finite
from bulwarq.errors import InputError, LimitError, UnsupportedError
from bulwarq.interop.pennylane.decomposition import decomposed
from bulwarq.interop.pennylane.internals import patched_qnode_call, patched_state_preparation
from bulwarq.interop.pennylane.tapes import pauli_sums, read_tape, wire_order
from bulwarq.interop.sources import Source, trainable
from bulwarq.program.tracer import Tracer

with needs_extra("pennylane"):
    import pennylane as qml

_LOCAL_DEVICES = ("default.qubit", "default.mixed", "lightning.", "reference.qubit")
_MOST_PROBABILITY_WIRES = 10


def pennylane_source(module: Any, weights: Any) -> Source:
    """Describe a module, or any other callable, whose circuits are QNodes."""
    if not callable(module):
        raise InputError(
            f"from_pennylane takes a TorchLayer or a module with one, not a {type(module).__name__}."
        )
    exact = partial(patched_qnode_call, _call_exactly)
    if not isinstance(module, nn.Module):
        tensors = _function_weights({} if weights is None else weights)
        return Source(
            _of_input(module, tensors), _recorded, exact, tensors, torch.float64 if tensors else None
        )
    if weights is not None:
        raise InputError(f"A {type(module).__name__} holds its own weights, so it takes no weights=.")
    # A TorchLayer casts its weights to the input's type. Any other layer fixes the type.
    parts = [part for part in module.modules() if not isinstance(part, qml.qnn.TorchLayer)]
    fixed = [weight.dtype for part in parts for weight in part.parameters(False)]
    return Source(module, _recorded, exact, trainable(module), fixed[0] if fixed else None)


def _function_weights(weights: Any) -> dict[str, Tensor]:
    if not isinstance(weights, Mapping):
        raise InputError(f"weights is a {type(weights).__name__}, but must map argument names to values.")
    tensors = {}
    for name, value in weights.items():
        tensor = as_tensor(qml.math.to_numpy(value), f"The weight {name!r}")
        if tensor.is_complex():
            raise InputError(f"The weight {name!r} is complex. Give real numbers.")
        check_finite(tensor.flatten(), f"The weight {name!r}")
        tensors[name] = tensor.double().clone(memory_format=torch.contiguous_format)
    return tensors


def _of_input(function: Any, weights: dict[str, Tensor]) -> Callable[[Tensor], Any]:
    """Bind a function's weights. The input goes to the one argument that is left."""
    try:
        arguments = inspect.signature(function).parameters.values()
    except ValueError as error:
        raise InputError(
            f"{function!r:.60} is built in, so it calls no QNode. Give a function that does."
        ) from error
    named = [
        a for a in arguments if a.name not in weights and a.kind not in (a.VAR_POSITIONAL, a.VAR_KEYWORD)
    ]
    required = [argument.name for argument in named if argument.default is argument.empty]
    if len(required) > 1 or (weights and not named):
        raise InputError(
            f"The function takes {[argument.name for argument in arguments]}, and weights= gives "
            f"{list(weights)}. Give every argument but the input, as in weights={{'name': array}}."
        )
    if not weights:
        return function  # type: ignore[no-any-return]
    name = required[0] if required else named[0].name
    return lambda x: function(**{name: x}, **weights)


def _placed(qnode: Any, device: Any, diff_method: str | None) -> Any:
    """Return a copy of the QNode, with its transforms, that runs on `device` without shots."""
    placed = copy.copy(qnode)
    placed.device, placed.diff_method, placed.interface = device, diff_method, "torch"
    placed.execute_kwargs = {"cache": False}
    return qml.set_shots(placed, None)


def _call_exactly(call: Any, qnode: Any, *args: Any, **kwargs: Any) -> Any:
    device = qnode.device
    if not str(getattr(device, "short_name", device.name)).startswith(_LOCAL_DEVICES):
        device = qml.device("default.qubit", wires=device.wires)
    # No gradient is needed, but some operators survive only the path that leaves tensors as they are.
    method = "backprop" if device.name == "default.qubit" else None
    return call(_refusing_collapse(_placed(qnode, device, method)), *args, **kwargs)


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
        return call(_placed(qnode, _TracingDevice(qnode.device.wires, tracer), "backprop"), *args, **kwargs)

    def prepare(
        original: Any, state: Any, wires: Any, pad_with: Any, normalize: bool, validate_norm: bool
    ) -> Any:
        # PennyLane divides by the norm only if that is not 1, which is a branch on the data. Our
        # backends always divide, and the amplitudes that they are given stay affine for proofs.
        if not tracer.follows(state):
            return original(state, wires, pad_with, normalize, validate_norm)
        state = torch.as_tensor(state)
        return F.pad(state, (0, 2 ** len(qml.wires.Wires(wires)) - state.shape[-1]), value=pad_with or 0)

    with patched_qnode_call(call_recorded), patched_state_preparation(prepare):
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
