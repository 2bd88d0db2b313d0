"""What an import needs to know of a model from another library."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from bulwarq.models.outputs import Outputs
from bulwarq.program.tracer import Tracer


@dataclass(frozen=True)
class DecisionRule:
    """An estimator's own verdicts. Its outputs stand for `classes` in order, and a lone one for the last."""

    classes: Sequence[object]
    predict: Callable[[NDArray[Any]], NDArray[Any]]  # from rows to places in `classes`, on no remote device


@dataclass(frozen=True)
class Source:
    """Two ways from an input to the model's outputs, which must agree.

    `traced(x, tracer)` is torch code that reads `weights`, and sends its circuits to the tracer as a backend.
    `exact(x)` is the source's own code on its library's exact simulator, never on a device that costs money.
    Both get a batch if they can take one, and otherwise a single sample.
    """

    name: str
    traced: Callable[[Tensor, Tracer], Any]
    exact: Callable[[Tensor], Any]
    weights: dict[str, Tensor] = field(default_factory=dict)
    write_back: Callable[[Mapping[str, Tensor]], None] | None = None  # takes new values for `weights`
    dtype: torch.dtype | None = None  # None if it follows the input
    n_inputs: int | None = None  # if known without an example
    outputs: Outputs | None = None  # None if only probing can tell
    rule: DecisionRule | None = None
    shots: Callable[[], int | None] = lambda: None  # asked after `exact`, since only a run shows a QNode's
    observables_chosen: bool = True  # False if they are only our default
    support_checksum: float | None = None  # tells one kernel machine's support vectors from another's
    feature_names: tuple[str, ...] = ()  # if it was fitted to a table with named columns
