"""CSV in which users' text stays text, in a spreadsheet and at a terminal."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

from bulwarq.output.text import visible

_FORMULA = re.compile(r"(^|(?<=;))(?!\s*[-+]?[\d.]*$)(?=[\s\"]*[=+@-])")


def csv_text(rows: Iterable[Sequence[object]]) -> str:
    """Return rows as CSV lines. Text that a spreadsheet would run gets an apostrophe in front."""
    text = io.StringIO()
    cells = ([_inert(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    csv.writer(text, lineterminator="\n").writerows(cells)
    return text.getvalue()


@lru_cache(maxsize=4096)
def _inert(text: str) -> str:
    """Many locales start a new cell after a semicolon, so a formula is defused there too."""
    return _FORMULA.sub("'", visible(text).replace("\n", "\\n"))
