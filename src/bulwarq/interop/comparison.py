"""Checking that an import is its source: the same outputs, and the same verdicts."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bulwarq.backends import Simulator
from bulwarq.data import Schema
from bulwarq.errors import BulwarqError, UnsupportedError
from bulwarq.interop.examples import Reading, flat_output
from bulwarq.interop.imported import Imported
from bulwarq.interop.sources import DecisionRule, Source

_TOLERANCES = {torch.float32: 5e-4, torch.float64: 1e-5}  # times the size of the outputs, if above 1
_FEWEST_CHECKS = 3
_PREDICTED_ROWS = 32
_DRAWS, _DEVIATIONS = 32, 5  # of shot noise
_LIBRARIES = "sklearn", "qiskit_machine_learning", "squlearn"


def check_outputs(model: Imported, source: Source, reading: Reading) -> None:
    """Compare the model, run on a batch, with the source on inputs that the recording never saw."""
    samples, wanted = [], []
    for sample in _trial_inputs(reading.rows[:4], model.schema):
        # The source may refuse, or give NaN for, an input outside its domain.
        with suppress(ValueError, TypeError, ArithmeticError, AssertionError):
            output = flat_output(source.exact(reading.argument(sample.clone()))).to(sample.real)
            if output.isfinite().all():
                samples.append(sample)
                wanted.append(output)
    if len(samples) < _FEWEST_CHECKS:
        raise UnsupportedError(
            f"The import cannot be checked: the source gives a finite answer for only {len(samples)} of "
            "the inputs tried. Give a batch of four valid inputs as the example."
        )
    try:
        found = model(torch.stack(samples))
    except (RuntimeError, NotImplementedError) as error:
        raise UnsupportedError(f"This model's classical part cannot be run on a batch: {error}") from error
    for ours, theirs in zip(found, wanted, strict=True):
        if gap := _gap(ours, theirs):
            raise UnsupportedError(
                f"The imported model differs from its source by {gap:.2g} on a trial input. "
                "The source may be random or noisy, keep state between calls, or compute outside torch."
            )
    if reading.several and _mixes_rows(source, torch.stack(samples), torch.cat(wanted)):
        raise UnsupportedError(
            "This model's answer for a row depends on the other rows of its batch, as with x.mean(0) or "
            "x / x.max(), so it has no one answer to audit. Store such statistics as constants, or take "
            "them along the row, as in x.amax(-1, keepdim=True)."
        )


def check_stock_predict(estimator: Any) -> None:
    """Refuse a `predict` of the user's own. Rows cannot vouch for it, since it may differ only near a tie."""
    if str(getattr(estimator.predict, "__module__", "")).partition(".")[0] not in _LIBRARIES:
        raise UnsupportedError(
            f"This {type(estimator).__name__} replaces its library's predict, so its rule is unknown."
        )


def check_verdicts(model: Imported, rule: DecisionRule, order: list[int], rows: Tensor) -> None:
    """Compare with the source's own `predict`. Only a tie, or its shots, may excuse a difference."""
    rows = rows[torch.linspace(0, len(rows) - 1, min(len(rows), _PREDICTED_ROWS)).long()]
    try:
        places = rule.predict(rows.cpu().numpy().copy())
    except BulwarqError:
        raise
    except Exception as error:
        raise UnsupportedError(
            f"The import cannot be checked, since predict raises {type(error).__name__}: {error!s:.200}"
        ) from error
    theirs = torch.tensor([order.index(place) for place in places], device=rows.device)
    scores = model.outputs.scores(model(rows))
    ours, each = scores.argmax(1), torch.arange(len(rows))

    def lead(scores: Tensor) -> Tensor:
        return scores[each, ours] - scores[each, theirs]

    excused = torch.full_like(scores[:, 0], _TOLERANCES[rows.real.dtype] * max(1, float(scores.abs().max())))
    if (shots := model.config.origin.shots) and (ours != theirs).any():
        view = model.on(Simulator(shots=shots, seed=0))
        draws = torch.stack([lead(model.outputs.scores(view(rows))) for _ in range(_DRAWS)])
        excused += _DEVIATIONS * draws.std(0)
    if n_different := int((lead(scores) > excused).sum()):
        raise UnsupportedError(
            f"The import gives another class than the model's own predict on {n_different} of {len(rows)} "
            "rows, so it would not be your classifier."
        )


def _mixes_rows(source: Source, rows: Tensor, one_by_one: Tensor) -> bool:
    try:
        together = flat_output(source.exact(rows)).to(one_by_one)
    except Exception:  # code for one sample, which took two only by chance
        return False
    # Sorted, since a source may lay its outputs out by row or by observable.
    return together.shape == one_by_one.shape and bool(_gap(together.sort().values, one_by_one.sort().values))


def _gap(ours: Tensor, theirs: Tensor) -> float:
    """Return the largest difference, or zero if rounding explains it."""
    gap = float((ours - theirs).abs().max()) if ours.shape == theirs.shape else torch.inf
    return 0 if gap <= _TOLERANCES[ours.dtype] * max(1, float(theirs.abs().max())) else gap


def _trial_inputs(rows: Tensor, schema: Schema) -> Iterator[Tensor]:
    """Yield the example's other rows, inputs near its first, and inputs far from it."""
    first, generator = rows[0].cpu(), torch.Generator().manual_seed(0)

    if schema.states:  # mostly random ones, since the example's may all be real
        shape = 2 * _FEWEST_CHECKS, len(first)
        yield from rows[1:2]
        yield from F.normalize(torch.randn(shape, generator=generator, dtype=first.dtype)).to(rows.device)
        return

    def noise() -> Tensor:
        return torch.rand(first.shape, generator=generator, dtype=first.dtype)

    def same_length(sample: Tensor) -> Tensor:  # for sources that insist on unit amplitudes
        return sample * first.norm() / sample.norm()  # type: ignore[no-any-return]

    trials = [first * (0.5 + noise() / 2), first + noise() - 0.5, noise(), 6 * noise() - 3]
    trials += [same_length(noise() + 0.01) for _ in range(_FEWEST_CHECKS)]
    if schema.bounds:
        lower, upper = (torch.tensor(side).to(first).expand(first.numel()) for side in schema.bounds)
        trials = [trial.flatten().clamp(lower, upper).reshape(first.shape) for trial in trials]
    yield from rows[1:]
    yield from (trial.to(rows.device) for trial in trials)
