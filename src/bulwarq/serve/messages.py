"""What a query holds and what its reply holds."""

from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, Field, StrictBool, ValidationError

from bulwarq.arguments.settings import Settings, problems
from bulwarq.arguments.states import as_states
from bulwarq.data import Schema
from bulwarq.errors import InputError
from bulwarq.serve.batches import Rows

_MAX_REASON = 500  # characters; a bad body could otherwise draw a far larger reply


class Query(Settings):
    inputs: Annotated[
        list[Any],
        Field(
            min_length=1,
            description="Rows of numbers, each flat or of the model's input shape. "
            "An amplitude of a state is a number or a pair [re, im].",
        ),
    ]
    class_only: Annotated[StrictBool, Field(description="Leave out the probabilities.")] = False


class Prediction(BaseModel):
    label: int
    class_name: Annotated[str, Field(alias="class")]
    probabilities: dict[str, float] | None = None


class Reply(BaseModel):
    predictions: Annotated[list[Prediction], Field(description="One for each row, in order.")]


class Refusal(BaseModel):
    detail: str


class Description(BaseModel):
    input_shape: tuple[int, ...]
    states: bool
    feature_names: tuple[str, ...] | None
    class_names: tuple[str, ...]


def parse_query(body: bytearray) -> Query:
    try:
        return Query.model_validate_json(body)
    except ValidationError as error:
        raise InputError(problems(error)[:_MAX_REASON]) from None


class RowReader:
    """Checks each query by itself, so that a bad one never joins a batch."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        sides = schema.bounds or (-np.inf, np.inf)
        # Data is held in float32, whose rounding may carry a value just past a bound.
        self._lower, self._upper = (
            np.broadcast_to(np.nextafter(np.array(side, np.float32), np.float32(away)), schema.n_features)
            for side, away in zip(sides, (-np.inf, np.inf), strict=True)
        )

    def __call__(self, inputs: list[Any]) -> Rows:
        """Return flat rows of finite numbers within the model's bounds, or states."""
        schema = self._schema
        if schema.states:
            return _states(inputs, schema.n_features)
        values = _numbers(inputs, "inputs must be rows of equal length that hold only numbers.")
        if values.shape[1:] not in (schema.input_shape, (schema.n_features,)):
            raise InputError(
                f"inputs has shape {values.shape}, but this model takes a list of rows, each of shape "
                f"{schema.input_shape} or flat."
            )
        rows = values.reshape(len(values), -1)
        good = (rows >= self._lower) & (rows <= self._upper) & np.isfinite(rows)
        if not good.all():
            row, feature = np.argwhere(~good)[0]
            low, high = (f"{round(float(side[feature]), 6) + 0:g}" for side in (self._lower, self._upper))
            rule = "a finite number" + (f" from {low} to {high}" if schema.bounds else "")
            raise InputError(
                f"Row {row} has {rows[row, feature]} at feature {feature}, which must be {rule}."
            )
        return rows


def _states(inputs: list[Any], n_amplitudes: int) -> Rows:
    """JSON has no complex numbers, so an amplitude is a pair [re, im] or a real number."""
    rows = []
    for index, row in enumerate(inputs):
        rule = f"Row {index} must be a list of {n_amplitudes} amplitudes, each a number or a pair [re, im]."
        if not isinstance(row, list) or len(row) != n_amplitudes:
            raise InputError(rule)
        rows.append(_numbers([value if isinstance(value, list) else [value, 0] for value in row], rule))
        if rows[-1].shape != (n_amplitudes, 2):
            raise InputError(rule)
    return as_states(np.stack(rows).view(complex)[..., 0], "inputs").numpy()


def _numbers(lists: list[Any], rule: str) -> Rows:
    try:
        values = np.array(lists, object)
        if not set(map(type, values.ravel())) <= {int, float}:
            raise ValueError
        return values.astype(float)
    except (ValueError, OverflowError):
        raise InputError(rule) from None


def reply_to(probabilities: Rows, class_names: tuple[str, ...], *, class_only: bool) -> dict[str, Any]:
    """Return a `Reply` as plain data."""
    if not np.isfinite(probabilities).all():
        raise InputError("The model overflows on these inputs. Check their units.")
    predictions = []
    for label, row in zip(probabilities.argmax(1).tolist(), probabilities.tolist(), strict=True):
        predictions.append({"label": label, "class": class_names[label]})
        if not class_only:
            predictions[-1]["probabilities"] = dict(zip(class_names, row, strict=True))
    return {"predictions": predictions}
