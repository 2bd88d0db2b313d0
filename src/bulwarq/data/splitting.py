"""A seeded, stratified split that a model can find again, though it stores no row.

Each row draws a number from its values and the seed, and is held out if that lies below the cut of its
class. The whole file is known again by its fingerprint, a part of it by the marks that its training rows
left, and an altered copy by the outline of its features.

The marks are a Bloom filter with one hash, kept half full on purpose: a row that was never seen hits a
mark every other time, so they betray a set of training rows but cannot be searched for the rows.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from bulwarq.data.hashing import HashedRows, Words
from bulwarq.data.samples import Mask
from bulwarq.data.schema import Split
from bulwarq.errors import InputError

_TEST_SHARE = 0.2
_SAME = 32  # differing bits of a fingerprint; unrelated files have 64 +- 5.7
_MOST_MARKS = 2**14  # in a larger file, the rows whose places lie past these leave none
_FALSE_ALARMS = 1e-4  # the chance of taking fresh rows for training rows
_OUTLINED = 16  # features


def new_split(rows: HashedRows, n_classes: int, seed: int, stratified: bool = True) -> Split:
    """Hold out a fifth of each class and a row of any class that has two, or else a fifth of all rows."""
    if not stratified:
        return recorded_split(rows, seed, [_cut(rows.draws(seed, stratified))] * n_classes, stratified)
    draws = rows.draws(seed)
    return recorded_split(rows, seed, [_cut(draws[rows.y == label]) for label in range(n_classes)])


def _cut(draws: NDArray[np.float64]) -> float:
    n_held = max(1, round(_TEST_SHARE * len(draws)))
    return float(np.sort(draws)[n_held - 1 : n_held + 1].mean()) if len(draws) > 1 else 0.0


def recorded_split(rows: HashedRows, seed: int, cuts: Sequence[float], stratified: bool = True) -> Split:
    """Describe training on the rows that draw their class's cut or more."""
    n_rows, trained = len(rows.y), rows.draws(seed, stratified) >= np.array(cuts)[rows.y]
    places, marks = _places(rows.hashes[trained], n_rows), np.zeros(min(_n_places(n_rows), _MOST_MARKS), bool)
    marks[places[places < len(marks)]] = True
    return Split(
        fingerprint=f"{rows.fingerprint():032x}",
        seed=seed,
        cuts=tuple(cuts),
        stratified=stratified,
        n_rows=n_rows,
        marks=np.packbits(marks).tobytes().hex(),
        repeats=1 - np.count_nonzero(np.unique(rows.hashes, return_counts=True)[1] == 1) / n_rows,
        outline=tuple(map(tuple, _outline(rows).tolist())),
    )


def seen_rows(rows: HashedRows, splits: Sequence[Split], name: str) -> tuple[Mask, bool]:
    """Return the rows that may have been trained on, and whether all are one of the training files."""
    seen, known = np.zeros(len(rows.y), bool), False
    fingerprint = rows.fingerprint() if splits else 0
    for split in splits:
        same = (int(split.fingerprint, 16) ^ fingerprint).bit_count() <= _SAME
        if _is_altered_copy(rows, split, same):
            raise InputError(
                f"{name} seems to be the model's training data with other digits, units or categories, so "
                "its held-out rows cannot be found. Give it as it was in training, or give new rows."
            )
        above = rows.draws(split.seed, split.stratified) >= np.array(split.cuts)[rows.y]
        if same:
            seen, known = seen | above, True
        else:
            seen[above] |= _marked(rows.hashes[above], split)
    return seen, known


def _marked(hashes: Words, split: Split) -> Mask:
    """Return the rows that no mark clears, if more hit a mark than chance explains. Else return none."""
    from scipy.special import bdtrc

    marks = np.unpackbits(np.frombuffer(bytes.fromhex(split.marks), np.uint8)).astype(bool)
    places = _places(np.unique(hashes), split.n_rows)
    if len(hits := marks[places[places < len(marks)]]):
        repeats = min(1, split.repeats + 4 * np.sqrt(split.repeats / max(split.n_rows, 1)))  # at the most
        chance = 1 - (1 - marks.mean()) * (1 - repeats)
        if bdtrc(hits.sum() - 1, len(hits), chance) < _FALSE_ALARMS:
            return np.append(marks, True).take(_places(hashes, split.n_rows), mode="clip")
    return np.zeros(len(hashes), bool)


def _n_places(n_rows: int) -> int:
    return 8 * (n_rows // 7 + 1)  # whole bytes, of which four fifths of the rows mark half


def _places(hashes: Words, n_rows: int) -> NDArray[np.int64]:
    return (hashes % np.uint64(_n_places(n_rows))).astype(np.int64)


def _outline(rows: HashedRows) -> NDArray[np.float64]:
    """Return the mean, the mean absolute deviation and the mean written length of some features."""
    outline, n_features = [], rows.x.shape[1]
    for feature in range(min(n_features, _OUTLINED)):
        values = np.sort(np.nan_to_num(rows.x[:, max(feature, feature * n_features // _OUTLINED)]))
        length = np.char.str_len(values[:: len(values) // 500 + 1].astype(str)).mean()
        mean = values.mean(dtype=float)
        outline.append([mean, np.abs(values - mean).mean(dtype=float), length])
    return np.array(outline)


def _is_altered_copy(rows: HashedRows, split: Split, same_fingerprint: bool) -> bool:
    """Whether as many rows agree with the training file far better than a second sample would."""
    if len(rows.y) != split.n_rows or len(outline := _outline(rows)) != len(split.outline):
        return False
    changes, varying = np.abs(outline - split.outline), outline[:, 1] > 0
    errors = changes[varying, :2].max(1) / outline[varying, 1] * np.sqrt(split.n_rows)  # near 2 by chance
    if not len(errors):
        return False
    if changes[:, 2].max() > 0.7:  # a feature gained or lost a digit
        return bool(np.median(errors) < 0.3)
    return not same_fingerprint and bool(np.median(errors) < 1e-4)
