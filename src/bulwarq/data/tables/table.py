"""A table that is read a chunk at a time."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from bulwarq.data.limits import check_shape
from bulwarq.data.names import quoted, tidy
from bulwarq.errors import InputError

_CHUNK_ROWS, _CHUNK_CELLS = 2**13, 2**19
_CODEC = pa.Codec("zstd")


class PackedText(NamedTuple):
    """Cells, compressed. What a column means is known only at its last row, so all its text must wait."""

    content: bytes
    size: int

    @classmethod
    def of(cls, cells: list[str]) -> Self:
        joined = "\0".join(cells).encode()  # neither a text file that we accept nor a sheet can hold a zero
        return cls(_CODEC.compress(joined, asbytes=True), len(joined))


def _unpacked(texts: Sequence[PackedText]) -> pa.Array:
    joined = b"\0".join(_CODEC.decompress(*text, asbytes=True) for text in texts)
    return pc.split_pattern(pa.array([joined], pa.large_string()), "\0").values


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows, as blocks that each hold a piece of every column."""

    blocks: list[Sequence[pa.Array | PackedText]]
    lines: NDArray[np.int64]  # where the user will find each row

    def pieces(self, place: int) -> Iterator[pa.Array]:
        """Yield a column in pieces that are worth a call each, however short a wide table's blocks are."""
        step = max(1, _CHUNK_ROWS * len(self.blocks) // max(len(self.lines), 1))
        for start in range(0, len(self.blocks), step):
            parts = [block[place] for block in self.blocks[start : start + step]]
            yield _unpacked(parts) if isinstance(parts[0], PackedText) else pa.concat_arrays(parts)


@dataclass(frozen=True)
class Table:
    """`chunks` can be read once, and `notes` is complete when they have run out."""

    name: str
    header: tuple[str, ...]
    named: bool  # whether the header came from the file
    chunks: Iterator[Chunk]
    decimal: str = "."
    unit: str = "row"  # what `Chunk.lines` counts
    notes: list[str] = field(default_factory=list)

    def whole(self) -> Chunk:
        """Read all the rows."""
        chunks, n_rows = [], 0
        for chunk in self.chunks:
            chunks.append(chunk)
            n_rows += len(chunk.lines)
            check_shape((n_rows, len(self.header)), self.name)
        if not n_rows:
            raise InputError(f"{self.name} has a header but no rows.")
        blocks = [block for chunk in chunks for block in chunk.blocks]
        return Chunk(blocks, np.concatenate([chunk.lines for chunk in chunks]))


def chunk_rows(width: int) -> int:
    """Return how many rows to read at once."""
    return min(_CHUNK_ROWS, _CHUNK_CELLS // max(width, 1))


def unnamed(place: int) -> str:
    """Return the name of a column that has none."""
    return f"column {place}"


def column_names(cells: Sequence[str], notes: list[str]) -> tuple[str, ...]:
    """Give each column a name of its own."""
    names: dict[str, None] = {}
    uses: Counter[str] = Counter()
    for place, cell in enumerate(cells):
        name = given = " ".join(tidy(cell).split()) or unnamed(place)
        while name in names:
            uses[given] += 1
            name = f"{given} ({uses[given] + 1})"
        names[name] = None
    notes.extend(
        f"Several columns are named {quoted(name)}. The later ones are numbered, from (2)."
        for name in list(uses)[:8]
    )
    return tuple(names)
