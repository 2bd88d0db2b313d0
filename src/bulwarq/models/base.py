"""What every Bulwarq model is: a torch module from inputs in the user's units to logits."""

import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from bulwarq.data import Dataset
from bulwarq.data.schema import Limit, Schema
from bulwarq.errors import InputError
from bulwarq.models.outputs import loss_logits
from bulwarq.settings import Settings
from bulwarq.tensors import ArrayLike, as_labels, as_tensor, check_finite

_FEW_ROWS, _MANY_ROWS = 400, 10_000


class Recipe(Settings):
    """How long and how fast to train, on about a thousand rows."""

    epochs: PositiveInt = 30
    batch_size: PositiveInt = 32
    learning_rate: PositiveFloat = 0.01

    def for_rows(self, n_rows: int) -> Self:
        """Adapt the recipe to a data set: more passes over a small one, and fewer over a large one."""
        if n_rows < _FEW_ROWS:
            return self.model_copy(update={"epochs": round(self.epochs * min(_FEW_ROWS / n_rows, 4))})
        excess = max(1, n_rows / _MANY_ROWS)
        batch_size = self.batch_size * min(round(math.sqrt(excess)), 8)
        return self.model_copy(update={"epochs": math.ceil(self.epochs / excess), "batch_size": batch_size})


class Classifier(nn.Module, ABC):
    """A model that knows its inputs and classes.

    `cls(schema, config)` must give the right structure without data, since a model file stores only
    those two and the state dict. Anything fitted to data is therefore a buffer or a parameter.
    """

    kind: ClassVar[str]  # its name in model files
    Config: ClassVar[type[Settings]]
    like: Tensor  # empty, in the model's precision and on its device

    def __init__(self, schema: Schema, config: Any) -> None:
        super().__init__()
        self._schema = [schema]  # views share it as they share the weights, since it lists the rows seen
        self.config = config
        self.register_buffer("like", torch.empty(0), persistent=False)

    @property
    def schema(self) -> Schema:
        return self._schema[0]

    @schema.setter
    def schema(self, schema: Schema) -> None:
        self._schema[0] = schema

    @abstractmethod
    def logits(self, rows: Tensor) -> Tensor:
        """Map checked, flat rows [B, features] to logits [B, classes]."""

    def forward(self, x: ArrayLike) -> Tensor:
        """Return logits [B, classes] for a batch shaped like the data, or flattened."""
        return self.logits(self.rows(x))

    def rows(self, x: ArrayLike) -> Tensor:
        """Check a batch and flatten it, in the model's precision and on its device."""
        rows = self.flattened(x)
        check_finite(rows, "x")
        return rows

    def flattened(self, x: ArrayLike) -> Tensor:
        """Do as `rows` does, but read no value."""
        x, schema = as_tensor(x, "x"), self.schema
        shape = x.shape[1:]
        # Other tools add a channel to an image.
        if shape != schema.input_shape and shape not in ((schema.n_features,), (1, *schema.input_shape)):
            raise InputError(
                f"x has shape {tuple(x.shape)}, but this model takes a batch of shape "
                f"(rows, {', '.join(map(str, schema.input_shape))})."
            )
        if x.is_complex():
            raise InputError(f"x has type {x.dtype}, but this model takes real numbers.")
        return x.flatten(1).to(self.like)  # type: ignore[no-any-return]

    def loss(self, x: ArrayLike, y: ArrayLike) -> Tensor:
        """Return what plain training minimises."""
        return self._cross_entropy(loss_logits(self(x)), y) + self.penalty(x)

    def _cross_entropy(self, logits: Tensor, y: ArrayLike) -> Tensor:
        return F.cross_entropy(logits, as_labels(y, len(logits), self.schema.n_classes).to(logits.device))

    def penalty(self, x: ArrayLike) -> Tensor | float:
        """Return the part of `loss` that training keeps under any defence."""
        return 0.0

    def recipe(self) -> Recipe:
        """Return the training settings that suit this model."""
        return Recipe()

    def note_training(self, data: Dataset) -> None:
        """Remember which rows the model has now seen, or a later audit would take some for held out."""
        splits = tuple(dict.fromkeys(self.schema.splits + data.schema.splits))
        self.schema = self.schema.model_copy(update={"splits": splits})

    def check_held_out(self, data: Dataset) -> None:
        """Refuse another split of a source that the model was trained on."""
        rules = {split.rule for split in data.schema.splits}
        others = {split.fingerprint for split in self.schema.splits if split.rule not in rules}
        if len(data.x_train) and any(split.fingerprint in others for split in data.schema.splits):
            raise InputError(
                f"A model was trained on another split of {data.name}, so some test rows here are its "
                "training rows. Read the data with bq.data.load_audit_data(source, model.schema), which "
                "finds the rows that it held out, or give rows that no model has seen."
            )

    @property
    def bounds(self) -> tuple[Limit, Limit] | None:
        return self.schema.bounds

    @property
    def fixed_features(self) -> tuple[int, ...]:
        return self.schema.fixed_features

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.schema.class_names
