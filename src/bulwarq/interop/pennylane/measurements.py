"""A tape's measurements, as the one circuit run that an import records."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bulwarq.arguments.extras import needs_extra
from bulwarq.backends.outcomes import from_z_strings, outcome_probabilities
from bulwarq.circuits.outcomes import Outcomes
from bulwarq.errors import LimitError, UnsupportedError
from bulwarq.interop.pennylane.tapes import CircuitCall, pauli_sums
from bulwarq.program.tracer import Tracer

with needs_extra("pennylane"):
    import pennylane as qml

_MOST_WIRES_BY_STRINGS = 10
_kinds = qml.measurements


def recorded_results(call: CircuitCall, measurements: Sequence[Any], tracer: Tracer) -> Any:
    """Return what a device would. Outcomes measured alone are recorded as such, and all else as Paulis."""
    for measurement in measurements:
        in_basis = isinstance(measurement, _kinds.ProbabilityMP) and measurement.obs is None
        if not (in_basis or isinstance(measurement, _kinds.ExpectationMP | _kinds.VarianceMP)):
            raise UnsupportedError(
                f"The circuit returns {measurement}. An import takes expval, var, or probs on wires."
            )
    if len(measurements) == 1 and (result := _from_outcomes(call, measurements[0], tracer)) is not None:
        return result
    sentences = []
    for measurement in measurements:
        with tracer.blaming(
            f"qml.{measurement.obs.name}" if measurement.obs is not None else "a measurement"
        ):
            sentences.append(_sentences(measurement, call.wires))
    values = iter(pauli_sums(call, [sentence for some in sentences for sentence in some], tracer))
    results = [
        _combined(measurement, [next(values) for _ in some])
        for measurement, some in zip(measurements, sentences, strict=True)
    ]
    return results[0] if len(results) == 1 else tuple(results)


def _from_outcomes(call: CircuitCall, measurement: Any, tracer: Tracer) -> Tensor | None:
    is_probs = isinstance(measurement, _kinds.ProbabilityMP)
    diagonal = None if is_probs else _diagonal(measurement, tracer)
    if not is_probs and diagonal is None:
        return None
    qubits = [call.wires.index(wire) for wire in measurement.wires or call.wires]
    values = outcome_probabilities(tracer, call.circuit, call.angles, qubits, state=call.start)
    values = values if call.batched else values[0]
    if diagonal is None:
        return values
    counted = np.flatnonzero(diagonal)
    return values[..., counted.tolist()] @ torch.tensor(diagonal[counted]).to(values)


def _diagonal(measurement: Any, tracer: Tracer) -> Any:
    """Return the value of each outcome for a fixed diagonal matrix, which may need 2^n Pauli strings."""
    observable = measurement.obs
    if not isinstance(measurement, _kinds.ExpectationMP) or len(measurement.wires) < 2:
        return None
    if not isinstance(observable, qml.Projector | qml.Hermitian) or tracer.follows(observable.data):
        return None
    if isinstance(observable, qml.Projector) and len(observable.data[0]) == len(observable.wires):
        return np.array(observable.eigvals(), float)
    matrix = np.array(qml.math.toarray(observable.matrix()))
    is_diagonal = 0 < np.count_nonzero(matrix) == np.count_nonzero(matrix.diagonal())
    return matrix.diagonal().real.astype(float) if is_diagonal else None


def _sentences(measurement: Any, all_wires: tuple[Any, ...]) -> list[Any]:
    """List the sums of Pauli strings whose expectations give a measurement."""
    observable, wires = measurement.obs, measurement.wires or all_wires
    sentence = None if observable is None else observable.pauli_rep
    if sentence is None and len(wires) > _MOST_WIRES_BY_STRINGS:
        raise LimitError(
            f"The circuit returns {measurement!s:.60} on {len(wires)} wires. An import takes up to "
            f"{_MOST_WIRES_BY_STRINGS}, except for Pauli observables and for probs alone. Measure fewer."
        )
    if isinstance(measurement, _kinds.ProbabilityMP):
        places = dict(zip(wires, range(len(wires)), strict=True))
        words = [qml.pauli.string_to_pauli_word(word, places) for word in _all_outcomes(len(wires)).z_strings]
        return [word.pauli_rep for word in words]
    if sentence is None:  # with no observable, it is a function of mid-circuit measurements
        matrix = np.diag(measurement.eigvals()) * 1.0 if observable is None else qml.matrix(observable)
        sentence = qml.pauli_decompose(qml.math.toarray(matrix), wire_order=wires, pauli=True)
    return [sentence] if isinstance(measurement, _kinds.ExpectationMP) else [sentence, sentence @ sentence]


def _all_outcomes(n_wires: int) -> Outcomes:
    return Outcomes(n_wires, tuple(range(n_wires)))


def _combined(measurement: Any, values: list[Tensor]) -> Tensor:
    if isinstance(measurement, _kinds.ExpectationMP):
        return values[0]
    if isinstance(measurement, _kinds.VarianceMP):
        return values[1] - values[0] * values[0]
    return from_z_strings(torch.stack(values, -1), _all_outcomes(len(values).bit_length() - 1))
