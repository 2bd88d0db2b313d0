"""The kernels' working memory."""

import threading
from functools import lru_cache
from typing import Any

import numpy as np
from torch import Tensor

from bulwarq.engine.kernel import ADDRESSES, NEXT_CHUNK
from bulwarq.engine.lanes import VECTOR_BYTES
from bulwarq.engine.plan import PHASE, READ, Plan

_HUGE_PAGE = 2**21  # bytes
_RETAINED_BYTES = 2**26
_GAP = VECTOR_BYTES // 2 + 9  # rows: room to transpose, and an odd shift between two states' cache sets

_local = threading.local()


def as_matrix(tensor: Tensor) -> Any:
    """Return a C-ordered array. NumPy makes any copy: torch's threads stall on a busy machine."""
    return np.ascontiguousarray(tensor.numpy(force=True))


def tiles_for(n_rows: int, itemsize: int) -> int:
    """Return the number of tiles that hold `n_rows` samples, one per lane."""
    return -(-n_rows * itemsize // VECTOR_BYTES)


def scratch_memory(size: int, dtype: Any) -> Any:
    """Return at least `size` aligned bytes, until this thread next asks. Fresh pages are slow to touch."""
    memory: Any = getattr(_local, "memory", ())
    if len(memory) < size:
        size += -size % _HUGE_PAGE
        fresh = np.empty(size + _HUGE_PAGE, np.uint8)  # NumPy asks the system for huge pages
        memory = fresh[-fresh.ctypes.data % _HUGE_PAGE :][:size]
        if size <= _RETAINED_BYTES:
            _local.memory = memory
    return memory.view(dtype)


@lru_cache(maxsize=256)
def lay_out(plan: Plan, itemsize: int, n_threads: int, n_parts: int) -> tuple[int, Any]:
    """Return the bytes that a run needs, and the `places` that `run_steps` takes."""
    tables, width = plan.tables, VECTOR_BYTES // itemsize
    half = 1 << int(tables.sweeps["width"][np.isin(tables.sweeps["kind"], (PHASE, READ))].max(initial=0))
    state, n_terms = (2 << tables.row_bits) + _GAP, len(tables.terms)
    columns = plan.task.circuit.n_slots + width, tables.n_observables + width
    # In rows: the parts' norms, then the fields of a `Tile`.
    sizes = np.tile(
        [n_parts, state, state, 2 * n_terms, n_terms, *columns, max(columns), 6 * half + _GAP], (n_threads, 1)
    )
    if n_parts > 1:
        sizes[1:, :3] = 0
    places = np.zeros((n_threads + 1, ADDRESSES + 2 * half + 8), np.int64)
    places[:-1, :NEXT_CHUNK] = sizes.cumsum().reshape(sizes.shape)[:, :-1] * width
    if n_parts > 1:
        places[:-1, :2] = places[0, :2]
    return int(sizes.sum()) * VECTOR_BYTES, places
