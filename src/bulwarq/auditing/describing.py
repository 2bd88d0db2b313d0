"""Putting a model, its data and a few attacked rows into records, so that a report needs neither."""

import torch
from torch import Tensor, nn

from bulwarq.auditing.spans import feature_spans
from bulwarq.backends import Backend
from bulwarq.data import Dataset, column_moves
from bulwarq.models.base import Classifier
from bulwarq.models.running import backends_of
from bulwarq.results.audit import DataRecord, Example, ModelRecord, Move
from bulwarq.results.evaluation import Evaluation
from bulwarq.text import visible

_EXAMPLES = 8


def describe_data(data: Dataset) -> DataRecord:
    return DataRecord(
        name=visible(data.name),
        n_train=len(data.x_train),
        n_test=len(data.x_test),
        input_shape=data.schema.input_shape,
        feature_names=data.schema.feature_names,
        spans=tuple(feature_spans(data.schema).nan_to_num(0).tolist()),
        notes=tuple(map(visible, data.notes)),
    )


def describe_model(model: nn.Module) -> ModelRecord:
    own = isinstance(model, Classifier)
    config = dict(model.config) if isinstance(model, Classifier) else {}
    if shares := config.get("shares"):
        first, *others = map(dict, shares)
        common = {key: value for key, value in first.items() if all(s[key] == value for s in others)}
        config = {"n_shares": len(shares), **common, **config}
    return ModelRecord(
        kind=str(model.kind) if own else type(model).__name__,
        n_weights=sum(weight.numel() for weight in model.parameters()),
        settings={key: value for key, value in config.items() if isinstance(value, int | float | str)},
        backends=tuple(dict.fromkeys(map(_backend_name, backends_of(model)))),
    )


def _backend_name(backend: Backend) -> str:
    device = getattr(backend, "device", type(backend).__name__)
    return f"{device}, {'exact values' if backend.shots is None else f'{backend.shots:,} shots'}"


def choose_examples(evaluation: Evaluation, x: Tensor) -> tuple[Example, ...]:
    """Take fooled rows first, then rows that withstood an attack, each from the classes in turn."""
    labels, fooled = evaluation.labels.cpu(), torch.tensor(evaluation.fooled_rows, dtype=torch.long)
    moved = (evaluation.adversarial.to(x) != x).flatten(1).any(1).cpu()
    chosen: list[int] = []
    for rows in (fooled, (evaluation.robust.cpu() & moved).nonzero()[:, 0]):
        turns = [
            (turn, label, row)
            for label in labels[rows].unique().tolist()
            for turn, row in enumerate(rows[labels[rows] == label][:_EXAMPLES].tolist())
        ]
        chosen += [row for *_, row in sorted(turns)]
    return tuple(Example(row=row, original=x[row].cpu().clone()) for row in chosen[:_EXAMPLES])


def describe_moves(evaluation: Evaluation, data: Dataset) -> tuple[Move, ...]:
    """Measure how far each column of a table moved, over the rows that were fooled."""
    fooled, x = evaluation.fooled_rows, data.x_test.cpu()
    if x.ndim > 2 or not fooled:
        return ()
    return column_moves(data.schema, x[fooled], evaluation.adversarial.to(x)[fooled])
