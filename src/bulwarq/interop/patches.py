"""Replacing another library's method while a model is imported."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_LOCK = threading.RLock()


@contextmanager
def patched(cls: object, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Send this thread's calls of a method to `replacement(original, *args)`. Other threads notice nothing.

    The class is changed, and not its instances, since a model may reach a circuit through any closure.
    """
    with _LOCK:
        held, original, thread = vars(cls)[name], getattr(cls, name), threading.get_ident()

        def routed(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() == thread:
                return replacement(original, *args, **kwargs)
            return original(*args, **kwargs)

        setattr(cls, name, staticmethod(routed) if isinstance(held, staticmethod) else routed)
        try:
            yield
        finally:
            setattr(cls, name, held)


@contextmanager
def swapped(namespace: dict[str, Any], new: dict[str, Any]) -> Iterator[None]:
    """Give some names in a module's globals other values inside the block. Every thread sees them."""
    with _LOCK:
        old = {name: namespace[name] for name in new}
        namespace.update(new)
        try:
            yield
        finally:
            namespace.update(old)
