"""Checking what callers pass. The command line uses this module at start-up, so it imports no library."""

import os
from pathlib import Path
from typing import Any

from bulwarq.errors import InputError


def given(**values: Any) -> dict[str, Any]:
    """Keep the arguments that are not None, so that defaults stand for the rest."""
    return {name: value for name, value in values.items() if value is not None}


def as_path(value: object, name: str = "path") -> Path:
    """Refuse anything that cannot name a file."""
    if not isinstance(value, str | os.PathLike) or "\0" in str(value):
        raise InputError(f"{name} is {value!r:.60}, but must be a path, given as text or as a pathlib.Path.")
    return Path(value)
