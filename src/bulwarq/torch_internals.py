"""Every use of torch's private names, any of which a release of torch may change.

`tests/test_torch_internals.py` finds each name in this file, and fails under that name if torch drops it.
"""

import ctypes
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode


def in_func_transform() -> bool:
    """Say whether a `torch.func` transform, such as `grad` or `vmap`, is running."""
    return torch._C._are_functorch_transforms_active()


def is_batched_cotangent(tensor: Tensor) -> bool:
    """Say whether `tensor` stands for many cotangents, as under `jacobian(vectorize=True)`."""
    return torch._C._functorch.is_legacy_batchedtensor(tensor)


@contextmanager
def plain_tensors() -> Iterator[None]:
    """Make tensors that may be cached, because they belong to no transform and not to inference mode."""
    with torch.inference_mode(False), torch._C._DisableFuncTorch():
        yield


def openmp_entry() -> int:
    """Return the address of `GOMP_parallel` in the OpenMP runtime that torch uses, or 0 if it has none."""
    entry = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", 0)
    return ctypes.cast(entry, ctypes.c_void_p).value or 0


class OperatorMode(TorchDispatchMode):
    """Hands each ATen operator that this thread runs to `handle(operator, args, kwargs)`."""

    def __init__(self, handle: Callable[[Any, Any, dict[str, Any]], Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._handle = torch.compiler.disable(handle) if "torch._dynamo" in sys.modules else handle

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Torch's own guard against its compiler would load it, which takes half a second."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handle(func, args, kwargs or {})


@cache
def aten_operator(name: str) -> Any:
    """Return the ATen operator called `name`, such as "add.Tensor", or None if there is none."""
    packet, _, overload = name.partition(".")
    found = getattr(getattr(torch.ops.aten, packet, None), overload, None)
    return found if isinstance(found, torch._ops.OpOverload) else None


def is_mutable(operator: Any) -> bool:
    """Say whether an ATen operator writes into an argument."""
    return bool(operator._schema.is_mutable)


@cache
def parameters_of(operator: Any) -> dict[str, str]:
    """Return the type of each of an ATen operator's parameters, in their order."""
    return {argument.name: str(argument.type) for argument in operator._schema.arguments}


def unshare_children(module: nn.Module) -> None:
    """Let a shallow copy of a module replace its children without changing the original."""
    module._modules = dict(module._modules)
