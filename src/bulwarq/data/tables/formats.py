"""Delimited text, workbooks, Parquet files and data frames, each opened as a `Table`."""

import csv
import io
import re
import warnings
from collections import Counter
from collections.abc import Collection, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, closing
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from bulwarq.data.limits import check_bytes, check_shape
from bulwarq.data.names import listed, quoted
from bulwarq.data.readers.access import open_bytes, open_zip, reading
from bulwarq.data.tables.grid import Row, from_grid, head
from bulwarq.data.tables.table import Chunk, Table, chunk_rows, column_names
from bulwarq.errors import FileError, LimitError

_DELIMITERS = "\t;|,"  # commas last, since they also turn up inside numbers
_LONGEST_LINE = 2**24
_SHEET_ROWS = 2**20  # Excel's own limit


def read_text(path: Path, known: Collection[str], decimal: str | None) -> Table:
    lines = _lines(path)
    sample = head(lines, lambda line: line, 200_000)
    delimiter = max(_DELIMITERS, key=partial(_agreement, sample))
    lines = chain(sample, lines)
    if 2 * _agreement(sample, delimiter) < _agreement(list(map(str.strip, sample)), " "):
        delimiter, lines = " ", map(str.strip, lines)
    return from_grid(
        _records(lines, delimiter, path), str(path), known=known, decimal=decimal, delimiter=delimiter
    )


def read_workbook(path: Path, known: Collection[str], decimal: str | None) -> Table:
    notes: list[str] = []
    table = from_grid(_sheet_rows(path, notes), str(path), known=known, decimal=decimal, delimiter=None)
    table.notes.extend(notes)
    return table


def read_parquet(path: Path, known: Collection[str], decimal: str | None) -> Table:
    import pyarrow.parquet as pq

    with reading(path, "a Parquet file"), pq.ParquetFile(path) as file:
        names, about = file.schema_arrow.names, file.metadata
        check_shape((about.num_rows, len(names)), str(path))
        check_bytes(
            sum(about.row_group(i).total_byte_size for i in range(about.num_row_groups)), f"{path}, unpacked,"
        )

    def batches() -> Iterator[list[pa.Array]]:
        with reading(path, "a Parquet file"), pq.ParquetFile(path) as file:
            for batch in file.iter_batches(chunk_rows(len(names))):
                batch.validate(full=True)
                yield batch.columns

    return _from_columns(str(path), names, batches(), decimal)


def read_frame(frame: Any, decimal: str | None) -> Table:
    """Read a pandas DataFrame. Its index is not a column."""
    check_shape(frame.shape, "The data frame")
    columns = [
        pa.array(series if series.dtype.kind in "iuf" else series.astype("string"), from_pandas=True)
        for _, series in frame.items()
    ]
    step = chunk_rows(len(columns))
    batches = ([column[start : start + step] for column in columns] for start in range(0, len(frame), step))
    return _from_columns("The data frame", list(map(str, frame.columns)), batches, decimal)


def _from_columns(
    name: str, names: list[str], batches: Iterable[list[pa.Array]], decimal: str | None
) -> Table:
    def chunks() -> Iterator[Chunk]:
        start = 0
        for columns in filter(None, batches):
            flat = [c.combine_chunks() if isinstance(c, pa.ChunkedArray) else c for c in columns]
            yield Chunk([flat], start + np.arange(len(flat[0])))
            start += len(flat[0])

    notes: list[str] = []
    return Table(name, column_names(names, notes), True, chunks(), decimal or ".", notes=notes)


def _lines(path: Path) -> Iterator[str]:
    with reading(path, "text"), io.TextIOWrapper(open_bytes(path), "utf-8-sig", newline="") as file:
        while line := file.readline(_LONGEST_LINE):
            if len(line) == _LONGEST_LINE:
                raise LimitError(
                    f"{path} has a line past the limit of {_LONGEST_LINE:,} characters. Is it a table?"
                )
            if "\0" in line:
                raise FileError(f"{path} holds zero bytes, so it is not UTF-8 text. Save it again as UTF-8.")
            yield line


def _agreement(lines: list[str], delimiter: str) -> int:
    """Count the rows that `delimiter` cuts into one and the same number of cells, two or more."""
    try:
        widths = Counter(map(len, csv.reader(lines, delimiter=delimiter, skipinitialspace=True)))
    except csv.Error:
        return 0
    return max((count for width, count in widths.items() if width > 1), default=0)


def _records(lines: Iterable[str], delimiter: str, path: Path) -> Iterator[Row]:
    """Unlike pandas, `csv` tells a short row from one with empty cells, and knows each row's line."""
    padding = re.compile(f'" +(?=[{delimiter}\r\n]|$)')
    lines = (padding.sub('"', text) if '" ' in text else text for text in lines)
    reader, line = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True), 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise FileError(f"Cannot read line {line} of {path}: {error}. Check its quotation marks.") from error


def _sheet_rows(path: Path, notes: list[str]) -> Iterator[Row]:
    """Read the largest visible sheet, since notes and summaries often come first."""
    from openpyxl.cell.read_only import EMPTY_CELL

    with reading(path, "a workbook"), _workbook(path, computed=True) as book:
        visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        sheet = max(visible, key=_n_cells) if len(visible) > 1 else visible[0]
        if others := [name for name in book.sheetnames if name != sheet.title]:
            notes.append(f"Read the largest sheet, {quoted(sheet.title)}, and not {listed(others)}.")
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
                yield line, [_spelt(cell.value) for cell in cells]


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
