"""Excel workbooks."""

import warnings
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, closing
from itertools import islice, tee
from pathlib import Path
from typing import Any

from bulwarq.data.names import listed, quoted
from bulwarq.data.options import ReadOptions
from bulwarq.data.readers.access import open_zip, reading
from bulwarq.data.tables.grid import Body, Row, from_grid
from bulwarq.data.tables.table import Chunk, Table, chunk_rows
from bulwarq.errors import FileError

_SHEET_ROWS = 2**20  # Excel's own limit


def read_workbook(path: Path, options: ReadOptions) -> Table:
    notes: list[str] = []
    top, rows = tee(_sheet_rows(path, notes))

    def read(body: Body) -> Iterator[Chunk]:
        below = islice(rows, body.first_line - 1, None)
        while some := list(islice(below, chunk_rows(body.width))):
            yield body.chunk(some)

    table = from_grid(top, read, str(path), options, delimiter=None)
    table.notes.extend(notes)
    return table


def _sheet_rows(path: Path, notes: list[str]) -> Iterator[Row]:
    """Read the largest visible sheet, since notes and summaries often come first."""
    from openpyxl.cell.read_only import EMPTY_CELL

    with reading(path, "a workbook"), _workbook(path, computed=True) as book:
        visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        sheet = max(visible, key=_n_cells) if len(visible) > 1 else visible[0]
        if others := [name for name in book.sheetnames if name != sheet.title]:
            notes.append(f"Read the largest sheet, {quoted(sheet.title)}, and not {listed(others)}.")
        last = 0  # empty rows after the last full one are not part of the table
        with closing(_formula_rows(path, sheet.title)) as formula_rows:
            for line, cells in _cell_rows(sheet):
                # A formula that was never computed looks just like an empty cell with a style.
                if blank := [
                    c for c in cells if c is not EMPTY_CELL and (c.value, c.data_type) == (None, "n")
                ]:
                    formulas = next(row for number, row in formula_rows if number == line)
                    if cell := next((c for c in blank if formulas[c.column - 1].data_type == "f"), None):
                        raise FileError(
                            f"Cell {cell.coordinate} of {path} has a formula that was never computed. "
                            "Open the workbook in a spreadsheet program, and save it again."
                        )
                if any(texts := [_spelt(cell.value) for cell in cells]):
                    yield from ((gap, []) for gap in range(last + 1, line))
                    yield (last := line), texts


def _workbook(path: Path, *, computed: bool) -> AbstractContextManager[Any]:
    import openpyxl

    open_zip(path).close()
    with warnings.catch_warnings(action="ignore"):  # about styles, which we do not read
        return closing(openpyxl.load_workbook(path, read_only=True, data_only=computed, keep_links=False))


def _formula_rows(path: Path, title: str) -> Generator[tuple[int, Any], None, None]:
    with _workbook(path, computed=False) as book:
        yield from _cell_rows(book[title])


def _cell_rows(sheet: Any) -> Iterator[tuple[int, Any]]:
    sheet.reset_dimensions()  # many programs state them wrongly
    return zip(range(1, _SHEET_ROWS + 1), sheet.iter_rows(), strict=False)


def _n_cells(sheet: Any) -> int:
    return sum(cell.value is not None for _, cells in _cell_rows(sheet) for cell in cells)


def _spelt(value: object) -> str:
    """A stored 1.234 becomes 1.2340, so that its point can never be taken to group thousands."""
    text = "" if value is None else str(value)
    return f"{text}0" if isinstance(value, float) and text[-4:-3] == "." and "e" not in text else text
