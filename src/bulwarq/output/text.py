"""Numbers and users' text in the form that every medium shows them."""

import math
import re

# Controls other than the newline, and the marks that reverse the direction of what follows.
_CONTROLS = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def visible(text: object) -> str:
    """Spell out the characters that a terminal would obey instead of showing."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], str(text))


def percent(fraction: float) -> str:
    """Format a fraction to a tenth of a point. Only all is 100%, and only none is 0%."""
    if 0 < fraction < 0.001:
        return "<0.1%"
    return ">99.9%" if 0.999 < fraction < 1 else f"{round(100 * fraction, 1):g}%"


def span(interval: tuple[float, float]) -> str:
    """Format the limits of a fraction, rounded outwards."""
    low, high = interval
    return f"{math.floor(1000 * low + 1e-9) / 10:g} to {math.ceil(1000 * high - 1e-9) / 10:g}%"


def points(difference: float) -> str:
    """Format a difference of two fractions in percentage points, with its sign."""
    return f"{round(100 * difference, 1) + 0.0:+.1f}".replace("-", "\N{MINUS SIGN}")


def number(value: float) -> str:
    """Format a quantity to four significant digits, with thousands written out."""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value + 0.0:.4g}"


def counted(count: int, noun: str, plural: str = "") -> str:
    """Return, say, '1 row' or '1,200 rows'."""
    return f"{count:,} {noun if count == 1 else plural or f'{noun}s'}"


def shortened(text: str, length: int = 32) -> str:
    """Fit a user's name on one short line."""
    line = visible(text).replace("\n", "\\n")
    return line if len(line) <= length else f"{line[: length - 1]}…"
