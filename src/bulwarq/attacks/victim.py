"""Any torch module, seen as attacks and proofs need it: flat rows in, one logit per class out."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor

from bulwarq import interop
from bulwarq.arguments.settings import Seed, checked
from bulwarq.arguments.states import as_states, could_be_states, real_rows, shaped_like
from bulwarq.arguments.tensors import ArrayLike, as_tensor, check_finite
from bulwarq.errors import BulwarqError, InputError, UnsupportedError
from bulwarq.models.calling import AS_A_BATCH, check_not_class_numbers, find_calling, working_type
from bulwarq.models.declaration import Declaring, declaration_of, outputs_of
from bulwarq.models.model_state import Model, check_callable, frozen, shots_from_torch
from bulwarq.models.outputs import LOGITS
from bulwarq.models.probe import blaming_the_input
from bulwarq.models.seeds import seeded
from bulwarq.models.threshold import check_assumed_threshold
from bulwarq.threats import Threat

REPEATS = 8  # runs of a random model behind each logit and gradient
_VALUES_PER_CALL = 2**18


def attackable(model: Any, x: ArrayLike) -> Any:
    """Import an estimator, whose labels are then the places of its sorted classes. Leave all else be."""
    return interop.import_model(model, x) if hasattr(model, "predict") and not callable(model) else model


@checked
@contextmanager
def examined(
    model: Any, x: ArrayLike, *, seed: Seed = 0, batch_size: PositiveInt | None = None
) -> Iterator["Victim"]:
    """Yield `model` as a `Victim` for the batch `x`, frozen, and with its randomness set by `seed`."""
    model = attackable(model, x)
    declaration_of(model).check_private("An attack")  # the inputs that it tries depend on the labels
    x = as_tensor(x, "x")
    with frozen(model), shots_from_torch(model), seeded(seed, working_type(model, x).device):
        victim = Victim(model, x, batch_size)
        if len(victim.rows):
            victim.observe()
        yield victim


class Victim:
    """A model and a checked batch. One from `examined` is ready, and a new one has run nothing.

    One output is read as two classes, and probabilities as their logarithms. Calls are made in chunks.
    """

    def __init__(self, model: Model, x: ArrayLike, batch_size: int | None = None) -> None:
        check_callable(model)
        self.model, self.declared = model, declaration_of(model)
        self.x = as_tensor(x, "x").detach()
        if self.x.ndim < 2 or not self.x.shape[1:].numel():
            raise InputError(
                f"x has shape {tuple(self.x.shape)}, but must be a batch of "
                "inputs, (rows, features...). For one sample, pass x[None]."
            )
        if self.x.is_complex() or (self.declared.schema and self.declared.schema.states):
            self.x = as_states(self.x, "x")
        self.shape, rows = self.x.shape[1:], real_rows(self.x)
        self.rows = rows.to(working_type(model, self.x), copy=True)  # as the model will see them
        check_finite(self.rows, "x")
        self.batch_size = batch_size or min(max(_VALUES_PER_CALL // self.shape.numel(), 8), 1024)
        self.calling = AS_A_BATCH
        self.unanswered = False  # whether the model has since refused an input, or given NaN
        self.declared.check_inputs(self.x)
        # For a module of the user's own, these are unknown until it has run.
        self.outputs = self.declared.outputs or LOGITS
        self.n_classes = self.declared.schema.n_classes if self.declared.schema else None
        self._lone_scores: Tensor | None = None  # on `rows`, if their threshold is only assumed
        self.noise = 0.0  # the standard deviation of a logit between runs
        self.magnitude = 0.0  # of a typical row's largest logit

    @property
    def random(self) -> bool:
        return self.noise > 0

    @property
    def repeats(self) -> int:
        return REPEATS if self.random else 1

    @property
    def tolerance(self) -> float:
        """A difference of logits that neither rounding nor a random model's next run is likely to undo."""
        return 256 * torch.finfo(self.rows.dtype).eps * self.magnitude + 4 * self.noise

    @property
    def has_real_amplitudes(self) -> bool:
        """Whether the inputs are, or could be, real amplitudes, of which no threat tries complex changes."""
        encoded = any(part.encoding == "amplitude" for part in self.declared.circuits)
        return not self.x.is_complex() and (encoded or could_be_states(self.x))

    @cached_property
    def predictions(self) -> Tensor:
        """The class that the model gives to each of `rows`."""
        return self.logits(self.rows).argmax(1)

    def check_not_empty(self) -> None:
        if not len(self.rows):
            raise InputError("x has no rows. Give at least one sample.")

    def check_threshold(self, labels: Tensor) -> None:
        """Refuse to assume a threshold of 0 for a score that the labels show to be meant for 0.5."""
        if self._lone_scores is not None:
            how = 'as in model.outputs = bq.models.Outputs("score", threshold=0.5)'
            check_not_class_numbers(self._lone_scores, how)
            check_assumed_threshold(self._lone_scores, labels, how)

    def facing(self, threat: Threat) -> Threat:
        """Return `threat` with this model's bounds and fixed features, checked against the batch."""
        return threat.for_model(self.model, self._shaped(self.rows))

    def draw(self, rows: Tensor) -> Tensor:
        """Return logits [B, classes] from one run of the model."""
        with torch.no_grad():
            return self._answers(rows)

    def logits(self, rows: Tensor) -> Tensor:
        """Return logits [B, classes], averaged if the model is random."""
        with torch.no_grad():
            return self._mean_answers(rows)

    def predict(self, rows: Tensor) -> Tensor:
        """Return the class of each row, from one run of the model."""
        return self.draw(rows).argmax(1)

    def gradient(self, rows: Tensor, loss: Callable[[Tensor, slice], Tensor]) -> tuple[Tensor, Tensor]:
        """Return the logits, and each row's gradient of `loss(logits of some rows, which rows)`.

        For a random model the loss is taken on the mean logits, so both are averaged.
        """
        size, logits, gradients = max(self.batch_size // self.repeats, 1), [], list[Tensor]()
        for start in range(0, len(rows), size):
            which = slice(start, start + size)
            chunk = rows[which].detach().requires_grad_()
            try:
                answer = self._mean_answers(chunk)
                gradients += torch.autograd.grad(loss(answer, which).sum(), chunk)
            except (torch.OutOfMemoryError, BulwarqError):
                raise
            except Exception as error:  # a hand-written backward pass may raise anything
                raise UnsupportedError(
                    f"The model gives no gradient for its input ({error}). Use Square, SPSA or evaluate."
                ) from error
            logits.append(answer.detach())
        return _joined(logits), _joined(gradients)

    def _shaped(self, rows: Tensor) -> Tensor:
        return shaped_like(rows, self.x)

    def _mean_answers(self, rows: Tensor) -> Tensor:
        if not self.random:
            return self._answers(rows)
        return self._answers(rows.repeat(REPEATS, 1)).view(REPEATS, len(rows), self.n_classes or 2).mean(0)

    def _answers(self, rows: Tensor) -> Tensor:
        chunks = rows.split(self.batch_size) if len(rows) > self.batch_size else [rows]
        return self._tamed(_joined([self._answer(chunk) for chunk in chunks]))

    def _tamed(self, logits: Tensor) -> Tensor:
        """Note NaN, and cap logits so that their sums stay finite. Most need neither."""
        limit = torch.finfo(logits.dtype).max / 64
        size = float(logits.detach().abs().sum())
        self.unanswered |= math.isnan(size)
        return logits if size <= limit else logits.clamp(-limit, limit)

    def _answer(self, rows: Tensor) -> Tensor:
        """Return logits, which are NaN for a row that the model refuses, such as all-zero amplitudes."""
        if not len(rows):
            return rows.new_empty(0, self.n_classes or 2)
        try:
            return self.outputs.logits(self.calling(self.model, self._shaped(rows)))
        except InputError:
            if len(rows) == 1:
                return (rows[:, :1] * math.nan).expand(1, self.n_classes or 2)
            return torch.cat([self._answer(half) for half in rows.chunk(2)])

    @torch.no_grad()
    def observe(self) -> None:
        """Run the model on its rows, to learn the size of its logits and whether they are random."""
        x = self._shaped(self.rows)
        if not isinstance(self.model, Declaring) and not self.declared.providers:  # trials would be billed
            self.calling = find_calling(self.model, x, self.batch_size)
        with blaming_the_input(self.x):
            output = torch.cat([self.calling(self.model, chunk) for chunk in x.split(self.batch_size)])
        check_finite(output.where(output != -math.inf, 0), "The model's output")
        self.outputs = outputs_of(self.model, x, self.batch_size, self.calling)
        self.n_classes = max(output.shape[1], 2)
        self._lone_scores = output[:, 0].cpu() if self.outputs.assumed else None
        self.magnitude = float(self._tamed(self.outputs.logits(output)).topk(2).values.abs().amax(1).median())
        some = self.rows[:: -(-len(self.rows) // 64)]
        some = some.repeat(-(-16 // len(some)), 1)
        first, second = self.draw(some), self.draw(some)
        noise = float((first - second).square().nanmean().div(2).sqrt())
        if noise > torch.finfo(first.dtype).eps * 8 * self.magnitude:  # a GPU's sums vary by less
            self.noise = noise


def _joined(chunks: list[Tensor]) -> Tensor:
    """Skip the copy, and its step in every backward pass, when there is one chunk."""
    return chunks[0] if len(chunks) == 1 else torch.cat(chunks)
