"""A model that cannot be traced, and so runs as its author wrote it."""

from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from bulwarq.arguments.states import in_precision
from bulwarq.arguments.tensors import ArrayLike, as_tensor, check_finite
from bulwarq.data import Dataset, Schema
from bulwarq.errors import InputError, UnsupportedError
from bulwarq.interop.classes import check_class_order
from bulwarq.interop.examples import example_rows
from bulwarq.interop.functions import Function
from bulwarq.interop.libraries import is_estimator, write_back
from bulwarq.interop.predictors import Predictor
from bulwarq.interop.recording import check_threshold_on, given_threshold
from bulwarq.interop.remote import refusing_remote
from bulwarq.interop.weights import named_tensors
from bulwarq.models.calling import AS_A_BATCH, Calling, find_calling, working_type
from bulwarq.models.declaration import Declaration, Declaring, declaration_of, outputs_of
from bulwarq.models.model_state import evaluating
from bulwarq.models.outputs import LOGITS, Outputs
from bulwarq.threats import InputLimits


class Untraced(nn.Module, Declaring, InputLimits):
    """The source's own outputs as [rows, outputs], for a batch of any size and from no remote device.

    A torch module is held as it is, since a copy of it could still reach the original's layers through a
    closure. So training this trains that module. A function's weights are copied.
    """

    def __init__(
        self, module: nn.Module, calling: Calling, declared: Declaration, schema: Schema | None
    ) -> None:
        super().__init__()
        self.module, self._calling, self._declared = module, calling, declared
        self.training = module.training
        self.outputs: Outputs | None = declared.outputs  # if None, it is probed in each mode
        self.bounds = schema.bounds if schema else None
        self.fixed_features = schema.fixed_features if schema else ()

    def declaration(self) -> Declaration:
        return replace(self._declared, outputs=self.outputs or self._declared.outputs)

    def forward(self, x: ArrayLike) -> Tensor:
        x = as_tensor(x, "x")
        with refusing_remote():
            return self._calling(self.module, in_precision(x, working_type(self.module, x)))

    def eval(self) -> Self:
        """Call the module's own `eval`, which may do more than its `train(False)`."""
        self.training = False
        self.module.eval()
        return self

    def source_weights(self) -> dict[str, Tensor]:
        """Return a copy of the current weights under the source's names."""
        if isinstance(self.module, Function):
            return named_tensors(self.module.arguments())
        return {name: weight.detach().clone() for name, weight in self.module.named_parameters()}

    def write_back(self, source: object) -> None:
        """Put the current weights into a module like the source, or into a function's `weights` dict."""
        if next(self.parameters(), None) is None:
            raise UnsupportedError(
                f"Bulwarq cannot train this {self._declared.source}, so there is nothing to write back."
            )
        if isinstance(self.module, Function):
            write_back(self.source_weights(), source)
        elif source is not self.module:
            if not isinstance(source, nn.Module) or _shapes(source) != _shapes(self.module):
                raise InputError(
                    f"This {type(source).__name__} does not have the weights of the {self._declared.source} "
                    "that was imported. Give that model."
                )
            source.load_state_dict(self.module.state_dict())


def _shapes(module: nn.Module) -> dict[str, object]:
    return {name: getattr(value, "shape", None) for name, value in module.state_dict().items()}


def untraced(
    source: Any, data: Dataset | ArrayLike, reason: str, *, weights: Any, threshold: float | None
) -> Untraced:
    """Return a module that attacks can take. `reason` says why the import failed."""
    schema, x = data.schema if isinstance(data, Dataset) else None, example_rows(data)
    check_finite(x, "data")
    if x.ndim < 2:
        x = x[None]
    with torch.inference_mode(False), torch.no_grad(), refusing_remote():
        module, calling = _as_module(source, weights, x, schema)
        x = in_precision(x, working_type(module, x))
        with evaluating(module):
            n_outputs = calling(module, x[:1]).shape[1]
        own = declaration_of(module)
        stated = given_threshold(threshold, n_outputs, has_rule=isinstance(module, Predictor))
        fits = schema and schema.n_classes == max(n_outputs, 2)
        declared = Declaration(
            kind=type(source).__name__,
            outputs=LOGITS if isinstance(module, Predictor) else stated or own.outputs,
            class_names=own.class_names or (schema.class_names if schema and fits else ()),
            source=type(source).__name__
            if module is source
            else getattr(source, "__name__", type(source).__name__),
            untraced=reason,
            mixes_rows=calling.mixes_rows,
        )
        model = Untraced(module, calling, declared, schema)
        with evaluating(model):
            outputs = outputs_of(model, x)
            model._declared = replace(declared, outputs=outputs)
            if isinstance(module, Function):
                module.keep_trainable()
                model.outputs = outputs
            check_threshold_on(model, outputs, data)
            if isinstance(module, Predictor):
                check_class_order(model, module.labels, data)
    return model


def _as_module(source: Any, weights: Any, x: Tensor, schema: Schema | None) -> tuple[nn.Module, Calling]:
    n_classes = schema.n_classes if schema else None
    if isinstance(source, nn.Module):
        with evaluating(source):
            return source, find_calling(source, in_precision(x, working_type(source, x)), n_classes=n_classes)
    if is_estimator(source):
        return Predictor(source, x, schema), AS_A_BATCH
    if callable(source):
        function = Function(source, {} if weights is None else weights)
    else:  # a network of Qiskit Machine Learning
        values = as_tensor([] if weights is None else weights, "weights").detach().cpu().double().numpy()
        function = Function(lambda x, weights: source.forward(x, weights), {"weights": values})
    return function, function.find_calling(in_precision(x, working_type(function, x)), n_classes)
