"""Gate and readout noise for the simulator."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeInt, PlainValidator, PositiveFloat, TypeAdapter

from bulwarq.arguments.settings import Settings, check_fields, validated
from bulwarq.backends.calibration import noise_rates
from bulwarq.errors import InputError

_Probability = Annotated[float, Field(ge=0, le=1)]
_PER_QUBIT = TypeAdapter[tuple[float, ...]](
    Annotated[tuple[_Probability, ...], Field(min_length=1)], config={"defer_build": True}
)


def _checked_rate(rate: object) -> float | tuple[float, ...]:
    array = np.array(rate, object)
    rates = _PER_QUBIT.validate_python(np.atleast_1d(array).tolist())
    return rates if array.ndim else rates[0]


Rate = Annotated[float | Sequence[float], PlainValidator(_checked_rate)]


class _Chosen(Settings):
    qubits: tuple[NonNegativeInt, ...] | None


@dataclass(frozen=True, kw_only=True)
class Noise:
    """Errors after every gate and at readout. A rate is one probability, or a list with one per qubit.

    A gate's qubits are first depolarised together, rho -> (1 - p) rho + p I / d as in Qiskit, and then
    each is damped. A two-qubit gate takes p from `two_qubit_depolarizing`, or else the mean of its qubits'
    `depolarizing`, and damps for `two_qubit_duration` times as long. `readout` is the chance that a bit is
    misread; `readout_1_as_0` sets that direction apart.
    """

    depolarizing: Rate = 0.0
    amplitude_damping: Rate = 0.0
    phase_damping: Rate = 0.0
    readout: Rate = 0.0
    readout_1_as_0: Annotated[Rate | None, Field()] = None
    two_qubit_depolarizing: Annotated[_Probability | None, Field()] = None
    two_qubit_duration: PositiveFloat = 1.0

    def __post_init__(self) -> None:
        check_fields(self)

    @classmethod
    def from_qiskit(cls, backend: Any, qubits: Sequence[int] | None = None) -> "Noise":
        """Read a Qiskit backend's calibration: for physical `qubits` in order, or else its medians."""
        return cls(**noise_rates(backend, validated(_Chosen, qubits=qubits).qubits))

    def __bool__(self) -> bool:
        return any(np.any(value) for name, value in vars(self).items() if name != "two_qubit_duration")

    def check_covers(self, n_qubits: int) -> None:
        """Refuse a list of rates that is shorter than the circuit is wide."""
        for name, rates in vars(self).items():
            if isinstance(rates, tuple) and len(rates) < n_qubits:
                raise InputError(
                    f"{name} lists {len(rates)} qubit(s), but the circuit has {n_qubits}. "
                    "Give a rate for each qubit, or one number for all."
                )

    def after_gate(self, qubits: tuple[int, ...]) -> NDArray[np.float64]:
        """Return the Pauli transfer matrix of the errors that follow a gate on `qubits`."""
        p, duration = float(np.mean([_at(self.depolarizing, qubit) for qubit in qubits])), 1.0
        if len(qubits) == 2:
            p = p if self.two_qubit_depolarizing is None else self.two_qubit_depolarizing
            duration = self.two_qubit_duration
        damping: Any = reduce(np.kron, [self._damping(qubit, duration) for qubit in qubits])  # type: ignore[arg-type]
        return np.array(damping * ([1.0] + [1 - p] * (len(damping) - 1)))

    def at_readout(self, qubit: int) -> NDArray[np.float64]:
        """Return what misreading does to the expectations of I, X, Y and Z on `qubit`."""
        up = _at(self.readout, qubit)
        down = up if self.readout_1_as_0 is None else _at(self.readout_1_as_0, qubit)
        matrix = np.diag([1.0] + [1 - up - down] * 3)
        matrix[1:, 0] = down - up
        return matrix

    def _damping(self, qubit: int, duration: float) -> NDArray[np.float64]:
        stays = (1 - _at(self.amplitude_damping, qubit)) ** duration
        coherence = np.sqrt(stays * (1 - _at(self.phase_damping, qubit)) ** duration)
        matrix = np.diag([1.0, coherence, coherence, stays])
        matrix[3, 0] = 1 - stays
        return matrix


def _at(rate: Rate, qubit: int) -> float:
    return rate[qubit] if isinstance(rate, Sequence) else rate
