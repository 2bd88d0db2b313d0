"""Choosing which of a new table's columns to train on, and as what."""

import re

import numpy as np
from numpy.typing import NDArray

from bulwarq.data.labels import NONE, Labels
from bulwarq.data.limits import MAX_CATEGORIES
from bulwarq.data.names import Key, Keys, folded, listed, places, quoted
from bulwarq.data.samples import Mask, Samples
from bulwarq.data.tables.cells import Cells
from bulwarq.data.tables.label_column import find_label, read_labels
from bulwarq.data.tables.table import Table, unnamed
from bulwarq.errors import InputError, LimitError

_ID_NAMES = re.compile(r"(.* )?(uu)?id|index( level \d+)?|idx|unnamed: \d+|#|n[or]\.?|row( (no\.?|number))?")
_QUANTITY = r"^[-+(<>~$€£¥ ]*[0-9][0-9.,' ]*[^0-9]{0,8}$"  # such as 12 kg, $3 or <0.5
_FEW = 20  # values, up to which a column can pass for categories
_COPY = 0.98  # the share of rows past which a column is taken to follow from the label


def select(table: Table, label: Key | None, ignore: Keys) -> Samples:
    """Read the whole table. Every column that is left out gets a note."""
    ignored = set(places(ignore, table.header, "column"))
    kept = [place for place in range(len(table.header)) if place not in ignored]
    given = None if label is None else places([label], table.header, "column")[0]
    if given in ignored:
        raise InputError(f"Column {label!r} is both the label and ignored. Choose one.")
    if ignored:
        table.notes.append(f"Ignored {listed([table.header[place] for place in sorted(ignored)])}.")
    chunk = table.whole()
    target = find_label(table, chunk, kept) if given is None else given
    labels = read_labels(Cells(table, chunk, target), for_training=True)
    kept.remove(target)
    x, names, levels = np.empty((len(kept), len(chunk.lines)), np.float32), list[str](), {}
    for cells in (Cells(table, chunk, place) for place in kept):
        if column := _feature(cells, labels):
            x[len(names)], categories = column
            names.append(cells.name)
            if categories:
                levels[cells.name] = categories
    if not names:
        raise InputError(
            " ".join([f"{table.name} has no column to train on besides its label.", *table.notes])
        )
    if levels:
        table.notes.append(f"Read {listed(list(levels))} as categories, which attacks leave fixed.")
    return Samples(
        x[: len(names)].T,
        labels,
        notes=tuple(table.notes),
        names=tuple(names),
        levels=levels,
        header=table.header,
        label=table.header[target],
    )


def _feature(cells: Cells, labels: Labels) -> tuple[NDArray[np.float64], tuple[str, ...]] | None:
    """Return a column's values and its categories, or None if it must not be trained on."""
    notes, name = cells.table.notes, quoted(cells.name)
    categories: tuple[str, ...] = ()
    if _holds_numbers(cells):
        values = cells.numbers()
    elif cells.mostly_distinct(_FEW):
        notes.append(f"Left out {name}: its text differs in most rows, so it names rows and not categories.")
        return None
    elif cells.n_distinct > MAX_CATEGORIES:
        raise LimitError(
            f"Column {name} has {cells.n_distinct:,} categories, and the limit is {MAX_CATEGORIES:,}. "
            "Group them, or pass the column to --ignore."
        )
    else:
        codes, categories = cells.levels(notes)
        values = np.where(codes == NONE, np.nan, codes)
    filled = ~np.isnan(values)
    present = values if filled.all() else values[filled]
    likeness, one_to_one = _likeness(values, labels.codes, filled & (labels.codes != NONE))
    whole = not categories and (np.floor(present) == present).all()
    serial = whole and _looks_serial(present, cells.name)
    if not filled.any():
        reason = "it is empty"
    elif likeness > _COPY and one_to_one:
        reason = "it is the label under other names" + (
            f", in {likeness:.1%} of rows" if likeness < 1 else ""
        )
    elif whole and _numbers_rows(present, cells.name):
        reason = "it only numbers the rows"
    elif serial and cells.name == unnamed(cells.place):
        reason = "it looks like an identifier. To train on it, give it a name in a header"
    else:
        if serial:
            notes.append(
                f"{name} looks like an identifier, but is trained on. If it is one, pass it to --ignore."
            )
        if likeness > _COPY:
            notes.append(
                f"{name} follows from the label in {likeness:.1%} of rows, but is trained on. "
                "If it gives the answer away, pass it to --ignore."
            )
        return values, categories
    notes.append(f"Left out {name}: {reason}.")
    return None


def _holds_numbers(cells: Cells) -> bool:
    """A few stray cells among numbers are mistakes. Words that recur, as in 2, 4 and "more", are not."""
    values, unread = cells.parsed
    if not unread.any():
        return True
    n_numbers, n_text = np.count_nonzero(~np.isnan(values)), unread.sum()
    if cells.n_distinct > _FEW:
        return bool(2 * (n_numbers + (unread & cells.matching(_QUANTITY)).sum()) > n_numbers + n_text)
    uses = np.bincount(cells.levels()[0][unread])
    return bool(n_numbers > n_text and (10 * n_text < n_numbers or uses[uses > 0].min() < 2))


def _likeness(values: NDArray[np.float64], codes: NDArray[np.int64], rows: Mask) -> tuple[float, bool]:
    """Return the share of rows that have their class's usual value, and whether no classes share one.

    The share is 0 for a column with many values, or with the same usual value in every class.
    """
    if not rows.all():
        values, codes = values[rows], codes[rows]
    distinct, n_classes = np.unique(values), codes.max(initial=0) + 1
    if not 1 < len(distinct) <= 2 * n_classes or len(distinct) == len(values):
        return 0, False
    counts = np.zeros((n_classes, len(distinct)), np.int64)
    np.add.at(counts, (codes, distinct.searchsorted(values)), 1)
    usual = counts[counts.any(1)].argmax(1)
    return (counts.max(1).sum() / len(values) if len(set(usual)) > 1 else 0), len(set(usual)) == len(usual)


def _numbers_rows(values: NDArray[np.float64], name: str) -> bool:
    """Whether whole numbers never repeat and leave few gaps, or mostly differ and are named as an ID."""
    if len(values) < 5:
        return False
    distinct = np.unique(values)
    gapless = len(distinct) == len(values) and np.ptp(distinct) < 1.1 * len(values)
    return bool(gapless or (_is_id_name(name) and len(distinct) > 0.5 * len(values)))


def _looks_serial(values: NDArray[np.float64], name: str) -> bool:
    """Whether whole numbers seldom repeat and mostly rise. A file sorted by a measurement does that too."""
    if len(values) < 10:
        return False
    steps = np.diff(values)
    steady = max((steps >= 0).mean(), (steps <= 0).mean()) > 0.75
    return bool(_is_id_name(name) or (steady and len(np.unique(values)) > 0.8 * len(values)))


def _is_id_name(name: str) -> bool:
    return bool(_ID_NAMES.fullmatch(folded(re.sub("(?<=[a-z])(?=[A-Z])|-", " ", name))))
