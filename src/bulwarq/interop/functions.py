"""A function of an input and `weights` as a torch module, whether it computes in NumPy, JAX or torch."""

import copy
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bulwarq.arguments.states import in_double, in_precision
from bulwarq.arguments.tensors import as_tensor
from bulwarq.errors import InputError
from bulwarq.interop.weights import input_first, mapped, named_tensors
from bulwarq.models.calling import Calling, find_calling

_ARRAYS: dict[str, Callable[[Tensor], Any]] = {
    "numpy": lambda x: in_double(x).numpy(force=True),
    "torch": lambda x: x,
    "jax": lambda x: sys.modules["jax"].numpy.asarray(in_double(x).numpy(force=True)),
}


def _library(array: object) -> str:
    if isinstance(array, Tensor):
        return "torch"
    return "jax" if type(array).__module__.startswith("jax") else "numpy"


class Function(nn.Module):
    """Holds a copy of the weights as parameters, and hands each to the function in the form it came in."""

    def __init__(self, function: Callable[..., Any], weights: Mapping[str, Any]) -> None:
        super().__init__()
        given, self._call = named_tensors(weights), input_first(function, weights)
        self.weights, self._places, self._library = nn.ParameterList(), dict[str, int](), "torch"
        self._libraries = dict[str, str]()  # of each parameter

        def held(name: str, array: Any) -> Any:
            values = array.detach() if isinstance(array, Tensor) else as_tensor(array, name)
            if values.is_floating_point():  # a whole number may count layers or name a wire
                self._libraries[name] = _library(array)
                self._places[name] = len(self.weights)
                self.weights.append(nn.Parameter(given[name].to(values)))
            return values.clone() if isinstance(array, Tensor) else copy.copy(array)

        self._given = mapped(weights, held)

    def find_calling(self, x: Tensor, n_classes: int | None) -> Calling:
        """Also find the library whose arrays the function takes. That of its weights is tried first."""
        errors = []
        likely = next(
            (name for name in ("torch", "jax", "numpy") if name in self._libraries.values()), "torch"
        )
        for library in dict.fromkeys([likely, *filter(sys.modules.__contains__, _ARRAYS)]):
            self._library = library
            try:
                return find_calling(self, x, n_classes=n_classes)
            except InputError as error:
                if error.__cause__ is None:  # it ran
                    raise
                errors.append(error)
        raise errors[0]

    def keep_trainable(self) -> None:
        """Drop the parameters that autograd cannot reach. They served only to probe the outputs."""
        kept = [name for name, library in self._libraries.items() if library == "torch"]
        self.weights = nn.ParameterList(self.weights[self._places[name]] for name in kept)
        self._places = {name: place for place, name in enumerate(kept)}

    def arguments(self) -> dict[str, Any]:
        """Return the current weights, nested as they were given."""

        def current(name: str, given: Any) -> Any:
            if name not in self._places:
                return given
            weight = self.weights[self._places[name]]
            return _ARRAYS[_library(given)](weight) if hasattr(given, "shape") else weight.tolist()

        return mapped(self._given, current)  # type: ignore[no-any-return]

    def forward(self, x: Tensor) -> Tensor:
        if own := [name for name, library in self._libraries.items() if library == "torch"]:
            x = in_precision(x, self.weights[self._places[own[0]]])
        return _tensor(self._call(_ARRAYS[self._library](x), self.arguments()))


def _tensor(output: Any) -> Tensor:
    """A QNode with several measurements returns a list, with the rows inside each item."""
    if isinstance(output, list | tuple) and output:
        return torch.stack([_tensor(part) for part in output], -1)
    return output if isinstance(output, Tensor) else as_tensor(np.array(output), "The model's output")
