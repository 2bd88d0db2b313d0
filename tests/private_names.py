"""Finding the names that a source file takes from a library, without importing that file."""

import ast
from importlib.util import find_spec
from pathlib import Path

SOURCE = Path(find_spec("bulwarq").origin).parent


def names_used(path, library):
    """The dotted names of `library` that the file imports or spells out."""
    nodes = list(ast.walk(ast.parse(path.read_text("utf-8"))))
    imported = {
        alias.asname or alias.name: f"{node.module}.{alias.name}"
        if isinstance(node, ast.ImportFrom)
        else alias.name
        for node in nodes
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    }
    spelled = [ast.unparse(node).split(".") for node in nodes if isinstance(node, ast.Attribute)]
    dotted = {
        ".".join([imported.get(first, first), *rest])
        for first, *rest in spelled
        if all(map(str.isidentifier, rest))
    }
    return sorted(name for name in {*imported.values(), *dotted} if name.startswith(f"{library}."))


def is_private(name):
    return any(part.startswith("_") and not part.endswith("__") for part in name.split("."))
