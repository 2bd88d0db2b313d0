"""Data sets that need no download."""

import io
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from bulwarq.data.labels import Labels
from bulwarq.data.samples import Samples
from bulwarq.data.symbols import symbols
from bulwarq.errors import FileError
from bulwarq.output.files import cache_folder, write_atomically

_KEYS = "data", "images", "target", "feature_names", "target_names"


def _from_sklearn(name: str) -> Samples:
    arrays = _cached_arrays(name)
    labels = Labels.of(arrays["target"], name)
    if name == "digits":
        return Samples(arrays["images"] / 16, labels)
    names = tuple(arrays["feature_names"].tolist())
    return Samples(arrays["data"], labels.named(arrays["target_names"].tolist()), names=names, header=names)


def _cached_arrays(name: str) -> dict[str, Any]:
    """Keep a copy in the cache, since importing scikit-learn takes longer than training on its data."""
    path = cache_folder() / "scikit-learn" / f"{name}.npz"
    with suppress(Exception):  # missing or damaged, for which NumPy and zipfile each have errors
        return dict(np.load(path))
    from sklearn import datasets

    bunch, file = getattr(datasets, f"load_{name}")(), io.BytesIO()
    arrays: dict[str, Any] = {key: np.asarray(bunch[key]) for key in _KEYS if key in bunch}
    np.savez(file, **arrays)
    with suppress(FileError):
        write_atomically(path, file.getvalue())
    return arrays


BUNDLED: dict[str, Callable[[], Samples]] = {"symbols": symbols} | {
    name.replace("_", "-"): partial(_from_sklearn, name)
    for name in ("digits", "iris", "wine", "breast_cancer")
}
