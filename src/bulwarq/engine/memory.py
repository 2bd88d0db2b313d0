"""Refusing a simulation that cannot fit, before it starts."""

import psutil
import torch
from torch import Tensor

from bulwarq.errors import LimitError

_SURELY_FITS = 2**26  # bytes; asking the system costs more than a small circuit does


def can_spare(size: int) -> bool:
    """Say whether `size` bytes of main memory can be spent on speed alone."""
    return size <= _SURELY_FITS or 4 * size <= psutil.virtual_memory().available


def check_memory(n_qubits: int, n_states: int, like: Tensor) -> None:
    """Raise unless `n_states` complex vectors of `n_qubits` fit on the device of `like`, in its precision."""
    needed = n_states * 2 * like.element_size() << n_qubits
    if needed <= _SURELY_FITS:
        return
    if like.is_cuda:  # what torch has cached is free to it
        cached = torch.cuda.memory_reserved(like.device) - torch.cuda.memory_allocated(like.device)
        free = torch.cuda.mem_get_info(like.device)[0] + cached
    else:
        free = psutil.virtual_memory().available
    if needed > free:
        size = f"{needed / 2**30:,.0f} GiB" if needed < 2**60 else f"over 2^{needed.bit_length() - 1} bytes"
        raise LimitError(
            f"Simulating {n_qubits} qubits here needs {size} of memory, and {free / 2**30:.1f} GiB is "
            "available. Use fewer qubits, or fewer rows at a time."
        )
