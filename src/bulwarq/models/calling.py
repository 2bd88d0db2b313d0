"""Calling a model of the user's own, which may take batches, only a batch of one, or only one sample."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bulwarq.arguments.states import in_precision
from bulwarq.errors import BulwarqError, InputError, UnsupportedError
from bulwarq.models.model_state import Model
from bulwarq.models.seeds import seeded

Form = Literal["a batch", "a batch of two or more", "a batch of one", "one sample"]

_ROWS = 4
_RUNS, _DEVIATIONS = 8, 1.5  # of a random model. The limit comes to six standard errors.


def checked_output(model: Model, x: Tensor) -> Tensor:
    """Run a model on a copy of `x`, which it may change in place, and return [rows, outputs]."""
    output: object = model(x.clone())
    if not isinstance(output, Tensor) or (len(x) > 1 and output.shape[:1] != x.shape[:1]):
        got = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
        raise InputError(f"The model returned {got} for {len(x)} rows. Return a tensor (rows, classes).")
    output = real_scores(output)
    if output.ndim != 2 or len(output) != len(x):
        output = output.reshape(len(x), -1)
    if output.shape[1] == 1 and not output.is_floating_point() and output.max() > 1:
        raise UnsupportedError(
            f"The model returns class numbers, such as {int(output.max())}. Return a score for each "
            "class, or if only the class is known, torch.nn.functional.one_hot(classes, n_classes)."
        )
    return in_precision(output, x)


def real_scores(output: Tensor) -> Tensor:
    """A `TorchLayer` casts its expectations to the type of its input, so they may come back complex."""
    if not output.is_complex():
        return output
    if (output.imag.abs() > 1e-5 * (1 + output.real.abs())).any():
        raise InputError("The model returns complex numbers. Return a real score for each class.")
    return output.real


def check_not_class_numbers(scores: Tensor, how_to_say: str) -> None:
    """Refuse labels such as 1 and 2 in place of a lone score, where all above 0 would count as class 1."""
    values = scores.unique()
    if (values >= 0).all() and (values > 0).sum() > 1 and values.equal(values.round()):
        raise InputError(
            f"The model returns class numbers, such as {int(values.max())}. Return the scores that they come "
            f"from, or for two classes give a threshold between their numbers, {how_to_say}."
        )


def working_type(model: object, x: Tensor) -> Tensor:
    """Return a tensor with the precision and device that the model works in."""
    tensors = [*chain(model.parameters(), model.buffers()), x] if isinstance(model, nn.Module) else [x]
    if x.is_complex():  # a model of states may hold nothing but complex weights
        tensors += [t.detach().real for t in tensors if t.is_complex()]
    return next((t for t in tensors if t.is_floating_point()), torch.empty(0, device=x.device))


def described(error: BaseException | None) -> str:
    """Quote an exception from the user's code inside a sentence."""
    return f"{type(error).__name__}: {' '.join(str(error).split()):.200}".rstrip(".: ")


@dataclass(frozen=True)
class Calling:
    """A way to get [rows, outputs] from a model for a batch of any size."""

    form: Form = "a batch"
    flat: bool = False  # whether each sample must be flattened
    mixes_rows: bool = False  # whether it takes a batch, but a row's answer then depends on the others

    def __call__(self, model: Model, x: Tensor) -> Tensor:
        x = x.flatten(1) if self.flat else x
        if self.form == "a batch of one":
            return torch.cat([checked_output(model, row) for row in x.split(1)])
        if self.form == "one sample":
            return torch.cat([checked_output(lambda one: model(one[0]), row) for row in x.split(1)])
        if self.form == "a batch of two or more" and len(x) == 1:
            return checked_output(model, torch.cat([x, x]))[:1]
        return checked_output(model, x)


AS_A_BATCH = Calling()


