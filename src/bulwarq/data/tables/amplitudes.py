"""Reading a table whose rows are states. No column is left out or filled, as that would change the state."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from bulwarq.arguments.states import as_states
from bulwarq.data.names import listed
from bulwarq.data.tables import notation
from bulwarq.data.tables.cells import Cells
from bulwarq.data.tables.table import Chunk, Table
from bulwarq.errors import InputError, option
from bulwarq.output.text import counted


def read_states(table: Table, chunk: Chunk, places: Sequence[int]) -> NDArray[np.complex64]:
    """Return [rows, amplitudes] from the columns at `places`, in that order."""
    if len(places) < 2 or len(places).bit_count() != 1:
        raise InputError(
            f"Each row of {table.name} has {counted(len(places), 'amplitude')}, but a state has 2, 4, 8 or "
            f"another power of two. Pass {option('ignore')} for any column that is not an amplitude, among "
            f"{listed([table.header[place] for place in places])}."
        )
    with np.errstate(over="ignore"):
        x = np.stack([_amplitudes(Cells(table, chunk, place)) for place in places], 1).astype(np.complex64)
    as_states(x, table.name, lambda row: f"{table.unit.capitalize()} {chunk.lines[row]}")
    return x


def _amplitudes(cells: Cells) -> NDArray[np.complex128]:
    reals, unread = cells.parsed
    values = reals.astype(complex)
    if unread.any():
        (codes, texts), written = cells.coded, cells.matching(notation.COMPLEX)
        values[written] = np.array(texts.take(codes[written]).to_pylist(), str).astype(complex)
    cells.refuse(~(np.abs(values) <= np.finfo(np.float32).max), "is not an amplitude such as 0.6 or 0.6+0.8j")
    return values
