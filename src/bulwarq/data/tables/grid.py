"""Finding the table in a grid of text: past titles and blank rows, with or without a header."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from bulwarq.data.limits import check_shape
from bulwarq.data.names import folded, numbered, quoted
from bulwarq.data.options import ReadOptions
from bulwarq.data.tables.header import find_start
from bulwarq.data.tables.notation import decimal_mark
from bulwarq.data.tables.table import Chunk, Table, column_names
from bulwarq.errors import InputError
from bulwarq.output.text import counted

Row = tuple[int, list[str]]  # its line, and its cells

_SAMPLE_ROWS, _SAMPLE_CELLS = 1000, 30_000


@dataclass(frozen=True)
class Body:
    """Where a table's rows lie in a grid."""

    name: str
    first_line: int
    width: int
    n_cells: int  # in most lines: more than `width` if they end with a delimiter
    is_sheet: bool

    def chunk(self, rows: Sequence[Row]) -> Chunk:
        """Sheets omit trailing empty cells. In text, a short line may have lost a cell from anywhere."""
        for line, cells in rows:
            if _extent(cells) > self.width or (not self.is_sheet and len(cells) < self.width and any(cells)):
                raise InputError(
                    f"{'Row' if self.is_sheet else 'Line'} {line} of {self.name} has "
                    f"{counted(len(cells), 'cell')}, starting {quoted(cells[0])}, but the table has "
                    f"{self.width} columns. Mend it or remove it."
                )
        padded = [cells + [""] * (self.width - len(cells)) for _, cells in rows]
        columns = [pa.array([cells[place] for cells in padded], pa.string()) for place in range(self.width)]
        return Chunk(pa.table(columns, numbered(self.width)), np.array([line for line, _ in rows], np.int64))


def from_grid(
    rows: Iterable[Row],
    read: Callable[[Body], Iterator[Chunk]],
    name: str,
    options: ReadOptions,
    delimiter: str | None,
) -> Table:
    """Find the table among the first `rows`, and let `read` read its body. A sheet has no `delimiter`."""
    sample, notes, unit = _sample(rows), [], "line" if delimiter else "row"
    if not sample:
        raise InputError(f"{name} is empty.")
    check_shape((1, max(len(cells) for _, cells in sample)), name)
    start, named = find_start([cells for _, cells in sample], set(map(folded, options.expected)))
    if start:
        title = next(filter(str.strip, sample[0][1]))
        notes.append(f"Skipped {counted(start, unit)} above the table, from {quoted(title)}.")
    below = [cells for _, cells in sample[start + named :]]
    header = [cell.removeprefix("# ") for cell in sample[start][1]] if named else []  # as NumPy writes it
    n_cells = Counter(map(len, below or [header])).most_common(1)[0][0]
    widest = max(map(_extent, below), default=0)  # leaves out trailing columns that hold nothing
    width = max(_extent(header), min(widest, n_cells) if delimiter else widest)
    if not named and width < len(options.expected) <= n_cells:
        width = n_cells  # a model's last columns are empty in these rows
    if not named:
        notes.append("Found no header, so columns are known by position, from 0.")
    elif delimiter and len(header) == width - 1:
        header = ["", *header]  # R leaves out the name of its column of row names
        notes.append("The header is one name short, so the first column is taken to have none.")
    first_line = sample[start][0] if start or named else 1  # blank rows count, unless they follow a title
    if named:
        first_line += 1 + ("".join(sample[start][1]).count("\n") if delimiter else 0)
    marked = {cell: None for cells in below for cell in cells if "," in cell or "." in cell}
    return Table(
        name,
        column_names((header + [""] * width)[:width], notes),
        named,
        read(Body(name, first_line, width, max(width, n_cells), is_sheet=not delimiter)),
        options.decimal or decimal_mark(marked, name, doubt_points=delimiter == ";"),
        unit,
        notes,
        is_grid=True,
    )


def _sample(rows: Iterable[Row]) -> list[Row]:
    """Take enough rows that are not blank to judge the rest by."""
    sample, n_cells = [], 0
    for line, cells in rows:
        if _extent(cells):
            sample.append((line, cells))
            n_cells += len(cells)
        if len(sample) == _SAMPLE_ROWS or (n_cells > _SAMPLE_CELLS and len(sample) > 4):
            break
    return sample


def _extent(cells: list[str]) -> int:
    return next((end for end in range(len(cells), 0, -1) if cells[end - 1].strip()), 0)
