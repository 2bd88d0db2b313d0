"""What all importers share: trace the source on one sample, build the model, and check that they agree."""

import re
import traceback
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from bulwarq.arguments.settings import validated
from bulwarq.arguments.tensors import ArrayLike
from bulwarq.data import Dataset, Schema
from bulwarq.data.dataset import as_limits
from bulwarq.data.names import as_names, listed, numbered
from bulwarq.errors import BulwarqError, InputError, UnsupportedError, option
from bulwarq.interop.classes import check_class_order, class_order, label_names
from bulwarq.interop.comparison import check_outputs, check_verdicts
from bulwarq.interop.examples import Example, choose_reading, flat_output
from bulwarq.interop.imported import Imported, ImportedConfig, Origin
from bulwarq.interop.sources import Source
from bulwarq.interop.state_inputs import StateTracer, check_prepared_whole, real_state
from bulwarq.models.outputs import LOGITS, PROBABILITIES, Outputs
from bulwarq.models.probe import probe_outputs
from bulwarq.models.threshold import check_assumed_threshold
from bulwarq.program.compaction import compact
from bulwarq.program.tracer import Tracer

Bounds = tuple[ArrayLike, ArrayLike] | None

_LABELLED_ROWS = 256  # enough to show which threshold a score was fitted to


def import_source(
    source: Source,
    example: Example,
    *,
    bounds: Bounds = None,
    class_names: Sequence[str] | None = None,
    threshold: float | None = None,
) -> Imported:
    """Return the source as a model of ours, or refuse it."""
    names = as_names(class_names, "class_names")
    known = example.schema if isinstance(example, Dataset) else None
    check_columns(source.feature_names, known)
    if source.rule and not known:
        names = names or label_names(source.rule.classes)
    order = class_order(source.rule.classes, known) if source.rule and known else None
    # Inference mode would hide composite operators from the tracer, and leave weights that cannot train.
    with torch.inference_mode(False), torch.no_grad():
        reading = choose_reading(source, example)
        states = reading.rows.is_complex()
        sample = real_state(reading.rows[0]) if states else reading.rows[0].clone()
        tracer = (
            StateTracer(sample, source.weights, reading.rows) if states else Tracer(sample, source.weights)
        )
        output = _trace(source, tracer, reading.argument(sample))

        def built(output: Tensor) -> Imported:
            schema = _schema(known, sample.shape, len(output), bounds, names)
            return _model(source, tracer, output, sample, schema.model_copy(update={"states": states}))

        model = built(output)
        if states:
            check_prepared_whole(model.start, len(sample), sample)
        check_outputs(model, source, reading)
        told = given_threshold(threshold, len(output), has_rule=source.rule is not None)
        outputs = told or source.outputs or probe_outputs(model, reading.rows[:4])
        reordered = order is not None and order != sorted(order)
        if reordered or (len(output) == 1 and outputs == PROBABILITIES):
            with tracer.watching():
                output = outputs.scores(output[None])[0][order or slice(None)]
            model, outputs = built(output), LOGITS if outputs.meaning == "score" else outputs
        model.outputs = outputs
        if source.rule:
            check_verdicts(model, source.rule, order or list(range(model.schema.n_classes)), reading.rows)
            check_class_order(model, source.rule.classes, example)
        check_threshold_on(model, outputs, example)
        return model


def check_columns(own: tuple[str, ...], schema: Schema | None) -> None:
    """Columns go in by place, so two sides that share any name must have the same ones in the same order."""
    given = (schema.feature_names or ()) if schema else ()
    # Without punctuation, since pandas writes colour_red for our colour=red.
    ours, theirs = ([re.sub(r"[\W_]", "", str(name)).lower() for name in side] for side in (given, own))
    if ours != theirs and set(ours) & set(theirs):
        raise InputError(
            f"The model was fitted to the columns {listed(own)}, and the data has {listed(given)}. "
            "Give data with the model's columns, in the same order."
        )


def check_threshold_on(model: nn.Module, outputs: Outputs, example: Example) -> None:
    """Stop if the threshold is only assumed, and the training rows contradict it."""
    if outputs.assumed and isinstance(example, Dataset) and len(example.x_train):
        some = slice(None, None, len(example.x_train) // _LABELLED_ROWS + 1)
        scores = model(example.x_train[some])[:, 0]
        check_assumed_threshold(scores, example.y_train[some], f"with {option('threshold', 0.5)}")


def _trace(source: Source, tracer: Tracer, x: Tensor) -> Tensor:
    try:
        with tracer.watching():
            return flat_output(source.traced(x, tracer))
    except BulwarqError:
        raise
    except Exception as error:  # it ran a moment ago, so it is the tracing that it cannot bear
        place = traceback.extract_tb(error.__traceback__)[-1]
        raise UnsupportedError(
            f"This model cannot be traced. {place.name} raises {type(error).__name__}: {error!s:.200}"
        ) from error


def _model(source: Source, tracer: Tracer, output: Tensor, sample: Tensor, schema: Schema) -> Imported:
    listing, constants = compact(tracer, tracer.tags(output))
    if not listing.runs:
        raise UnsupportedError(
            "This model's output comes from no circuit of PennyLane or Qiskit, so there is nothing to import."
        )
    origin = Origin(
        source=source.name,
        shots=source.shots(),
        observables_chosen=source.observables_chosen,
        support_checksum=source.support_checksum,
    )
    if tracer.fixed_inputs:
        fixed = tuple(sorted({*schema.fixed_features, *tracer.fixed_inputs}))
        schema = schema.model_copy(update={"fixed_features": fixed})
    model = Imported(schema, ImportedConfig.model_construct(**dict(listing), origin=origin))
    model.to(sample.device, sample.dtype).eval()
    model.program.constants.copy_(constants)
    if source.weights:
        model.program.weight.copy_(torch.cat([w.flatten().double() for w in source.weights.values()]))
    return model


def given_threshold(threshold: float | None, n_outputs: int, *, has_rule: bool) -> Outputs | None:
    """Return what a threshold from the user says of the outputs, refusing one that would be ignored."""
    if threshold is None:
        return None
    if n_outputs > 1 or has_rule:
        cause = "has a decision rule of its own" if has_rule else f"has {n_outputs} outputs"
        raise InputError(f"This model {cause}, so it takes no {option('threshold')}. Leave that out.")
    return Outputs("score", threshold=threshold)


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
