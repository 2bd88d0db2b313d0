"""Making a tape unitary, which an import must be."""

from typing import Any

from bulwarq.arguments.extras import needs_extra
from bulwarq.errors import UnsupportedError

with needs_extra("pennylane"):
    import pennylane as qml


@qml.transform  # type: ignore[untyped-decorator]
def made_unitary(tape: Any, wires: Any) -> Any:
    """Defer measurements and resets, which adds a wire for each one whose own wire is used again."""
    for operation in tape.operations:
        if isinstance(operation, qml.Projector) or getattr(operation, "postselect", None) is not None:
            raise UnsupportedError(
                f"The circuit postselects on wire {operation.wires[0]!r}, which is not unitary. Return the "
                "probabilities of that wire as well, and divide by them outside the QNode."
            )
        if isinstance(getattr(operation, "base", operation), qml.operation.Channel):
            raise UnsupportedError(
                f"The circuit has the noise channel {operation.name}, and only unitary circuits can be "
                "imported. Import it without noise, then use model.on(Simulator(noise=...))."
            )
    for measurement in tape.measurements:
        if isinstance(measurement, qml.measurements.SampleMP | qml.measurements.CountsMP):
            raise UnsupportedError(
                f"The circuit returns {measurement}, which has no exact value. Return expval, var or probs."
            )
    # This names the wires of a bare probs(), so that it does not take in the added ones.
    (tape,), _ = qml.devices.preprocess.validate_device_wires(tape, wires)
    return qml.defer_measurements(tape)
