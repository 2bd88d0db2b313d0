"""Putting a model and its data into records, so that a report needs neither."""

from torch import nn

from bulwarq.auditing.spans import feature_spans
from bulwarq.backends import Backend
from bulwarq.data import Dataset
from bulwarq.data.scored_rows import different_rows
from bulwarq.models.declaration import declaration_of
from bulwarq.output.text import visible
from bulwarq.results.audit import DataRecord, ModelRecord


def describe_data(data: Dataset, *, training_rows_scored: bool = False) -> DataRecord:
    return DataRecord(
        name=visible(data.name),
        n_train=len(data.x_train),
        n_test=len(data.x_test),
        input_shape=data.schema.input_shape,
        feature_names=data.schema.feature_names,
        states=data.schema.states,
        spans=() if data.schema.states else tuple(feature_spans(data.schema).nan_to_num(0).tolist()),
        notes=tuple(map(visible, data.notes)),
        class_rows=different_rows(data),
        n_unknown=data.n_unknown,
        training_rows_scored=training_rows_scored,
    )


def describe_model(model: nn.Module) -> ModelRecord:
    declared = declaration_of(model)
    return ModelRecord(
        kind=declared.kind,
        n_weights=sum(weight.numel() for weight in model.parameters()),
        settings=declared.settings,
        backends=tuple(dict.fromkeys(map(_backend_name, declared.backends))),
        source=declared.source and visible(declared.source),
        source_shots=declared.source_shots,
        saveable=declared.schema is not None and not declared.untraced,
    )


def _backend_name(backend: Backend) -> str:
    device = getattr(backend, "device", type(backend).__name__)
    return f"{device}, {'exact values' if backend.shots is None else f'{backend.shots:,} shots'}"
