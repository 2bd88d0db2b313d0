"""Torch code that calls PennyLane's QNodes, as a source to import."""

import copy
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from bulwarq.arguments.extras import needs_extra
from bulwarq.arguments.states import in_double
from bulwarq.errors import BulwarqError, InputError, UnsupportedError
from bulwarq.interop.examples import flat_output
from bulwarq.interop.numpy.arrays import holds_traced
from bulwarq.interop.numpy.tracing import for_caller, run_numpy
from bulwarq.interop.pennylane.internals import patched_execute, patched_qnode_call
from bulwarq.interop.pennylane.tracing import CircuitRecorder, TracingDevice
from bulwarq.interop.pennylane.unitary import made_unitary
from bulwarq.interop.sources import Source
from bulwarq.interop.weights import input_first, mapped, named_tensors
from bulwarq.program.tracer import Tracer

with needs_extra("pennylane"):
    import pennylane as qml

_LOCAL_DEVICES = ("default.", "lightning.", "reference.qubit", "bulwarq.qubit")
_Run = Callable[[Tensor], Any]


class QNodes:
    """Takes over every call of a QNode, from torch code or from NumPy code."""

    shots: int | None = None

    @contextmanager
    def traced(self, tracer: Tracer) -> Iterator[None]:
        recorder = CircuitRecorder(tracer)

        def call_recorded(call: Any, qnode: Any, *args: Any, **kwargs: Any) -> Any:
            placed = _placed(qnode, TracingDevice(qnode.device.wires, recorder), "torch")
            return for_caller(call(placed, *args, **kwargs))

        with patched_qnode_call(call_recorded), recorder.patching():
            yield

    @contextmanager
    def exact(self) -> Iterator[None]:
        with patched_qnode_call(self._call_exactly), patched_execute(_execute_locally):
            yield

    def follows_input_type(self, part: nn.Module) -> bool:
        return isinstance(part, qml.qnn.TorchLayer)

    def _call_exactly(self, call: Any, qnode: Any, *args: Any, **kwargs: Any) -> Any:
        if shots := qnode.shots.total_shots:
            self.shots = min(shots, self.shots or shots)
        if not _is_local(qnode.device) and "qiskit" in sys.modules:  # Qiskit's plugin may hold a noise model
            from bulwarq.interop.qiskit.primitives import check_noiseless

            check_noiseless(qnode.device)
        interface = "torch" if holds_traced([args, kwargs], Tensor) else qnode.interface
        if _is_local(qnode.device) and _name(qnode.device) != "bulwarq.qubit":  # no engine checks itself
            with suppress(qml.exceptions.WireError):  # deferred measurements may need more wires
                return call(_placed(qnode, qnode.device, interface), *args, **kwargs)
        return call(_placed(qnode, qml.device("default.qubit"), interface), *args, **kwargs)


@contextmanager
def refusing_remote() -> Iterator[None]:
    """Inside the block, refuse a circuit that is not on a local simulator before it is sent."""

    def call_locally(call: Any, qnode: Any, *args: Any, **kwargs: Any) -> Any:
        _check_local(qnode.device)
        return call(qnode, *args, **kwargs)

    with patched_qnode_call(call_locally), patched_execute(_execute_locally):
        yield


def function_source(
    function: Any, weights: Mapping[str, Any], rows: Tensor | None, *, for_numpy: bool | None = None
) -> Source:
    """Describe a QNode, or a function that calls QNodes. It may be written for torch or for NumPy."""
    tensors, qnodes, call = named_tensors(weights), QNodes(), input_first(function, weights)

    def copies(x: Tensor, convert: Callable[[Tensor], Any] = torch.clone) -> tuple[Any, Any]:
        return convert(x), mapped(weights, lambda name, _: convert(tensors[name]))

    def in_torch(x: Tensor) -> Any:
        with qnodes.exact():
            return call(*copies(x))

    def in_numpy(x: Tensor) -> Any:
        with qnodes.exact():
            return call(*copies(x, lambda tensor: in_double(tensor).numpy(force=True).copy()))

    if for_numpy is None:
        may_be = rows is not None and not holds_traced(dict(weights), Tensor)
        for_numpy = may_be and _is_for_numpy(in_numpy, in_torch, rows, numpy_weights=bool(tensors))

    def traced(x: Tensor, tracer: Tracer) -> Any:
        # Code that suits both, as with qml.math, may be traceable in only one. The check is against its own.
        ways = [lambda: run_numpy(call, *copies(x)), lambda: call(*copies(x))][not for_numpy :]
        with qnodes.traced(tracer):
            return tracer.first_of(*ways)

    name = getattr(function, "__name__", type(function).__name__)
    exact, dtype = in_numpy if for_numpy else in_torch, torch.float64 if tensors else None
    return Source(name, traced, exact, tensors, dtype=dtype, shots=lambda: qnodes.shots)


def _is_for_numpy(in_numpy: _Run, in_torch: _Run, rows: Any, *, numpy_weights: bool) -> bool:
    output = first_output(in_numpy, rows)
    if output is None:  # if it runs on neither, the error to show is that on the user's own kind of array
        return numpy_weights and first_output(in_torch, rows) is None
    if holds_traced(output, Tensor):
        return False

    def repeats(other: Any) -> bool:
        first, second = flat_output(output).double(), flat_output(other).double()
        return first.shape == second.shape and torch.allclose(first, second, atol=1e-4, equal_nan=True)

    other = None if numpy_weights else first_output(in_torch, in_double(rows))
    if other is not None and not repeats(other) and repeats(first_output(in_numpy, rows)):
        raise InputError(
            "This function answers differently for a NumPy array and for a tensor, as x.std() does. Begin it "
            "with x = np.asarray(x) or with x = torch.as_tensor(x), whichever it was written for."
        )
    return True


def first_output(run: _Run, rows: Tensor) -> Any:
    """Return the output for one sample, in whichever form the function takes it, or None if it fails."""
    rows = torch.atleast_1d(rows if rows.is_floating_point() or rows.is_complex() else rows.float())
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


def _check_local(device: Any) -> None:
    if not _is_local(device):
        raise UnsupportedError(
            f"This model runs a circuit on the device {_name(device)!r}, which may be remote and cost money. "
            "Put it on a local simulator, such as default.qubit."
        )


def _execute_locally(execute: Any, tapes: Any, device: Any, *args: Any, **kwargs: Any) -> Any:
    _check_local(device)
    return execute(tapes, device, *args, **kwargs)


def _placed(qnode: Any, device: Any, interface: str) -> Any:
    """Return a copy of the QNode, with its transforms, that runs on `device` without shots."""
    placed = copy.copy(qnode)
    placed.device, placed.interface, placed.execute_kwargs = device, interface, {"cache": False}
    # No gradient is needed, but some operators survive only the path that leaves tensors as they are.
    backprop = isinstance(device, TracingDevice) or device.name == "default.qubit"
    placed.diff_method = "backprop" if backprop else None
    return made_unitary(qml.set_shots(placed, None), qnode.device.wires)
