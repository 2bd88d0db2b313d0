"""Reading a Qiskit backend's calibration: what is dead, and how noisy the rest is."""

import math
from collections.abc import Sequence
from statistics import fmean, median
from typing import Any

from bulwarq.errors import BackendError, InputError

_DEAD = 0.5  # an error rate from which a gate or a reading is no better than a coin
_PULSES = 2  # a general one-qubit gate is two SX pulses between virtual Z rotations


def check_layout(layout: Sequence[int], target: Any, name: str) -> None:
    """Refuse physical qubits that repeat, or that the machine lacks."""
    size = target.num_qubits or max(layout) + 1
    if len(set(layout)) < len(layout) or max(layout) >= size:
        raise InputError(
            f"layout is {layout}, but must list different qubits of {name}, from 0 to {size - 1}."
        )


def check_alive(compiled: Any, target: Any, name: str) -> None:
    """Refuse a transpiled circuit that touches a dead qubit or edge, whose output would be noise."""
    used = {(i.name, tuple(compiled.find_bit(q).index for q in i.qubits)) for i in compiled.data}
    dead = sorted({qubits for gate, qubits in used if gate in target and _is_dead(target[gate].get(qubits))})
    if dead:
        places = ", ".join(f"qubit {q[0]}" if len(q) == 1 else f"edge {q[0]}-{q[1]}" for q in dead)
        raise BackendError(
            f"On {name} this circuit would use {places}, where the error rate is {_DEAD} or more, so nothing "
            "was sent. Choose other qubits with layout=, or another machine."
        )


def noise_rates(backend: Any, qubits: Sequence[int] | None) -> dict[str, Any]:
    """Return the arguments of a `Noise` whose gates have the calibrated errors and durations."""
    target: Any = getattr(backend, "target", None)
    if not hasattr(target, "operation_names"):
        raise InputError(f"Noise is read from a BackendV2, such as FakeBrisbane(), not {backend!r:.60}.")
    pulses, edges = _working(target, 1, ["sx"]), _working(target, 2, target.operation_names)
    readings, times = _working(target, 1, ["measure"]), target.qubit_properties
    known = [q for (q,) in pulses if (q,) in readings and times and times[q].t1 and times[q].t2]
    chosen = known if qubits is None else list(qubits)
    if not chosen or not set(chosen) <= set(known):
        which = "any qubit" if qubits is None else f"all of qubits {chosen}"
        raise InputError(
            f"{backend.name} has no working calibration for {which}. Choose others, or set Noise by hand."
        )
    pulse = _PULSES * median(pulses[q,].duration for q in chosen)
    rows = [_qubit_rates(pulses[q,].error, pulse, times[q]) | {"readout": readings[q,].error} for q in chosen]
    rates: dict[str, Any] = {name: [row[name] for row in rows] for name in rows[0]}
    typical = {name: median(values) for name, values in rates.items()}
    rates = typical if qubits is None else rates
    links = [gate for pair, gate in edges.items() if set(pair) <= set(chosen)] or list(edges.values())
    if not links and len(chosen) > 1:
        raise InputError(f"{backend.name} has no working two-qubit gate. Choose another machine.")
    if links:
        average = median if qubits is None else fmean
        longer = average(gate.duration for gate in links) / pulse
        trace = _damping_trace(
            *(1 - (1 - typical[f"{kind}_damping"]) ** longer for kind in ("amplitude", "phase"))
        )
        depolarizing = _depolarizing(average(gate.error for gate in links), trace**2, 4)
        rates |= {"two_qubit_duration": longer, "two_qubit_depolarizing": depolarizing}
    return rates


def _qubit_rates(pulse_error: float, duration: float, times: Any) -> dict[str, float]:
    amplitude = -math.expm1(-duration / times.t1)
    phase = -math.expm1(-duration * max(0, 2 / times.t2 - 1 / times.t1))
    depolarizing = _depolarizing(_PULSES * pulse_error, _damping_trace(amplitude, phase), 2)
    return {"depolarizing": depolarizing, "amplitude_damping": amplitude, "phase_damping": phase}


def _damping_trace(amplitude: float, phase: float) -> float:
    """Return the trace of one qubit's damping, as a Pauli transfer matrix."""
    return 2 - amplitude + 2 * math.sqrt((1 - amplitude) * (1 - phase))


def _depolarizing(error: float, trace: float, size: int) -> float:
    """Return the p that brings a damped gate's average infidelity up to `error`, which includes damping."""
    wanted = size * ((1 - error) * (size + 1) - 1)
    return min(1.0, max(0.0, (trace - wanted) / (trace - 1)))


def _working(target: Any, n_qubits: int, names: Sequence[str]) -> dict[tuple[int, ...], Any]:
    return {
        qubits: gate
        for name in names
        if name in target
        for qubits, gate in target[name].items()
        if gate is not None and len(qubits or ()) == n_qubits and gate.error is not None
        if gate.duration and not _is_dead(gate)
    }


def _is_dead(gate: Any) -> bool:
    return gate is not None and (gate.error or 0) >= _DEAD
