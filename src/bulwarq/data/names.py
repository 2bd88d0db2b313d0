"""Matching the names that people type, and quoting them in messages."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence

from bulwarq.errors import InputError

Key = str | int  # a name, or a position from 0; a negative one counts from the end
Keys = Key | Iterable[Key]


def tidy(text: str) -> str:
    """Drop padding, and spell each accent one way."""
    return unicodedata.normalize("NFC", text.strip())


def folded(text: str) -> str:
    """Return what is left of a name without its case, accents, spacing and final full stop.

    Row hashes in model files depend on this.
    """
    letters = unicodedata.normalize("NFKD", text).casefold()
    return " ".join(re.sub("[\u0300-\u036f\u200b\ufeff]", "", letters).replace("_", " ").split()).rstrip(".")


def caseless(text: str) -> str:
    """Do as `folded` does, but keep accents. Codes such as Aa and AA also keep their case."""
    letters = re.sub("[\u200b\ufeff]", "", unicodedata.normalize("NFKC", text).casefold())
    return " ".join(letters.replace("_", " ").split()).rstrip(".") if len(text) > 2 else text


class Lookup:
    """Finds a name as it is spelt, or else the only one that `simplify` makes the same."""

    def __init__(self, names: Sequence[str], simplify: Callable[[str], str] = folded) -> None:
        self._exact, self._simplify = {name: place for place, name in enumerate(names)}, simplify
        self._loose: dict[str, int | None] = {}
        for place, name in enumerate(map(simplify, names)):
            self._loose[name] = None if name in self._loose else place

    def __call__(self, name: str) -> int | None:
        return self._exact[name] if name in self._exact else self._loose.get(self._simplify(name))


def as_keys(keys: Keys) -> list[Key]:
    """Accept one name or position where several are allowed, and an array of them."""
    keys = keys.tolist() if hasattr(keys, "tolist") else keys
    return [keys] if isinstance(keys, str) or not isinstance(keys, Iterable) else list(keys)


def as_names(names: Sequence[str] | None, what: str) -> list[str] | None:
    """Return a user's names as text, refusing one string, which would pass for its letters."""
    if isinstance(names, str) or not isinstance(names, Iterable | None):
        raise InputError(f"{what} is {names!r:.60}, but must be a list of names.")
    return None if names is None else list(map(str, names))


def numbered(count: int) -> tuple[str, ...]:
    """Return the names of classes or features that have none: "0", "1" and so on."""
    return tuple(map(str, range(count)))


def unless_numbered(names: tuple[str, ...] | None) -> tuple[str, ...]:
    return names if names and names != numbered(len(names)) else ()


def places(keys: Keys, names: Sequence[str], what: str) -> list[int]:
    """Return where each key is among `names`. A key is tried as a name first, then as a position."""
    lookup, found = Lookup(names), []
    for key in as_keys(keys):
        place = lookup(str(key))
        if place is None and re.fullmatch(r"-?\d{1,9}", str(key)) and -len(names) <= int(key) < len(names):
            place = int(key) % len(names)
        if place is None:
            raise InputError(
                f"There is no {what} {key!r}. Give a position from 0 to {len(names) - 1}, "
                f"or one of {listed(names, 30)}."
            )
        found.append(place)
    return found


def check_same_columns(train: object, test: object) -> None:
    """Refuse two data frames whose columns differ, since as arrays they would be matched by position."""
    ours, theirs = (list(map(str, getattr(part, "columns", ()))) for part in (train, test))
    if ours and theirs and ours != theirs:
        raise InputError(
            f"The training rows have the columns {listed(ours)}, and the test rows {listed(theirs)}. "
            "Put them in one order, as with x_test[x_train.columns]."
        )


def quoted(text: str) -> str:
    """Quote users' text, short and with control characters spelt out."""
    return repr(text if len(text) <= 60 else f"{text[:57]}...")


def listed(names: Sequence[str], at_most: int = 8) -> str:
    """Quote the first few names."""
    rest = f" and {len(names) - at_most:,} more" if len(names) > at_most else ""
    return ", ".join(map(quoted, names[:at_most])) + rest
