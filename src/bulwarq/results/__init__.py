"""Frozen, typed, serialisable records of what was measured. The terminal, JSON and HTML only present them.

Each kind has a module of its own; import from there.
"""

from collections.abc import Callable
from typing import Any

as_html: Callable[[Any], str]  # how a notebook shows a result; the top package supplies it
