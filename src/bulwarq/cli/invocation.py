"""Recording a command's words, so that its report can suggest commands that work as they stand."""

from typing import Any

from bulwarq.arguments import given
from bulwarq.cli.options import typed
from bulwarq.data import Schema
from bulwarq.output.text import visible
from bulwarq.results.audit import Invocation


def invocation(
    model: str,
    source: str,
    schema: Schema,
    reading: dict[str, Any],
    importing: dict[str, Any],
    **threat: object,
) -> Invocation:
    """`reading` holds the data options that were typed. `schema` supplies those that a model remembers."""
    return Invocation(
        model=visible(model),
        data=(visible(source), *typed(**reading)),
        new_data=(visible(source), *typed(**reading | _remembered(schema))),
        importing=typed(**importing),
        threat=typed(**threat),
    )


def _remembered(schema: Schema) -> dict[str, Any]:
    used, first_feature, fixed = {schema.label}, 0, []
    for column in schema.columns:
        used.add(column.name)
        if not column.categories and first_feature in schema.fixed_features:
            fixed.append(column.name)
        first_feature += len(column.feature_names)
    return given(
        label=schema.label,
        ignore=[name for name in schema.header if name not in used] or None,
        keep=list(schema.kept) or None,
        fixed=fixed or None,
        states=schema.states or None,
        classes=list(schema.class_names) if schema.class_subset else None,
    )
