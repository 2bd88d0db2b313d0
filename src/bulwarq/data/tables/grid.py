"""Finding the table in a grid of text: past titles and blank rows, with or without a header."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sized
from itertools import chain, islice
from typing import TypeVar

import numpy as np

from bulwarq.data.limits import check_shape
from bulwarq.data.names import folded, quoted
from bulwarq.data.tables.header import find_start
from bulwarq.data.tables.notation import decimal_mark
from bulwarq.data.tables.table import Chunk, PackedText, Table, chunk_rows, column_names
from bulwarq.errors import InputError
from bulwarq.text import counted

Row = tuple[int, list[str]]  # its line, and its cells
T = TypeVar("T")

_SUMMARY = re.compile(r"(grand |sub)?(totals?|sum|average|mean):?")


def head(items: Iterator[T], size: Callable[[T], Sized], budget: int) -> list[T]:
    """Take enough items to judge the rest by: a thousand, or fewer if they are large."""
    taken = []
    for item in islice(items, 1000):
        taken.append(item)
        budget -= len(size(item))
        if budget < 0 and len(taken) > 4:
            break
    return taken


def from_grid(
    grid: Iterator[Row], name: str, *, known: Collection[str], decimal: str | None, delimiter: str | None
) -> Table:
    """Read rows as a table. `known` names mark a header for certain. A sheet has no `delimiter`."""
    notes: list[str] = []
    unit = "line" if delimiter else "row"
    rows = _without_blanks(grid, name, notes)
    sample = head(rows, lambda row: row[1], 30_000)
    if not sample:
        raise InputError(f"{name} is empty.")
    check_shape((1, max(len(cells) for _, cells in sample)), name)
    start, named = find_start([cells for _, cells in sample], {folded(name) for name in known})
    if start:
        title = next(filter(str.strip, sample[0][1]))
        notes.append(f"Skipped {counted(start, unit)} above the table, from {quoted(title)}.")
    body = sample[start + named :]
    header = [cell.removeprefix("# ") for cell in sample[start][1]] if named else []  # as NumPy writes it
    width = max(_extent(header), _usual_width([cells for _, cells in body], ragged=not delimiter))
    if not named:
        notes.append("Found no header, so columns are known by position, from 0.")
    elif delimiter and len(header) == width - 1:
        header = ["", *header]  # R leaves out the name of its column of row names
        notes.append("The header is one name short, so the first column is taken to have none.")
    marked = {cell: None for _, cells in body for cell in cells if "," in cell or "." in cell}
    return Table(
        name,
        column_names((header + [""] * width)[:width], notes),
        named,
        _chunks(chain(body, rows), width, name, unit),
        decimal or decimal_mark(marked, name, doubt_points=delimiter == ";"),
        unit,
        notes,
    )


def _without_blanks(grid: Iterator[Row], name: str, notes: list[str]) -> Iterator[Row]:
    n_blank, last = 0, None
    for row in grid:
        if any(map(str.strip, row[1])):
            yield (last := row)
        else:
            n_blank += 1
    if n_blank:
        notes.append(f"Skipped {counted(n_blank, 'blank row')}.")
    if last and _is_summary(last[1]):
        raise InputError(f"Row {last[0]} of {name} sums up the others, and is not a sample. Remove it.")


def _is_summary(cells: list[str]) -> bool:
    """A class may well be called "average", so only "total" is taken for a summary in a full row."""
    first = next(filter(str.strip, cells)).strip().lower()
    return bool(_SUMMARY.fullmatch(first)) and ("total" in first or not all(cells))


def _extent(cells: list[str]) -> int:
    return next((end for end in range(len(cells), 0, -1) if cells[end - 1].strip()), 0)


def _usual_width(body: list[list[str]], *, ragged: bool) -> int:
    """Leave out trailing columns that hold nothing, as a delimiter at the end of each line makes."""
    widest = max(map(_extent, body), default=0)
    return widest if ragged or not body else min(widest, Counter(map(len, body)).most_common(1)[0][0])


def _chunks(rows: Iterator[Row], width: int, name: str, unit: str) -> Iterator[Chunk]:
    while True:
        lines, flat = [], list[str]()  # keeping a list for each row would keep the garbage collector busy
        for line, cells in islice(rows, chunk_rows(width)):
            lines.append(line)
            flat += cells if len(cells) == width else _fitted((line, cells), width, name, unit)
        if not lines:
            return
        yield Chunk([[PackedText.of(flat[place::width]) for place in range(width)]], np.array(lines))


def _fitted(row: Row, width: int, name: str, unit: str) -> list[str]:
    """Sheets omit trailing empty cells. In text, a short line may have lost a cell from anywhere."""
    line, cells = row
    if _extent(cells) > width or (unit == "line" and len(cells) < width):
        raise InputError(
            f"{unit.title()} {line} of {name} has {counted(len(cells), 'cell')}, starting "
            f"{quoted(cells[0])}, but the table has {width} columns. Mend it or remove it."
        )
    return (cells + [""] * width)[:width]
