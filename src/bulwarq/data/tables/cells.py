"""Reading one column's cells as numbers or as text, with Arrow doing the work for each cell."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from bulwarq.data.labels import NONE, natural_order, recoded
from bulwarq.data.names import folded, listed, quoted, tidy
from bulwarq.data.samples import Mask
from bulwarq.data.tables import notation
from bulwarq.data.tables.table import Chunk, Table
from bulwarq.errors import InputError

_TEXT = pa.string(), pa.large_string()


@dataclass(frozen=True)
class Cells:
    """The column at `place` in a chunk of `table`."""

    table: Table
    chunk: Chunk
    place: int

    @property
    def name(self) -> str:
        return self.table.header[self.place]

    @cached_property
    def coded(self) -> tuple[NDArray[np.int32], pa.Array]:
        """Each cell's index into the column's distinct texts, or NONE if it is empty, and those texts."""
        pieces = []
        for piece in self.chunk.pieces(self.place):
            try:
                pieces.append(pc.cast(piece, pa.large_string()).dictionary_encode())
            except pa.ArrowException as error:
                raise InputError(
                    f"Column {quoted(self.name)} holds {piece.type}, not numbers or text. "
                    "Pass it to --ignore."
                ) from error
        written = pa.concat_arrays(pieces)
        text = pc.utf8_trim_whitespace(written.dictionary)
        meant = pc.if_else(
            pc.is_in(text, pa.array(notation.EMPTY, text.type)), None, text
        ).dictionary_encode()
        return _array(meant.indices.take(written.indices).fill_null(NONE)), meant.dictionary

    @cached_property
    def parsed(self) -> tuple[NDArray[np.float64], Mask]:
        """Each cell's number or NaN, and a mask of those that hold something else."""
        if (values := self._plain_numbers()) is not None:
            return values, np.zeros(len(values), bool)
        (codes, texts), decimal = self.coded, self.table.decimal
        values = _parse(texts, decimal)
        if np.isnan(values).any() and _found(texts, "^[-+]?[0-9]*[.,]").any():
            others = _parse(texts, notation.other_mark(decimal))  # as when pasted from another program
            values = values if np.isnan(others).any() else others
        return np.append(values, np.nan)[codes], np.append(np.isnan(values), False)[codes]

    def _plain_numbers(self) -> NDArray[np.float64] | None:
        """Read the usual column, of numbers as programs store or write them, without keeping its text."""
        values, start = np.empty(len(self.chunk.lines)), 0
        for piece in self.chunk.pieces(self.place):
            if pa.types.is_integer(piece.type) or pa.types.is_floating(piece.type):
                part = _array(pc.cast(piece, pa.float64(), safe=False))
                part[np.isnan(part)] = np.nan  # a quiet NaN
            elif (plain := _cast(piece, self.table.decimal)) is None or np.isnan(part := plain).any():
                return None
            values[start : start + len(part)] = part
            start += len(part)
        return values

    def numbers(self) -> NDArray[np.float64]:
        """Return the column's numbers, with NaN for an empty cell."""
        values, unread = self.parsed
        self.refuse(unread, "is not a number, though the column holds numbers")
        self.refuse(np.abs(values) > np.finfo(np.float32).max, "is infinite, or too large for float32")
        return values

    def levels(self, notes: list[str] | None = None) -> tuple[NDArray[np.int64], tuple[str, ...]]:
        """Return each cell's index into the column's sorted values, and those values."""
        codes, texts = self.coded
        spelt = [re.sub(r"^(-?\d+)[.,]0{0,2}$", r"\1", tidy(text)) for text in texts.to_pylist()]
        uses: Counter[str] = Counter()
        for text, count in zip(spelt, np.bincount(codes[codes != NONE]).tolist(), strict=True):
            uses[text] += count
        usual: dict[str, str] = {}
        for text in sorted(uses, key=lambda text: (-uses[text], text)):
            usual.setdefault(_sense(text), text)
        if notes is not None and (rare := sorted(uses.keys() - set(usual.values()))):
            common = [usual[_sense(text)] for text in rare]
            notes.append(f"Read {listed(rare)} as {listed(common)} in column {quoted(self.name)}.")
        order = {text: code for code, text in enumerate(sorted(usual.values(), key=natural_order))}
        return recoded(codes, [order[usual[_sense(text)]] for text in spelt]), tuple(order)

    @property
    def n_distinct(self) -> int:
        return len(self.coded[1])

    def mostly_distinct(self, few: int) -> bool:
        """Whether no value recurs, or there are more than `few` and over one for every two rows."""
        filled = self.coded[0] != NONE
        return self.n_distinct > max(few, int(filled.sum()) / 2) or 2 < self.n_distinct == len(filled)

    def matching(self, pattern: str) -> Mask:
        """Return a mask of the cells in which `pattern` is found."""
        codes, texts = self.coded
        return np.append(_found(texts, pattern), False)[codes]

    def refuse(self, wrong: Mask, problem: str) -> None:
        """Raise an error that names the first cell of a mask, if it has any."""
        if not wrong.any():
            return
        row, count = int(wrong.argmax()), int(wrong.sum())
        codes, texts = self.coded
        text = "" if codes[row] == NONE else texts[codes[row]].as_py()
        raise InputError(
            f"{self.table.name}, {self.table.unit} {self.chunk.lines[row]}, column {quoted(self.name)}: "
            f"{quoted(text)} {problem}. "
            f"Correct {'it' if count == 1 else f'all {count:,} such cells'}, "
            "or train without the column (--ignore)."
        )


def _sense(text: str) -> str:
    """Spellings that differ only in case or accents mean the same, except in codes such as Aa and AA."""
    return folded(text) if len(text) > 2 else text


def _cast(text: pa.Array, decimal: str) -> NDArray[np.float64] | None:
    """Return the numbers if this is text that Arrow can read unaided."""
    try:
        return _array(pc.cast(text, pa.float64())) if decimal == "." and text.type in _TEXT else None
    except pa.ArrowInvalid:
        return None


def _parse(text: pa.Array, decimal: str) -> NDArray[np.float64]:
    if (plain := _cast(text, decimal)) is not None:
        return plain
    units = pc.extract_regex(text, f"(?P<unit>{notation.UNIT})")
    if not units.null_count and len(units.field("unit").unique()) == 1:
        text = pc.utf8_trim_whitespace(
            pc.replace_substring_regex(text, notation.UNIT, "", max_replacements=1)
        )
    readable, grouping = _found(text, notation.number(decimal)), notation.other_mark(decimal)
    doubtful = _found(text, notation.either_way(grouping))
    if doubtful.any() and (readable & _found(text, f"^[^{grouping}]*[{decimal}]")).any():
        # Among fractions, a bare 1,234 is as likely a slip for 1.234, unless others show the grouping.
        readable &= ~doubtful | (readable & ~doubtful & _found(text, f"[{grouping}]")).any()
    text = pc.replace_substring_regex(pc.if_else(readable, text, None), f"[{grouping}{notation.SPACERS}]", "")
    text = pc.replace_substring(pc.replace_substring(text, decimal, "."), notation.MINUS, "-")
    return _array(pc.cast(text, pa.float64()))


def _found(text: pa.Array, pattern: str) -> Mask:
    return _array(pc.match_substring_regex(text, pattern).fill_null(False))


def _array(values: pa.Array) -> NDArray[Any]:
    return np.array(values.to_numpy(zero_copy_only=False))
