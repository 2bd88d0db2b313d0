"""How people write numbers. The patterns suit both Python's `re` and Arrow's RE2."""

import re
from collections.abc import Iterable

from bulwarq.data.names import quoted
from bulwarq.errors import InputError, option

EMPTY = ("", "?", "NA", "na", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NAN", "NULL", "null")
INFINITE = "^[-+]?(?:[iI]nf(?:inity)?|INF(?:INITY)?|∞)$"
MINUS = "\N{MINUS SIGN}"
UNIT = "[$€£¥%]"
SPACERS = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{RIGHT SINGLE QUOTATION MARK}"
_DIGITS = r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
_BOTH_PARTS = f"[-+]?{_DIGITS}[-+]{_DIGITS}j"
TWO_PARTS = rf"^(?:{_BOTH_PARTS}|\({_BOTH_PARTS}\))$"  # a complex number as Python writes it
COMPLEX = f"{TWO_PARTS}|^[-+]?{_DIGITS}j$"  # alone, 5j could as well be a code


def other_mark(decimal: str) -> str:
    """Return the mark that groups thousands beside a decimal mark."""
    return "," if decimal == "." else "."


def number(decimal: str) -> str:
    """Return the pattern of a number, with or without its thousands grouped."""
    whole = f"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{other_mark(decimal)}{SPACERS}][0-9]{{3}})+)"
    return f"^[-+{MINUS}]?(?:{whole}(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)(?:[eE][-+]?[0-9]+)?$"


def either_way(mark: str) -> str:
    """Return the pattern of a number such as 1,234, in which `mark` could have either meaning."""
    return f"^[-+{MINUS}]?[1-9][0-9]{{0,2}}[{mark}][0-9]{{3}}$"


_NUMBERS = {mark: re.compile(number(mark)) for mark in ".,"}
_ANY_NUMBER = re.compile("|".join([number("."), number(","), INFINITE, TWO_PARTS]))


def is_number(cell: str) -> bool:
    """Whether a cell is a number under either decimal mark."""
    return bool(_ANY_NUMBER.match(_bare(cell)))


def decimal_mark(cells: Iterable[str], name: str, *, doubt_points: bool) -> str:
    """Let the cells that can be read only one way decide. If there are none, refuse to guess."""
    votes, doubtful = dict.fromkeys(".,", 0), None
    for cell in map(_bare, cells):
        fitting = [mark for mark, pattern in _NUMBERS.items() if pattern.match(cell)]
        if len(fitting) == 1:
            votes[fitting[0]] += 1
        elif fitting and ("," in cell or (doubt_points and "." in cell)):
            doubtful = doubtful or cell
    if doubtful and not any(votes.values()):
        raise InputError(
            f"{name} has numbers such as {quoted(doubtful)}, where the mark could start the decimals or "
            f"group the thousands. Say which mark starts the decimals: {option('decimal', '.')} or "
            f"{option('decimal', ',')}"
        )
    return max(votes, key=votes.__getitem__)


def _bare(cell: str) -> str:
    return re.sub(UNIT, "", cell).strip()
