"""Reading a table as a trained model expects it."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np

from bulwarq.data.labels import NONE
from bulwarq.data.names import Key, Keys, Lookup, as_keys, listed, places
from bulwarq.data.samples import Samples
from bulwarq.data.schema import Schema
from bulwarq.data.tables.cells import Cells
from bulwarq.data.tables.label_column import find_label, read_labels
from bulwarq.data.tables.table import Chunk, Table, unnamed
from bulwarq.errors import InputError
from bulwarq.text import counted


def labelled(table: Table, schema: Schema, label: Key | None, ignore: Keys) -> Samples:
    """Return the model's columns and the labels, for the whole table."""
    chunk = table.whole()
    target = None if label is None else places([label], table.header, "column")[0]
    if (found := _by_name(table, schema, ignore)) is None:
        if target is None and schema.label is None:
            target = find_label(table, chunk, _without(table, ignore))
        found, target = _by_position(table, schema, _without(table, ignore), target, needs_label=True)
    elif target is None:
        target = _finder(table)(schema.label) if schema.label else None
    if target is None:
        target = find_label(table, chunk, [place for place in _without(table, ()) if place not in found])
    _note_unused(table, schema, {*found, target})
    labels = read_labels(Cells(table, chunk, target), for_training=False)
    return replace(_samples(table, chunk, schema, found), labels=labels, notes=tuple(table.notes))


def unlabelled(table: Table, schema: Schema, label: Key | None, ignore: Keys) -> Iterator[Samples]:
    """Yield the model's columns, a chunk at a time."""
    if (found := _by_name(table, schema, ignore)) is None:
        target = None if label is None else places([label], table.header, "column")[0]
        found, _ = _by_position(table, schema, _without(table, ignore), target, needs_label=False)
    _note_unused(table, schema, set(found))
    for chunk in table.chunks:
        yield _samples(table, chunk, schema, found)


def _wanted(schema: Schema) -> tuple[str, ...]:
    return schema.column_names or tuple(map(unnamed, range(schema.n_features)))


def _finder(table: Table) -> Callable[[str], int | None]:
    """Find a column by name. What we call "column 3", pandas saves as "3"."""
    lookup = Lookup(table.header)

    def find(name: str) -> int | None:
        numbered = lookup(name.removeprefix("column ")) if _is_unnamed(name) else None
        return lookup(name) if numbered is None else numbered

    return find


def _is_unnamed(name: str) -> bool:
    return bool(re.fullmatch(r"column \d+", name))


def _by_name(table: Table, schema: Schema, ignore: Keys) -> list[int] | None:
    """Return where the model's columns are, or None if the table or the model has no names for them."""
    if not table.named:
        return None
    names, find = _wanted(schema), _finder(table)
    found = [place for name in names if (place := find(name)) is not None]
    if len(set(found)) == len(names):
        if clash := [str(key) for key in as_keys(ignore) if find(str(key)) in found]:
            raise InputError(f"The model reads {listed(clash)}, so it cannot be ignored. Train without it.")
        return found
    if all(map(_is_unnamed, names)) or all(map(str.isdecimal, table.header)):
        return None
    raise InputError(
        f"{table.name} lacks {listed([name for name in names if find(name) is None] or names)}, which the "
        f"model reads. Its columns are {listed(table.header, 30)}. Add or rename them."
    )


def _by_position(
    table: Table, schema: Schema, kept: list[int], target: int | None, *, needs_label: bool
) -> tuple[list[int], int | None]:
    """Take the columns to be the training file's, with or without its label and its unused ones."""
    names, kept = _wanted(schema), [place for place in kept if place != target]
    used = {*names, schema.label}
    full = [list(schema.header), [name for name in schema.header if name in used]]
    bare = [[name for name in schema.header if name != schema.label], list(names)]
    layouts = bare if target is not None else full if needs_label else [full[0], *bare, full[1]]
    for layout in layouts:
        if len(layout) == len(kept) and set(layout) >= set(names):
            where = dict(zip(layout, kept, strict=True))
            absent = [name for name in schema.header if name not in layout]
            table.notes.append(
                f"Matched columns by position, as in the training data but without {listed(absent)}."
                if absent
                else "Matched columns by position, as in the training data."
            )
            return [where[name] for name in names], where.get(schema.label or "", target)
    raise InputError(
        f"{table.name} has {counted(len(kept), 'column')} to match by position, but the model reads "
        f"{len(names)}{', and needs a label' if needs_label and target is None else ''}. "
        "Give the file a header, or name the others with --label and --ignore."
    )


def _without(table: Table, ignore: Keys) -> list[int]:
    ignored = set(places(ignore, table.header, "column"))
    return [place for place in range(len(table.header)) if place not in ignored]


def _note_unused(table: Table, schema: Schema, used: Collection[int]) -> None:
    known = Lookup(schema.header)
    if new := [name for place, name in enumerate(table.header) if place not in used and known(name) is None]:
        table.notes.append(f"The model does not read {listed(new)}.")


def _samples(table: Table, chunk: Chunk, schema: Schema, found: Sequence[int]) -> Samples:
    names, levels = _wanted(schema), {}
    x = np.empty((len(found), len(chunk.lines)), np.float32)
    for index, place in enumerate(found):
        cells = Cells(table, chunk, place)
        if schema.columns and schema.columns[index].categories:
            codes, levels[names[index]] = cells.levels()
            x[index] = np.where(codes == NONE, np.nan, codes)
        else:
            x[index] = cells.numbers()
        if not schema.columns:
            cells.refuse(
                np.isnan(x[index]), "is empty, and this model was not trained with a rule to fill it"
            )
    return Samples(x.T, names=names, levels=levels, header=table.header)
