"""What every Bulwarq model is: a torch module from inputs in the user's units to logits."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from bulwarq.data import Dataset
from bulwarq.data.schema import Limit, Schema
from bulwarq.errors import InputError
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
        logits = loss_logits(self(x))
        return F.cross_entropy(logits, as_tensor(y, "y").to(logits.device)) + self.penalty(x)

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
        others = {split.fingerprint for split in self.schema.splits if split not in data.schema.splits}
        if len(data.x_train) and any(split.fingerprint in others for split in data.schema.splits):
            raise InputError(
                f"A model was trained on another split of {data.name}, so some test rows here are its "
                "training rows. Use the seed and stratify that it was trained with (`bulwarq split` seals a "
                "model with stratify=False), or rows that no model has seen."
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


def check_dataset(data: object) -> None:
    """Refuse a name, an array or anything else in place of a `Dataset`."""
    if not isinstance(data, Dataset):
        raise InputError(
            f"data is a {type(data).__name__}. Use load_data, or Dataset.from_arrays for arrays."
        )


def check_training_rows(data: Dataset) -> None:
    """Refuse anything but a data set with rows to fit to. One that was edited has skipped its own checks."""
    check_dataset(data)
    if len(data.x_train) < 2:
        raise InputError(f"The data has {len(data.x_train)} training rows, but this needs two or more.")
    check_finite(data.x_train, "x_train")
    as_labels(data.y_train, len(data.x_train), data.schema.n_classes, "y_train")


def class_logits(output: Tensor) -> Tensor:
    """Return a module's output as [B, classes]. A single output is class 1's lead over class 0."""
    if output.shape[1:] in ((), (1,)):
        return F.pad(output.reshape(-1, 1), (1, 0))
    return output


def class_probabilities(output: Tensor) -> Tensor:
    """Return a module's output as float64 probabilities. Rows that all are probabilities stay as they are."""
    return output.double() if _are_probabilities(output) else class_logits(output).double().softmax(1)


def loss_logits(output: Tensor) -> Tensor:
    """Return a module's output as a loss needs it: logits, or the logarithms of probabilities."""
    return (output + 1e-12).log() if _are_probabilities(output) else class_logits(output)


def _are_probabilities(output: Tensor) -> bool:
    scores = output.detach()
    if scores.shape[1:] in ((), (1,)) or not scores.numel() or scores.min().item() < 0:
        return False
    return bool(((scores.sum(1) - 1).abs() <= 1e-5).all())


@contextmanager
def evaluating(module: object) -> Iterator[None]:
    """Put a module in eval mode inside the block, then each part back as it was. Anything else has none."""
    modes = {part: part.training for part in module.modules()} if isinstance(module, nn.Module) else {}
    try:
        for part in modes:
            part.training = False
        yield
    finally:
        for part, mode in modes.items():
            part.training = mode


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed torch's generators for the CPU and a CUDA `device` inside the block, and then restore them."""
    if not isinstance(seed, Integral) or not 0 <= int(seed) < 2**64:
        raise InputError(f"seed is {seed!r}, but must be a whole number from 0 to 2^64 - 1.")
    gpus = [device.index] if device is not None and device.type == "cuda" else []
    with torch.random.fork_rng(devices=gpus):
        for generator in (torch.default_generator, *(torch.cuda.default_generators[i] for i in gpus)):
            generator.manual_seed(int(seed))
        yield
