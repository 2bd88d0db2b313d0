"""Optional dependencies."""

from collections.abc import Iterator
from contextlib import contextmanager

from bulwarq.errors import MissingExtraError


@contextmanager
def needs_extra(extra: str, instead: str = "") -> Iterator[None]:
    """Turn a failed import inside the block into an error that gives the install command."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"This needs {error.name}, which comes with the '{extra}' extra. "
            + (f"To do without, {instead}. " if instead else "")
            + f'In a clone of Bulwarq, run: pip install ".[{extra}]"'
        ) from error