@torch.no_grad()
def find_calling(
    model: Model, x: Tensor, batch_size: int | None = None, n_classes: int | None = None
) -> Calling:
    """Try a model in eval mode on a few rows of `x`. If it takes them in no form, show its own exception."""
    rows = x[[(len(x) - 1) * third // 3 for third in (0, 3, 1, 2)]]
    choices = [rows]
    if rows[1].equal(rows[0]):  # equal rows would hide a model that gives all of them the first one's answer
        shifts = torch.linspace(0, 0.1, _ROWS).to(rows).view(-1, *[1] * (x.ndim - 1))
        shifted = rows * (1 - shifts) + shifts / 2
        choices.insert(0, F.normalize(shifted) if x.is_complex() else shifted)
    failures: dict[str, tuple[Form, Exception]] = {}
    with seeded(0, x.device):
        for rows in choices:
            for flat in (False, True)[: 1 + (x.ndim > 2)]:
                trial = _Trial(model, rows, flat, failures)
                if found := trial.calling(batch_size or _ROWS, n_classes):
                    return found
    (_, first), *_ = failures.values()
    if isinstance(first, BulwarqError) and len(failures) == 1:
        raise first
    shown = [f"Given {form}, it raises {text}." for text, (form, _) in list(failures.items())[:3]]
    raise InputError(f"The model failed on x of shape {tuple(x.shape)}. {' '.join(shown)}") from first


@dataclass(frozen=True)
class _Trial:
    model: Model
    rows: Tensor
    flat: bool
    failures: dict[str, tuple[Form, Exception]]  # each different exception, by its text

    def calling(self, batch_size: int, n_classes: int | None) -> Calling | None:
        if batch_size == 1 and self._tried("a batch of one", self.rows) is not None:
            return Calling("a batch of one", self.flat)
        rows = self.rows[: max(batch_size, 2)]
        # Two sizes, since code for one sample may return as many values as a batch has rows by chance.
        together = self._tried("a batch", rows)
        if together is None or (len(rows) > 2 and self._tried("a batch", rows[1:]) is None):
            return self._looped(n_classes)
        lone_forms: dict[Form, bool] = {"a batch": False, "a batch of two or more": False}
        for form in lone_forms:
            alone = self._tried(form, rows, singly=True)
            lone_forms[form] = alone is not None
            if alone is not None and self._agree(
                (together, lambda: self._run("a batch", rows)),
                (alone, lambda: self._run(form, rows, singly=True)),  # noqa: B023
            ):
                return Calling(form, self.flat)
        if lone_forms["a batch"]:
            return Calling("a batch of one", self.flat, mixes_rows=True)
        raise UnsupportedError(
            f"The model fails on a batch of one row ({next(reversed(self.failures))}), and in a larger batch "
            "a row's answer depends on the others. Each sample needs an answer of its own."
        )

    def _looped(self, n_classes: int | None) -> Calling | None:
        """Code for either form often runs on the other with another meaning, so neither is preferred."""
        forms: tuple[Form, Form] = "a batch of one", "one sample"
        ran = {form: output for form in forms if (output := self._tried(form, self.rows)) is not None}
        fit = {form: output for form, output in ran.items() if max(output.shape[1], 2) == n_classes} or ran
        if len(fit) == 2 and not self._agree(
            (fit[forms[0]], lambda: self._run(forms[0], self.rows)),
            (fit[forms[1]], lambda: self._run(forms[1], self.rows)),
        ):
            raise InputError(
                "The model takes no batch of several rows, and it answers one sample differently from a "
                "batch of one. Loop over the rows in the form that you mean, as in "
                "lambda x: torch.stack([model(sample) for sample in x])."
            )
        return Calling(next(iter(fit)), self.flat) if fit else None

    def _run(self, form: Form, rows: Tensor, *, singly: bool = False) -> Tensor:
        calling = Calling(form, self.flat)
        return torch.cat([calling(self.model, chunk) for chunk in rows.split(1 if singly else len(rows))])

    def _tried(self, form: Form, rows: Tensor, *, singly: bool = False) -> Tensor | None:
        try:
            return self._run(form, rows, singly=singly)
        except Exception as error:  # the user's own code, which may raise anything
            if isinstance(error, BulwarqError | torch.OutOfMemoryError) and not isinstance(error, InputError):
                raise
            cause = error.__cause__ if isinstance(error, InputError) and error.__cause__ else error
            self.failures.setdefault(described(cause), (form, error))
            return None

    @staticmethod
    def _agree(*sides: tuple[Tensor, Callable[[], Tensor]]) -> bool:
        """Compare two outputs. If they differ, run both again to see whether chance explains it."""
        (first, _), (second, _) = sides
        if first.shape != second.shape:
            return False
        size = torch.cat([first, second]).nan_to_num(0, 0, 0).abs().max()
        rounding = max(1e-3, 8 * torch.finfo(first.dtype).eps) * size + 1e-6
        if not ((first - second).abs() > rounding).any():
            return True
        first, second = (torch.stack([again() for _ in range(_RUNS)]) for _, again in sides)
        chance = _DEVIATIONS * (first.std(0) + second.std(0))
        return not ((first.mean(0) - second.mean(0)).abs() > rounding + chance).any()
