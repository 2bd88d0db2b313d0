"""Choosing the test rows of a source, for a new model or for one that has been trained."""

import numpy as np

from bulwarq.data.hashes import HashedRows
from bulwarq.data.labels import Labels
from bulwarq.data.samples import Mask, Samples
from bulwarq.data.schema import Split
from bulwarq.data.splits import held_out, new_split, seen_rows, whole_split
from bulwarq.errors import InputError
from bulwarq.output.text import counted


def held_out_rows(
    samples: Samples, labels: Labels, earlier: tuple[Split, ...], seed: int, stratify: bool, name: str
) -> tuple[Mask, tuple[Split, ...], str]:
    """Return the test rows, every split that the model will then have seen, and a note."""
    if (own := samples.own_test) is not None:
        test = unseen_rows(samples, labels, earlier, name)[0] if earlier else own
        rows = HashedRows.of(samples.take(~test), labels.codes[~test])
        new = [whole_split(rows, len(labels.names))]
        note = f"Used the source's own {test.sum():,} test rows."
    else:
        rows = HashedRows.of(samples, labels.codes)
        seen, known = seen_rows(rows, earlier, name)
        new = [] if known else [new_split(rows, len(labels.names), seed, stratify)]
        test = ~seen if known else ~seen & held_out(rows, new[0])
        part = "each class" if stratify else "all rows, whatever their labels"
        how = "as when the model was first trained" if known else f"a fifth of {part}, with seed {seed}"
        less = ", less any that the model was trained on" if seen.any() and not known else ""
        note = f"Held out {test.sum():,} of {len(test):,} rows for testing: {how}{less}."
        if new and new[0].grouped:
            note += " Identical rows were kept on one side."
    if not test.any() or test.all():
        raise InputError(
            f"{counted(len(test), 'row')} cannot be split. Give two or more "
            f"{'new ' if earlier else ''}rows of each class."
        )
    return test, tuple(dict.fromkeys([*earlier, *new])), note


def unseen_rows(samples: Samples, labels: Labels, splits: tuple[Split, ...], name: str) -> tuple[Mask, str]:
    """Return the rows to score, among those of the source's test part if it has one, and a note."""
    test = np.ones(len(labels.codes), bool)
    if (own := samples.own_test) is not None:
        test, name = own.copy(), f"The test part of {name}"
        splits = tuple(split for split in splits if any(split.cuts))  # the others were training parts
    seen, known = seen_rows(HashedRows.of(samples.take(test), labels.codes[test]), splits, name)
    test[test] = ~seen
    if known:
        return test, f"{name} is the training data, so only its {test.sum():,} held-out rows are scored."
    if seen.any():
        return test, (
            f"{name} shares rows with the training data, so only the {test.sum():,} of its {len(seen):,} "
            "that match no training row are scored."
        )
    return test, f"{name} is scored whole: {counted(len(seen), 'row')}."
