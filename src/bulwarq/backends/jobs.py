"""A job, what it costs, and what a provider must offer to run one."""

import hashlib
from dataclasses import dataclass
from typing import Protocol

from bulwarq.backends.measurement import Group, Values
from bulwarq.circuits import Circuit
from bulwarq.errors import BackendError


@dataclass(frozen=True)
class Cost:
    """Work in a provider's units. `shots` is the total over all circuits."""

    jobs: int = 0
    circuits: int = 0
    shots: int = 0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.jobs + other.jobs, self.circuits + other.circuits, self.shots + other.shots)

    def __str__(self) -> str:
        return f"{self.shots:,} shots of {self.circuits:,} circuits in {self.jobs:,} job(s)"


@dataclass(frozen=True, eq=False)
class Job:
    """One circuit, run for every row of angles and measured once for every group."""

    circuit: Circuit
    groups: tuple[Group, ...]
    angles: Values
    shots: int | None

    def cost(self, times: int = 1) -> Cost:
        n_circuits = times * len(self.angles) * len(self.groups)
        return Cost(times, n_circuits, n_circuits * (self.shots or 0))

    def digest(self, *context: object) -> str:
        """Return a name that is the same for the same work, in any process."""
        content = (*context, self.circuit.operations, self.groups, self.angles.shape, self.shots)
        return hashlib.sha256(repr(content).encode() + self.angles.tobytes()).hexdigest()[:32]


class JobFailedError(BackendError):
    """The provider says that the job has ended without a result."""


class StillQueuedError(BackendError):
    """The wait has ended, but the job has not."""


class ShortReplyError(BackendError):
    """The reply does not hold every row and shot that was asked for."""


class Service(Protocol):
    """A provider's client library, reduced to what running a job needs."""

    name: str  # of the machine
    provider: str | None
    noisy: bool
    reattaches: bool  # whether `find` works, and `fetch` works in a process that did not send the job
    max_circuits: int | None  # in one job
    max_executions: int  # circuits times shots, in one job

    def check_width(self, n_qubits: int) -> None:
        """Refuse a number of qubits that the machine, or the layout on it, cannot take."""

    def prepare(self, job: Job) -> None:
        """Compile the job's circuits or refuse them. Nothing is sent."""
        self.check_width(job.circuit.n_qubits)

    def send(self, job: Job, tag: str, seed: int) -> str:
        """Submit the job and return its id. Only a simulator uses `seed`."""

    def find(self, tag: str) -> str | None:
        """Return the id of the job that carries `tag`, if the provider has one."""
        return None

    def fetch(self, job: Job, job_id: str) -> Values:
        """Wait for the job and return its expectations, [rows, observables]."""


def check_reply(shape: tuple[int, ...], expected: tuple[int, ...], axes: str) -> None:
    """Refuse a reply of the wrong size, which would pair values with the wrong rows or skew them."""
    if shape != expected:
        raise ShortReplyError(f"The reply has shape {shape}, but ({axes}) should be {expected}.")
