"""What all importers share: record the source on one sample, build the model, and check the two agree."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from bulwarq.arguments.settings import validated
from bulwarq.arguments.tensors import ArrayLike, as_tensor, check_finite
from bulwarq.data import Dataset, Schema
from bulwarq.data.dataset import as_limits
from bulwarq.data.names import as_names, numbered
from bulwarq.errors import BulwarqError, InputError, UnsupportedError
from bulwarq.models.imported import Imported
from bulwarq.models.model_state import evaluating
from bulwarq.models.outputs import PROBABILITIES, Outputs
from bulwarq.models.probe import probe_outputs
from bulwarq.program.compaction import compact
from bulwarq.program.tracer import Tracer

Bounds = tuple[ArrayLike, ArrayLike] | None

_TOLERANCES = {torch.float32: 5e-4, torch.float64: 1e-5}  # times the size of the outputs, if above 1
_FEWEST_CHECKS = 3


@dataclass(frozen=True)
class Source:
    """Torch code from a sample to outputs, whose circuits can be run in two ways.

    Inside `recorded(tracer)` they go to the tracer. Inside `exact()` they run on their own library's
    exact simulator, and never on a device that costs money.
    """

    call: Callable[[Tensor], Any]
    recorded: Callable[[Tracer], AbstractContextManager[Any]]
    exact: Callable[[], AbstractContextManager[Any]]
    weights: dict[str, Tensor] = field(default_factory=dict)
    dtype: torch.dtype | None = None  # None if it follows the input
    n_inputs: int | None = None  # if known without an example


@dataclass(frozen=True)
class _Reading:
    """One way to take an example: as rows of some shape, which the source wants bare or in a batch."""

    rows: Tensor
    batched: bool
    several: bool = False  # whether it takes more than one row at a time

    def output(self, source: Source, sample: Tensor) -> Tensor:
        return _outputs(source, sample[None] if self.batched else sample)


def _outputs(source: Source, x: Tensor) -> Tensor:
    output = source.call(x)
    if isinstance(output, list | tuple) and all(isinstance(part, Tensor) for part in output):
        output = torch.cat([part.flatten() for part in output])
    if not isinstance(output, Tensor) or not output.numel():
        raise InputError(
            f"The model returns {output!r:.60}, but must return a torch tensor of class scores. "
            "If a function's weights are NumPy arrays, make them its arguments and give them as weights=."
        )
    return output.flatten()


def trainable(module: Any) -> dict[str, Tensor]:
    """Return the weights that the imported model may train. Frozen ones become its constants."""
    named = module.named_parameters() if isinstance(module, nn.Module) else ()
    return {name: weight for name, weight in named if weight.requires_grad}


def import_source(
    source: Source, example: ArrayLike | Dataset | None, bounds: Bounds, class_names: Sequence[str] | None
) -> Imported:
    """Return the source as a model of ours, or refuse it."""
    class_names = as_names(class_names, "class_names")
    # Inference mode would hide composite operators from the tracer, and leave weights that cannot train.
    with torch.inference_mode(False), torch.no_grad(), evaluating(source.call):
        reading = _choose_reading(source, example)
        sample = reading.rows[0].clone()
        tracer = Tracer(sample, source.weights)
        known = example.schema if isinstance(example, Dataset) else None

        def built(output: Tensor) -> Imported:
            listing, constants = compact(tracer, tracer.tags(output))
            if not listing.runs:
                raise UnsupportedError(
                    "This model's output comes from no quantum circuit, so there is nothing to import. "
                    "Attacks and audits take any torch module as it is."
                )
            model = Imported(_schema(known, sample.shape, len(output), bounds, class_names), listing)
            model.to(sample.device, sample.dtype).eval()
            model.program.constants.copy_(constants)
            if source.weights:
                model.program.weight.copy_(torch.cat([w.flatten().double() for w in source.weights.values()]))
            return model

        with source.recorded(tracer), tracer.watching():
            output = reading.output(source, sample)
        model = built(output)
        _check(model, source, reading)
        stated = getattr(source.call, "outputs", None)
        outputs = stated if isinstance(stated, Outputs) else probe_outputs(model, reading.rows)
        if len(output) == 1 and outputs == PROBABILITIES:
            with tracer.watching():
                output = outputs.scores(output)[0]
            model = built(output)
        model.outputs = outputs
        return model


def _choose_reading(source: Source, example: ArrayLike | Dataset | None) -> _Reading:
    """Return the first reading of the example that the source can run. A batch is tried first."""
    if example is None and source.n_inputs is None:
        raise InputError("A torch module needs an example. Give a batch of its inputs, or a Dataset.")
    if example is None:
        return _Reading(torch.full((1, source.n_inputs or 0), 0.5, dtype=source.dtype), batched=True)
    x = example.x_train if isinstance(example, Dataset) else as_tensor(example, "example").detach()
    if not x.numel() or x.is_complex():
        raise InputError(f"example has shape {tuple(x.shape)} and type {x.dtype}. Give some real inputs.")
    x = torch.atleast_1d(x).to(source.dtype or (x.dtype if x.dtype in _TOLERANCES else torch.float32))
    x = x.to(next(iter(source.weights.values()), x).device).contiguous()
    check_finite(x, "example")
    as_rows = [x[:4]] if x.ndim > 1 else []
    as_rows.append(x[:4].flatten(1) if isinstance(example, Dataset) else x[None])
    failures = []
    # Code meant for one sample often runs on a batch of one, with another meaning. So it comes last.
    for rows, n_copies in itertools.product(as_rows, (2, 0, 1)):
        reading = _Reading(rows, batched=n_copies > 0, several=n_copies > 1)
        try:
            with source.exact():
                size = len(reading.output(source, rows[0].clone()))
                if n_copies == 2 and len(_outputs(source, rows[[0, 0]])) != 2 * size:
                    continue
        except BulwarqError:
            raise
        except Exception as error:  # the user's own code, which may raise anything
            failures.append(error)
        else:
            return reading
    raise InputError(
        f"The model fails on the example of shape {tuple(x.shape)}, taken as a batch or as one sample: "
        f"{failures[0]!r:.300}. Give inputs that the model itself accepts."
    ) from failures[0]


def _schema(
    known: Schema | None, shape: torch.Size, n_outputs: int, bounds: Bounds, names: Sequence[str] | None
) -> Schema:
    numbers = range(max(2, n_outputs))
    unnamed = {"input_shape": shape, "class_names": numbered(len(numbers)), "class_numbers": numbers}
    fields: dict[str, Any] = dict(known or unnamed)
    if bounds is not None:
        fields["bounds"] = as_limits(bounds, shape)
    if names is not None:
        fields["class_names"] = names
        fields["class_numbers"] = fields["class_numbers"] if known else range(len(names))
    if shape.numel():
        return validated(Schema, **fields)
    # A circuit without parameters is worth importing, though no data set could have its schema.
    return validated(Schema, **fields | {"input_shape": (1,)}).model_copy(update={"input_shape": (0,)})


def _check(model: Imported, source: Source, reading: _Reading) -> None:
    """Compare the model, run on a batch, with the source on inputs that the recording never saw."""
    samples, wanted = [], []
    for sample in _trial_inputs(reading.rows, model.schema):
        # The source may refuse, or give NaN for, an input outside its domain.
        with suppress(ValueError, TypeError, ArithmeticError, AssertionError), source.exact():
            output = reading.output(source, sample.clone()).to(sample)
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


def _mixes_rows(source: Source, rows: Tensor, one_by_one: Tensor) -> bool:
    try:
        with source.exact():
            together = _outputs(source, rows).to(one_by_one)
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
