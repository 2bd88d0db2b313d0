"""Every use of torch's private names, any of which a release of torch may change.

`tests/test_torch_internals.py` finds each name in this file, and fails under that name if torch drops it.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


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
