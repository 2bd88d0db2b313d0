"""Progress bars on standard error, drawn only for a person at a terminal or a notebook."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from rich.console import Console
from rich.progress import track

T = TypeVar("T")


def tracked(
    items: Iterable[T], description: str, *, total: int | None = None, show: bool = True
) -> Iterator[T]:
    """Yield `items` under a bar that clears itself when they run out."""
    console = Console(stderr=True)
    if show and (console.is_terminal or console.is_jupyter):
        yield from track(items, description, total, console=console, transient=True)
    else:
        yield from items
