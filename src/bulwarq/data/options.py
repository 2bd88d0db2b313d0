"""What a user can tell the readers about a file."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from bulwarq.data.names import Key
from bulwarq.errors import InputError, option

DecimalMark = Literal[".", ","]


@dataclass(frozen=True)
class ReadOptions:
    label: Key | None = None
    ignore: Sequence[Key] = ()
    keep: Sequence[Key] = ()
    decimal: str | None = None
    encoding: str | None = None
    expected: Collection[str] = ()  # names of columns, which mark a row as the header for certain

    def __post_init__(self) -> None:
        try:
            "a".encode("utf-8" if self.encoding is None else self.encoding)
        except (LookupError, TypeError, ValueError) as error:
            raise InputError(
                f"encoding is {self.encoding!r}, but must name a text encoding, such as 'cp1252' or 'utf-16'."
            ) from error

    def refuse_columns(self, name: str) -> None:
        """Refuse options that would have no effect on a source that is not a table."""
        if self.label is not None or self.ignore or self.keep:
            raise InputError(
                f"{option('label')}, {option('ignore')} and {option('keep')} choose among a file's columns, "
                f"and {name} has its own labels. Leave them out."
            )
