"""Reading a table as a trained model expects it."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np

from bulwarq.data.labels import NONE
from bulwarq.data.names import Key, Lookup, listed
from bulwarq.data.options import ReadOptions
from bulwarq.data.samples import Samples
from bulwarq.data.schema import Schema
from bulwarq.data.tables.cells import Cells
from bulwarq.data.tables.label_column import find_label, read_labels
from bulwarq.data.tables.table import Chunk, Table, free_text, unnamed
from bulwarq.errors import InputError, option
from bulwarq.output.text import counted


def labelled(table: Table, schema: Schema, options: ReadOptions) -> Samples:
    """Return the model's columns and the labels, for the whole table."""
    chunk = table.whole()
    target = table.place(options.label)
    if (found := _by_name(table, schema, options.ignore)) is None:
        if target is None and schema.label is None:
            target = find_label(table, chunk, table.without(options.ignore))
        found, target = _by_position(table, schema, table.without(options.ignore), target, needs_label=True)
    elif target is None:
        target = _finder(table)(schema.label) if schema.label else None
    if target is None:
        target = find_label(table, chunk, [place for place in range(len(table.header)) if place not in found])
    _note_unused(table, schema, {*found, target})
    labels = read_labels(Cells(table, chunk, target, schema.class_names), for_training=False)
    samples = _samples(table, chunk, schema, found)
    if not schema.columns and (gaps := ~np.isfinite(samples.x)).any():
        index = gaps.any(0).argmax()
        problem = "is empty or infinite, and this model was not trained with a rule to fill it"
        Cells(table, chunk, found[index]).refuse(gaps[:, index], problem)
    del chunk
    free_text()
    return replace(samples, labels=labels, notes=tuple(table.notes))


def unlabelled(table: Table, schema: Schema, options: ReadOptions) -> Iterator[Samples]:
    """Yield the model's columns, a chunk at a time."""
    if (found := _by_name(table, schema, options.ignore)) is None:
        kept, target = table.without(options.ignore), table.place(options.label)
        found, _ = _by_position(table, schema, kept, target, needs_label=False)
    _note_unused(table, schema, set(found))
    return (_samples(table, chunk, schema, found) for chunk in table.chunks if len(chunk.lines))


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


def _by_name(table: Table, schema: Schema, ignore: Sequence[Key]) -> list[int] | None:
    """Return where the model's columns are, or None if the table or the model has no names for them."""
    if not table.named:
        return None
    names, find = _wanted(schema), _finder(table)
    found = [place for name in names if (place := find(name)) is not None]
    if len(set(found)) == len(names):
        if clash := [str(key) for key in ignore if find(str(key)) in found]:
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
        f"Give the file a header, or name the others with {option('label')} and {option('ignore')}."
    )


def _note_unused(table: Table, schema: Schema, used: Collection[int]) -> None:
    known = Lookup(schema.header)
    if new := [name for place, name in enumerate(table.header) if place not in used and known(name) is None]:
        table.notes.append(f"The model does not read {listed(new)}.")


def _samples(table: Table, chunk: Chunk, schema: Schema, found: Sequence[int]) -> Samples:
    names, levels = _wanted(schema), {}
    x = np.empty((len(found), len(chunk.lines)), np.float32)
    for index, place in enumerate(found):
        categories = schema.columns[index].categories if schema.columns else ()
        cells = Cells(table, chunk, place, categories)
        if categories:
            codes, levels[names[index]] = cells.levels()
            x[index] = np.where(codes == NONE, np.nan, codes)
        else:
            with np.errstate(over="ignore"):  # a number too large for float32 counts as infinite
                x[index] = cells.numbers()
    return Samples(x.T, names=names, levels=levels, header=table.header)
