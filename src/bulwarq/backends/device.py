"""What every backend outside our own simulator shares: jobs, a budget, and measured gradients."""

import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import InitVar, dataclass
from functools import partial
from typing import Annotated, Any, NoReturn, Self

import numpy as np
import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor

from bulwarq.arguments import as_path
from bulwarq.arguments.settings import Seed, Settings, check_fields, validated
from bulwarq.arguments.tensors import ArrayLike
from bulwarq.backends.base import OutcomeReader, Shots, check_inputs
from bulwarq.backends.gradients import Estimator, MethodName, method_named, untie
from bulwarq.backends.jobs import Cost, Job, Service
from bulwarq.backends.measurement import Values, groups_of
from bulwarq.backends.preparation import preparation_angles, with_preparation
from bulwarq.circuits import Circuit, check_observables
from bulwarq.circuits.outcomes import Observables
from bulwarq.errors import BackendError, BulwarqError, InputError, LimitError, option
from bulwarq.output.files import PathLike


class _Request(Settings):
    n_rows: NonNegativeInt
    wrt: tuple[NonNegativeInt, ...] | None


@dataclass(eq=False, repr=False)
class Device(OutcomeReader):
    """A backend that runs its circuits through another library. `spent` totals what it has sent."""

    _service: Service
    shots: Shots
    budget: Annotated[int | None, Field(gt=0)]
    gradient: MethodName
    seed: Seed
    journal: InitVar[PathLike | None]

    def __post_init__(self, journal: PathLike | None) -> None:
        check_fields(self)
        self.device, self.provider, self.noisy = (
            self._service.name,
            self._service.provider,
            self._service.noisy,
        )
        if self.provider is not None and (self.budget is None or self.shots is None):
            raise InputError(
                f"{self.device} is a remote machine, where shots cost money. Give it {option('shots')} and "
                f"{option('budget')}, the most shots that it may use in all."
            )
        folder = None if journal is None else as_path(journal, "journal")
        self.spent, self.gradient = Cost(), method_named(self.gradient)
        self._estimator = partial(Estimator, self._measure, self.gradient, np.random.default_rng(self.seed))
        self._journal = None
        if self.provider is not None:
            from bulwarq.backends.journal import Journal  # its libraries would slow every start

            self._journal = Journal(folder, self._service)
        self._lock = threading.Lock()
        self._repeats: Counter[str] = Counter()
        self._first_repeat = 0

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.device}, shots={self.shots})"

    def __deepcopy__(self, memo: Any) -> Self:
        return self  # a copied model must draw on the same budget

    def __reduce__(self) -> NoReturn:
        raise BackendError(
            f"{self!r} holds a provider's client, which must not reach a file or another process. "
            "Save the model with bq.save, or pickle model.on(bq.Simulator())."
        )

    def expectations(
        self,
        circuit: Circuit,
        angles: ArrayLike,
        observables: Sequence[str],
        *,
        state: ArrayLike | None = None,
        wrt: Sequence[int] | None = None,
    ) -> Tensor:
        """Return [B, observables] for angles [B, slots]. See `Backend.expectations`."""
        observables = check_observables(observables, circuit.n_qubits)
        angles, start = check_inputs(circuit, angles, state, wrt)
        return self._estimator(untie(circuit), observables, wrt)(angles, start)

    def cost(
        self, circuit: Circuit, n_rows: int, observables: Sequence[str], *, wrt: Sequence[int] | None = ()
    ) -> Cost:
        """Count what the values and the gradient for `wrt` (None: every slot) take. Nothing is sent."""
        if not isinstance(circuit, Circuit):
            raise InputError(f"circuit is a {type(circuit).__name__}. Give a Circuit, such as model.circuit.")
        request = validated(_Request, n_rows=n_rows, wrt=wrt)
        n_rows, wrt = request.n_rows, request.wrt
        check_inputs(circuit, torch.empty(0, circuit.n_slots), wrt=wrt)
        observables = check_observables(observables, circuit.n_qubits)
        n_groups = len(groups_of(observables))
        batches = n_rows, n_rows * self._estimator(untie(circuit), observables, wrt).count_points()
        n_jobs = sum(-(-rows // self._rows_per_job(n_groups)) for rows in batches)
        return Cost(n_jobs, sum(batches) * n_groups, sum(batches) * n_groups * (self.shots or 0))

    def check_width(self, n_qubits: int) -> None:
        """Refuse a number of qubits that cannot run here. Nothing is sent."""
        self._service.check_width(n_qubits)

    def finish(self) -> None:
        """Forget the results returned so far, as the program's end would. No later run resumes from them."""
        with self._lock:
            self._first_repeat += max(self._repeats.values(), default=0)
            self._repeats.clear()
        if self._journal is not None:
            self._journal.finish()

    def _measure(
        self, circuit: Circuit, angles: Tensor, observables: Observables, start: Tensor | None
    ) -> Tensor:
        if not len(angles):
            return angles.new_zeros(0, len(observables))
        rows = angles.numpy(force=True).astype(float)
        if start is not None:
            circuit = with_preparation(circuit, phases=start.is_complex())
            rows = np.concatenate([preparation_angles(start.numpy(force=True)), rows], 1)
        groups = groups_of(observables)
        size = self._rows_per_job(len(groups))
        jobs = [Job(circuit, groups, rows[i : i + size], self.shots) for i in range(0, len(rows), size)]
        return torch.from_numpy(np.concatenate(self._run(jobs))).to(angles)

    def _rows_per_job(self, n_groups: int) -> int:
        most = self._service.max_executions // (self.shots or 1)
        most = min(most, self._service.max_circuits or most)
        if most < n_groups:
            raise LimitError(
                f"One row takes {n_groups} circuit(s) of {self.shots} shots, but a job on {self.device} "
                f"holds {most} such circuits. Use fewer shots or observables."
            )
        return most // n_groups

    def _run(self, jobs: list[Job]) -> list[Values]:
        digests = [job.digest(self.provider, self.device, self.seed) for job in jobs]
        if self._journal is None:
            self._check_budget(sum((job.cost() for job in jobs), Cost()))
            self._service.prepare(jobs[0])
            return [self._simulate(job, digest) for job, digest in zip(jobs, digests, strict=True)]
        journal, values = self._journal, []
        with journal.claimed(digests) as keys:
            keyed = dict(zip(keys, jobs, strict=True))
            self._check_budget(sum((job.cost(journal.owed(key)) for key, job in keyed.items()), Cost()))
            self._service.prepare(jobs[0])
            for (key, job), digest in zip(keyed.items(), digests, strict=True):
                self._spend(job.cost(journal.owed(key)))
                journal.charge(key)
                journal.submit(key, job, self._seed_for(job, digest))
                if not self._service.reattaches:  # so that an interruption can lose only one job
                    values += journal.collect({key: job})
            return values or journal.collect(keyed)

    def _simulate(self, job: Job, digest: str) -> Values:
        self._spend(job.cost())
        seed = self._seed_for(job, digest)
        try:
            return self._service.fetch(job, self._service.send(job, f"{digest}-{seed}", seed))
        except BulwarqError:
            raise
        except Exception as error:
            raise BackendError(f"{self.device} could not run the circuit: {error}") from error

    def _seed_for(self, job: Job, digest: str) -> int:
        """Return a seed that is new each time the same work is asked for, in whatever order threads run."""
        with self._lock:
            repeat = self._first_repeat + self._repeats[digest]
            self._repeats[digest] += 1
        return int(job.digest(f"{digest}-{repeat}")[:7], 16)

    def _spend(self, cost: Cost) -> None:
        with self._lock:
            self._check_budget(cost)
            self.spent += cost

    def _check_budget(self, cost: Cost) -> None:
        if self.budget is not None and self.spent.shots + cost.shots > self.budget:
            raise LimitError(
                f"This needs {cost}, but {self.device} has {self.budget - self.spent.shots:,} of its budget "
                f"of {self.budget:,} shots left, so they were not sent. Raise the budget, or ask for less."
            )
