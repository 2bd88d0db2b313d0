"""Data sets that need no download."""

from collections.abc import Callable
from functools import partial

from bulwarq.data.labels import Labels
from bulwarq.data.samples import Samples
from bulwarq.data.symbols import symbols


def _from_sklearn(name: str) -> Samples:
    from sklearn import datasets

    bunch = getattr(datasets, f"load_{name}")()
    labels = Labels.of(bunch.target, name)
    if name == "digits":
        return Samples(bunch.images / 16, labels)
    names = tuple(map(str, bunch.feature_names))
    return Samples(bunch.data, labels.named(bunch.target_names.tolist()), names=names, header=names)


BUNDLED: dict[str, Callable[[], Samples]] = {"symbols": symbols} | {
    name.replace("_", "-"): partial(_from_sklearn, name)
    for name in ("digits", "iris", "wine", "breast_cancer")
}
