"""Delimited text. Arrow parses regular blocks, and Python's `csv` the first lines and all other blocks."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv as arrow_csv

from bulwarq.data.names import numbered
from bulwarq.data.options import ReadOptions
from bulwarq.data.readers.access import open_text, reading
from bulwarq.data.tables.grid import Body, Row, from_grid
from bulwarq.data.tables.table import Chunk, Table, blank_rows
from bulwarq.errors import FileError, LimitError, option

Block = tuple[int, str]  # the number of its first line, and whole rows of text

_DELIMITERS = "\t;|,"  # commas last, since they also turn up inside numbers
_BLOCK, _LONGEST_LINE = 2**21, 2**24  # characters
_QUOTED = '"[^"]*(?:""[^"]*)*"'


def read_delimited(path: Path, options: ReadOptions) -> Table:
    texts = _texts(path, options.encoding)
    first = next(texts, "").removeprefix("\ufeff")
    lines = list(islice(io.StringIO(first), max(5, min(1000, first.count("\n", 0, 200_000)))))
    delimiter, texts = max(_DELIMITERS, key=partial(_agreement, lines)), chain([first], texts)
    if 2 * _agreement(lines, delimiter) < _agreement(list(map(str.strip, lines)), " "):
        delimiter, texts = " ", (re.sub(r"(?m)^[ \t]+|[ \t]+$|(?<= ) +", "", text) for text in texts)
    blocks = _blocks(texts, delimiter, path)
    start = list(islice(blocks, 2))  # reading ahead finds a stray quotation mark in the first block
    top = start[0] if start else (1, "")

    def read(body: Body) -> Iterator[Chunk]:
        below = (body.first_line, top[1].split("\n", body.first_line - 1)[-1])
        with reading(path, "a table"):
            yield from (
                _parsed(block, delimiter, body) for block in chain([below], start[1:], blocks) if block[1]
            )

    with reading(path, "a table"):
        return from_grid(_rows(top, delimiter), read, str(path), options, delimiter)


def _texts(path: Path, encoding: str | None) -> Iterator[str]:
    """Yield runs of whole lines, with enough in each to find a header however wide they are."""
    with reading(path, "text"), open_text(path, encoding) as file:
        while text := file.read(_BLOCK):
            rest = [file.readline(_LONGEST_LINE) for _ in range(5)]
            if max(map(len, rest)) == _LONGEST_LINE:
                raise LimitError(
                    f"{path} has a line past the limit of {_LONGEST_LINE:,} characters. Is it a table?"
                )
            if "\0" in (text := "".join([text, *rest])):
                raise FileError(
                    f"{path} holds zero bytes, so it is not {encoding or 'UTF-8'} text. Name its encoding, "
                    f"as in {option('encoding', 'utf-16')}, or save it again as UTF-8."
                )
            yield text if text.endswith("\n") else text + "\n"


def _agreement(lines: list[str], delimiter: str) -> int:
    """Count the rows that `delimiter` cuts into one and the same number of cells, two or more."""
    try:
        widths = Counter(map(len, csv.reader(lines, delimiter=delimiter, skipinitialspace=True)))
    except csv.Error:
        return 0
    return max((count for width, count in widths.items() if width > 1), default=0)


def _blocks(texts: Iterable[str], delimiter: str, path: Path) -> Iterator[Block]:
    """Cut text between rows. Arrow would let a stray quotation mark swallow the rows that follow it."""
    line, rest, cell = 1, "", f'(?:{_QUOTED}|[^"{delimiter}\n][^{delimiter}\n]*|)'
    for text in texts:
        text, rest = rest + text, ""
        if '"' in text:
            if delimiter != " " and (' "' in text or '" ' in text):  # nor does it allow spaces around quotes
                text = re.sub(f"(?<![^{delimiter}\n]) *({_QUOTED}) *(?=[{delimiter}\n])", r"\1", text)
            rows = re.match(f"(?>{cell}(?:[{delimiter}]{cell})*\n)*", text)
            assert rows  # it may be empty
            text, rest = rows[0], text[rows.end() :]
        first, line = line, line + text.count("\n")
        if len(rest) > _BLOCK:
            break
        yield first, text
    if rest:
        raise FileError(f"Cannot read line {line} of {path}. Check its quotation marks.")


def _rows(block: Block, delimiter: str) -> Iterator[Row]:
    line, reader = block[0], csv.reader(io.StringIO(block[1]), delimiter=delimiter)
    for cells in reader:
        yield line, cells
        line = block[0] + reader.line_num


def _parsed(block: Block, delimiter: str, body: Body) -> Chunk:
    """Read every cell as text, since what a column means is known only at its last row."""
    (first, text), names = block, numbered(body.n_cells)
    with suppress(pa.ArrowInvalid):  # some row has another length
        cells = arrow_csv.read_csv(
            pa.py_buffer(content := text.encode()),
            arrow_csv.ReadOptions(column_names=names, block_size=len(content) + 1, use_threads=False),
            arrow_csv.ParseOptions(delimiter=delimiter, newlines_in_values=True),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
        # Arrow does not say on which line a row starts, so it serves only where each line is a row.
        if len(cells) == text.count("\n") and blank_rows(cells.select(names[body.width :])).all():
            return Chunk(cells.select(names[: body.width]), first + np.arange(len(cells)))
    rows = _rows(block, delimiter)
    if body.n_cells > 1:  # in a single column, an empty line is an empty cell
        rows = ((line, row) for line, row in rows if len(row) > 1 or "".join(row).strip())
    return body.chunk(list(rows))
