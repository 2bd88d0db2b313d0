"""Pure states as inputs: complex unit vectors, which attacks see as rows of real and imaginary parts."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import wrap_torch_function

from bulwarq.arguments.tensors import ArrayLike, as_tensor, check_finite
from bulwarq.errors import InputError, RowError

NORM_TOLERANCE = 1e-3  # enough for amplitudes that were written with four decimals


def as_states(values: ArrayLike, name: str, row_name: Callable[[int], str] = "Row {}".format) -> Tensor:
    """Return complex [rows, 2^n] with the same amplitudes, refusing anything that is not a state per row."""
    x = as_tensor(values, name)
    if x.ndim != 2 or x.shape[1] < 2 or x.shape[1].bit_count() != 1:
        raise InputError(
            f"{name} has shape {tuple(x.shape)}, but states have the shape (rows, amplitudes), where the "
            "number of amplitudes is a power of two. Give one state vector per row."
        )
    x = x.to(torch.promote_types(x.dtype, torch.complex64))
    check_norms(x, name, row_name)
    return x


@wrap_torch_function(lambda x, *_: (x,))  # so that a tracer can skip it
def check_norms(x: Tensor, name: str, row_name: Callable[[int], str]) -> None:
    """Refuse a row that is no unit vector."""
    norms = row_norms(x.detach())[:, 0]
    if len(wrong := (~((norms - 1).abs() <= NORM_TOLERANCE)).nonzero()):
        check_finite(x, name)
        row = int(wrong[0])
        raise RowError(
            f"{row_name(row)} of {name} has norm {norms[row]:.6g}, but a state has norm 1. Divide by it."
        )


def could_be_states(x: Tensor) -> bool:
    """Say whether real rows are all unit vectors that fill some qubits, other than one-hot codes."""
    if x.ndim != 2 or not x.is_floating_point() or x.shape[1].bit_count() != 1:
        return False
    return bool(((x.norm(dim=1) - 1).abs() <= NORM_TOLERANCE).all() and (x.count_nonzero(1) > 1).any())


def real_rows(x: Tensor) -> Tensor:
    """Flatten a batch. A complex number becomes its real part followed by its imaginary part."""
    return (torch.view_as_real(x.resolve_conj()) if x.is_complex() else x).flatten(1)


def row_norms(x: Tensor) -> Tensor:
    """Return the length of each row, as [B, 1]."""
    return real_rows(x).square().sum(1, keepdim=True).sqrt()


def complex_rows(rows: Tensor) -> Tensor:
    """Undo `real_rows` for states."""
    return torch.view_as_complex(rows.contiguous().unflatten(1, (rows.shape[1] // 2, 2)))


def shaped_like(rows: Tensor, x: Tensor) -> Tensor:
    """Undo `real_rows(x)`, for any number of rows and in their own precision."""
    return complex_rows(rows) if x.is_complex() else rows.reshape(len(rows), *x.shape[1:])


def in_precision(x: Tensor, like: Tensor) -> Tensor:
    """Do as `x.to(like)` does, except that `x` stays real or complex."""
    real = like.dtype.to_real()
    return x.to(like.device, real.to_complex() if x.is_complex() else real)


def in_double(x: Tensor) -> Tensor:
    """Widen inputs for another library, which may insist that a state's norm is 1 to double rounding."""
    return F.normalize(x.to(torch.complex128), dim=-1) if x.is_complex() else x.double()
