"""Any torch module, seen as attacks and proofs need it: flat rows in, one logit a class out."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import chain

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from bulwarq.errors import InputError, UnsupportedError
from bulwarq.models.base import Classifier
from bulwarq.models.borrowing import Model, check_callable, frozen, parts_of, shots_from_torch
from bulwarq.models.outputs import are_probabilities, both_probabilities, class_logits, leaves_0_to_1
from bulwarq.models.seeding import seeded
from bulwarq.settings import Seed, Settings, validated
from bulwarq.tensors import ArrayLike, as_tensor, check_finite
from bulwarq.threats import Threat

REPEATS = 8  # runs of a random model behind each logit and gradient
_VALUES_A_CALL = 2**18


class _Options(Settings):
    seed: Seed
    batch_size: PositiveInt | None


@contextmanager
def examined(
    model: Model, x: ArrayLike, *, seed: int = 0, batch_size: int | None = None
) -> Iterator["Victim"]:
    """Yield `model` as a `Victim` for the batch `x`, frozen, and with its randomness set by `seed`."""
    options = validated(_Options, seed=seed, batch_size=batch_size)
    for part in parts_of(model):
        if check_private := getattr(part, "check_private", None):
            check_private("An attack")  # the inputs that it tries depend on the labels
    x = as_tensor(x, "x")
    with frozen(model), shots_from_torch(model), seeded(options.seed, _like(model, x).device):
        victim = Victim(model, x, options.batch_size)
        if len(victim.rows):
            victim.get_acquainted()
        yield victim


class Victim:
    """A model and a checked batch. One from `examined` is ready, and a new one has run nothing.

    One output is read as two classes, and probabilities as their logarithms. Calls are made in chunks.
    """

    def __init__(self, model: Model, x: ArrayLike, batch_size: int | None = None) -> None:
        check_callable(model)
        self.model = model
        self.x = as_tensor(x, "x").detach()
        if self.x.ndim < 2 or not self.x.shape[1:].numel() or self.x.is_complex():
            raise InputError(
                f"x has shape {tuple(self.x.shape)} and type {self.x.dtype}, but must be a batch of real "
                "inputs, (rows, features...). For one sample, pass x[None]."
            )
        self.shape = self.x.shape[1:]
        self.rows = self.x.flatten(1).to(_like(model, self.x), copy=True)  # as the model will see them
        check_finite(self.rows, "x")
        self.batch_size = batch_size or min(max(_VALUES_A_CALL // self.shape.numel(), 8), 1024)
        self.unanswered = False  # whether the model has since refused an input, or given NaN
        self.probabilities = False
        self.n_classes: int | None = None  # unknown until the model has run
        if isinstance(model, Classifier):
            model.rows(self.x)
            self.n_classes = len(model.class_names)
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

    @cached_property
    def predictions(self) -> Tensor:
        """The class that the model gives to each of `rows`."""
        return self.logits(self.rows).argmax(1)

    def check_not_empty(self) -> None:
        if not len(self.rows):
            raise InputError("x has no rows. Give at least one sample.")

    def facing(self, threat: Threat) -> Threat:
        """Return `threat` with this model's bounds and fixed features, checked against the batch."""
        return threat.for_model(self.model, self.rows.view(self.x.shape))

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
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                raise UnsupportedError(
                    f"The model gives no gradient for its input ({error}). Use Square, SPSA or evaluate."
                ) from error
            logits.append(answer.detach())
        return _joined(logits), _joined(gradients)

    def _shaped(self, rows: Tensor) -> Tensor:
        return rows if len(self.shape) == 1 else rows.reshape(-1, *self.shape)

    def _outputs(self, rows: Tensor) -> Tensor:
        # The copy guards the search against a model that changes its input in place.
        outputs: object = self.model(self._shaped(rows).clone())
        if not isinstance(outputs, Tensor) or (len(rows) > 1 and outputs.shape[:1] != rows.shape[:1]):
            got = f"shape {tuple(outputs.shape)}" if isinstance(outputs, Tensor) else type(outputs).__name__
            raise InputError(
                f"The model returned {got} for {len(rows)} rows. Return a tensor (rows, classes)."
            )
        if outputs.ndim != 2 or len(outputs) != len(rows):
            outputs = outputs.reshape(len(rows), -1)
        if outputs.shape[1] == 1 and not outputs.is_floating_point() and outputs.max() > 1:
            raise UnsupportedError(
                f"The model returns class numbers, such as {int(outputs.max())}. Return a score for each "
                "class, or if only the class is known, torch.nn.functional.one_hot(classes, n_classes)."
            )
        return outputs.to(rows)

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
            return self._as_logits(self._outputs(rows))
        except InputError:
            if len(rows) == 1:
                return (rows[:, :1] * math.nan).expand(1, self.n_classes or 2)
            return torch.cat([self._answer(half) for half in rows.chunk(2)])

    def _as_logits(self, outputs: Tensor) -> Tensor:
        if self.probabilities:
            return both_probabilities(outputs).clamp(min=torch.finfo(outputs.dtype).tiny).log()
        return class_logits(outputs)

    @torch.no_grad()
    def get_acquainted(self) -> None:
        """Learn from the model's behaviour what its outputs mean and whether they are random."""
        try:
            outputs = torch.cat([self._outputs(chunk) for chunk in self.rows.split(self.batch_size)])
        except (RuntimeError, IndexError, TypeError) as error:
            raise InputError(f"The model failed on x of shape {tuple(self.x.shape)}: {error}") from error
        check_finite(outputs.where(outputs != -math.inf, 0), "The model's output")
        self.n_classes = max(outputs.shape[1], 2)
        if outputs.min() >= 0 and outputs.max() <= 1:
            one = outputs.shape[1] == 1
            self.probabilities = self._stays_a_probability() if one else are_probabilities(outputs, 1e-3)
        self.magnitude = float(self._tamed(self._as_logits(outputs)).topk(2).values.abs().amax(1).median())
        some = self.rows[:: -(-len(self.rows) // 64)]
        some = some.repeat(-(-16 // len(some)), 1)
        first, second = self.draw(some), self.draw(some)
        noise = float((first - second).square().nanmean().div(2).sqrt())
        if noise > torch.finfo(first.dtype).eps * 8 * self.magnitude:  # a GPU's sums vary by less
            self.noise = noise

    def _stays_a_probability(self) -> bool:
        """Tell a lone probability from a logit that is small on these rows, by looking far from them."""
        some = self.rows[torch.arange(256) % len(self.rows)]
        reach = torch.logspace(-1, 1, len(some))[:, None].to(some) * (1 + self.rows.abs().amax(0))
        return not leaves_0_to_1(self.draw(some + reach * torch.randn_like(some))[:, 1])


def _joined(chunks: list[Tensor]) -> Tensor:
    """Skip the copy, and its step in every backward pass, when there is one chunk."""
    return chunks[0] if len(chunks) == 1 else torch.cat(chunks)


def _like(model: Model, x: Tensor) -> Tensor:
    """Return a tensor with the precision and device that the model works in."""
    own = chain(model.parameters(), model.buffers()) if isinstance(model, nn.Module) else ()
    return next((t for t in chain(own, [x]) if t.is_floating_point()), torch.empty(0, device=x.device))
