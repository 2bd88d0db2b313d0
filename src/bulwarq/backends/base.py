"""What every backend offers, and the checks that they all make before any work starts."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Annotated, Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor

from bulwarq.arguments.tensors import ArrayLike, as_tensor, check_finite, unit_rows
from bulwarq.circuits import Circuit
from bulwarq.circuits.angles import LARGEST_ANGLE, reduced_angles
from bulwarq.circuits.outcomes import Outcomes, hashable
from bulwarq.errors import InputError
from bulwarq.torch_internals import in_func_transform

Shots = Annotated[int | None, Field(gt=0, le=10**12)]  # None gives exact values


class Backend(Protocol):
    """A place where circuits run."""

    @property
    def shots(self) -> int | None:
        """Measurements behind each value, or None if values are exact."""

    @property
    def provider(self) -> str | None:
        """Who sees the circuits, or None if they stay on this machine."""

    @property
    def noisy(self) -> bool:
        """Whether gate or readout errors bias the values. Shots alone scatter them without bias."""

    @property
    def device(self) -> str:
        """A name for the machine and its noise that is the same in any process."""

    def expectations(
        self,
        circuit: Circuit,
        angles: ArrayLike,
        observables: Sequence[str],
        *,
        state: ArrayLike | None = None,
        wrt: Sequence[int] | None = None,
    ) -> Tensor:
        """Return [B, observables] for angles [B, slots], differentiable in torch.

        `state` gives start amplitudes, [B, 2^n] or [2^n], which are normalised here. `wrt` lists the
        slots that need a gradient; the others get zero, and a backend that pays for each skips them.
        """


class OutcomeReader:
    """A backend whose `expectations` also takes `Outcomes`. Any other is asked for Z strings instead."""

    def probabilities(
        self: Any,
        circuit: Circuit,
        angles: ArrayLike,
        qubits: Iterable[int] | None = None,
        *,
        state: ArrayLike | None = None,
        wrt: Sequence[int] | None = None,
    ) -> Tensor:
        """Return the probability of each outcome of `qubits` (by default all), [B, 2^len(qubits)].

        The first of `qubits` is an outcome's highest bit. With shots, the values are the frequencies in one
        set of counts. The other arguments are those of `expectations`.
        """
        if not isinstance(qubits, Iterable | None):
            raise InputError(f"qubits is {qubits!r}, but must be a list of qubit numbers.")
        outcomes = Outcomes(circuit.n_qubits, tuple(range(circuit.n_qubits) if qubits is None else qubits))
        return self.expectations(circuit, angles, outcomes, state=state, wrt=wrt)  # type: ignore[no-any-return]


class StandIn(ABC):
    """Takes a backend's place to watch or probe a model. It checks no input and runs no circuit."""

    shots, provider, noisy, device = None, None, False, "simulator"

    def expectations(
        self, circuit: Circuit, angles: ArrayLike, observables: Sequence[str], **options: Any
    ) -> Tensor:
        wanted: Any = hashable(observables)  # only an `OutcomeReader` is given outcomes
        return self.answer(circuit, as_tensor(angles, "angles"), wanted, options.get("state"))

    @abstractmethod
    def answer(self, circuit: Circuit, angles: Tensor, observables: tuple[str, ...], state: Any) -> Tensor:
        """Return what the model gets in place of the expectations, [B, observables]."""


def check_inputs(
    circuit: Circuit, angles: ArrayLike, state: ArrayLike | None = None, wrt: Sequence[int] | None = None
) -> tuple[Tensor, Tensor | None]:
    """Return small angles as float32 or float64 [B, slots], and the start as real or complex [B, 2^n]."""
    angles = as_tensor(angles, "angles")
    if angles.ndim != 2 or angles.shape[1] != circuit.n_slots or angles.is_complex():
        raise InputError(
            f"angles has shape {tuple(angles.shape)} and type {angles.dtype}, but this circuit takes "
            f"real numbers of shape (rows, {circuit.n_slots})."
        )
    if angles.dtype not in (torch.float32, torch.float64):
        angles = angles.float()
    if not _all_small(angles):
        check_finite(angles, "angles")
        angles = reduced_angles(angles)
    if wrt is not None:
        try:
            slots = wrt if isinstance(wrt, range) else tuple(map(operator.index, wrt))
        except TypeError:
            raise InputError(f"wrt is {wrt!r}, but must be a list of slot numbers.") from None
        wanted = _mask(slots, circuit.n_slots)
        if angles.requires_grad and torch.is_grad_enabled():
            angles = angles.where(torch.from_numpy(wanted).to(angles.device), angles.detach())
    return angles, None if state is None else _as_rows(as_tensor(state, "state"), circuit, angles)


def _all_small(angles: Tensor) -> bool:
    """Say whether no angle is large or NaN."""
    if not angles.numel():
        return True
    if angles.is_cpu and angles.numel() <= 2**21 and not in_func_transform():
        values = angles.numpy(force=True)  # torch would wake its threads, which stall on a busy machine
        return bool(values.min() >= -LARGEST_ANGLE and values.max() <= LARGEST_ANGLE)
    return all(abs(end) <= LARGEST_ANGLE for end in torch.stack(angles.detach().aminmax()).tolist())


@lru_cache(maxsize=64)
def _mask(wrt: Sequence[int], n_slots: int) -> NDArray[np.bool_]:
    if not all(0 <= slot < n_slots for slot in wrt):
        raise InputError(f"wrt is {list(wrt)}, but the circuit's slots are 0 to {n_slots - 1}.")
    return np.isin(np.arange(n_slots), wrt)


def _as_rows(state: Tensor, circuit: Circuit, angles: Tensor) -> Tensor:
    size = 2**circuit.n_qubits
    if state.shape not in ((size,), (1, size), (len(angles), size)):
        raise InputError(
            f"state has shape {tuple(state.shape)}, but {circuit.n_qubits} qubits and {len(angles)} rows "
            f"of angles need ({len(angles)}, {size}) or ({size},)."
        )
    dtype = angles.dtype.to_complex() if state.is_complex() else angles.dtype
    if state.shape == (len(angles), size) and state.dtype == dtype and state.device == angles.device:
        return state  # each operation below costs as much as a small circuit
    if state.is_floating_point() or state.is_complex():  # a narrower type may not hold their size
        state = unit_rows(state.reshape(-1, size)) if state.dtype.itemsize > dtype.itemsize else state
    return state.to(angles.device, dtype).expand(len(angles), size)
