"""Finding out how a source takes its inputs."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bulwarq.arguments.states import as_states, in_double
from bulwarq.arguments.tensors import ArrayLike, as_tensor, check_finite
from bulwarq.data import Dataset
from bulwarq.errors import BulwarqError, InputError
from bulwarq.interop.sources import Source
from bulwarq.models.calling import real_scores

Example = ArrayLike | Dataset | None

_PRECISIONS = torch.float32, torch.float64
_LONGEST_SLICE = 16
_FORMS = {2: "as a batch", 0: "as one sample", 1: "as a batch of one"}  # by the number of rows


class ExampleError(InputError):
    """The source runs in none of the ways that an import tries. It may still run as it is."""


@dataclass(frozen=True)
class Reading:
    """One way to take an example: as rows of some shape, which the source wants bare or in a batch."""

    rows: Tensor
    batched: bool
    several: bool = False  # whether it takes more than one row at a time

    def argument(self, sample: Tensor) -> Tensor:
        return sample[None] if self.batched else sample


def flat_output(output: Any) -> Tensor:
    """Join all that a source returns into one vector."""
    if isinstance(output, list | tuple) and output:
        return torch.cat([flat_output(part) for part in output])
    if isinstance(output, int | float) or (hasattr(output, "__array__") and not isinstance(output, Tensor)):
        output = as_tensor(np.array(output), "The model's output")
    if not isinstance(output, Tensor) or not output.numel():
        raise InputError(f"The model returns {output!r:.60}, but must return a tensor of class scores.")
    scores = real_scores(output)
    return (scores if scores.is_floating_point() else scores.double()).flatten()


def choose_reading(source: Source, example: Example) -> Reading:
    """Return the first reading of the example that the source can run. A batch is tried first."""
    if example is None and source.n_inputs is None:
        raise InputError("A torch module needs an example. Give a batch of its inputs, or a Dataset.")
    if example is None:
        return Reading(torch.full((1, source.n_inputs or 0), 0.5, dtype=source.dtype), batched=True)
    x = example_rows(example)
    precision = source.dtype or (x.real.dtype if x.real.dtype in _PRECISIONS else torch.float32)
    x = in_double(x).to(precision.to_complex()) if x.is_complex() else x.to(precision)
    x = x.to(next(iter(source.weights.values()), x).device).contiguous()
    check_finite(x, "example")
    as_rows = [x] if x.ndim > 1 else []
    as_rows.append(x.flatten(1) if isinstance(example, Dataset) or x.is_complex() else x[None])
    failures: dict[str, tuple[str, Exception]] = {}
    # Code meant for one sample often runs on a batch of one, with another meaning. So it comes last.
    for rows, n_copies in itertools.product(as_rows, _FORMS):
        reading = Reading(rows, batched=n_copies > 0, several=n_copies > 1)
        try:
            size = len(flat_output(source.exact(reading.argument(rows[0].clone()))))
            # Code for one sample that takes x[:k] would pass for batch code on any batch of up to k rows.
            counts = (2, min(rows.shape[1], _LONGEST_SLICE) + 1) if n_copies == 2 else ()
            if any(len(flat_output(source.exact(rows[[0] * n]))) != n * size for n in counts):
                continue
        except BulwarqError:
            raise
        except Exception as error:  # the user's own code, which may raise anything
            failures.setdefault(f"{type(error).__name__}: {error!s:.200}", (_FORMS[n_copies], error))
        else:
            return reading
    # Which form the source is meant for is unknown, so each different exception is shown.
    shown = list(failures.items())[:2]
    causes = " ".join(f"Given {form}, it raises {text.rstrip('.')}." for text, (form, _) in shown)
    _, (_, last) = shown[-1]
    raise ExampleError(f"The model fails on the example of shape {tuple(x.shape)}. {causes}") from last


def example_rows(example: ArrayLike | Dataset) -> Tensor:
    """Return the inputs in an example. Those of a data set are its training rows, if it has any."""
    if isinstance(example, Dataset):
        return example.x_train if len(example.x_train) else example.x_test
    x = as_tensor(example, "example").detach()
    if not x.numel():
        raise InputError(f"example has shape {tuple(x.shape)}. Give some inputs.")
    if x.is_complex():
        return as_states(torch.atleast_2d(x), "example")
    return x if x.ndim else x[None]
