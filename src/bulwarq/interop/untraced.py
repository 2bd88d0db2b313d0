"""A model that cannot be traced, and so runs as its author wrote it."""

from typing import Any

from torch import nn

from bulwarq.errors import UnsupportedError


def untraced(source: Any, data: Any, reason: str, *, weights: Any, threshold: float | None) -> nn.Module:
    """Return a module that attacks can take. `reason` says why the import failed."""
    if not isinstance(source, nn.Module) or threshold is not None:
        raise UnsupportedError(reason)
    return source
