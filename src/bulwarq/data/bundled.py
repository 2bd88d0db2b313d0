"""Data sets that need no download.

scikit-learn's files are read where they lie, since importing it takes longer than training on them does.
"""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from bulwarq.data.labels import Labels
from bulwarq.data.samples import Samples
from bulwarq.data.symbols import symbols

_IRIS = tuple(f"{part} {size} (cm)" for part in ("sepal", "petal") for size in ("length", "width"))
_WINE = (
    *("alcohol", "malic_acid", "ash", "alcalinity_of_ash", "magnesium", "total_phenols", "flavanoids"),
    *("nonflavanoid_phenols", "proanthocyanins", "color_intensity", "hue", "od280/od315_of_diluted_wines"),
    "proline",
)
_NUCLEI = (
    *("radius", "texture", "perimeter", "area", "smoothness", "compactness", "concavity", "concave points"),
    *("symmetry", "fractal dimension"),
)
_CANCER = tuple(form.format(name) for form in ("mean {}", "{} error", "worst {}") for name in _NUCLEI)


def _path(file: str) -> Path:
    package = find_spec("sklearn")
    assert package
    assert package.origin
    return Path(package.origin).parent / "datasets" / "data" / file


def _digits() -> Samples:
    rows = np.loadtxt(_path("digits.csv.gz"), delimiter=",")
    return Samples(rows[:, :-1].reshape(-1, 8, 8) / 16, Labels.of(rows[:, -1].astype(int), "digits"))


def _table(file: str, names: tuple[str, ...]) -> Samples:
    """Read a file whose first line holds two counts and then the names of the classes."""
    first, *lines = _path(file).read_text("utf-8").splitlines()
    rows = np.loadtxt(lines, delimiter=",")
    labels = Labels.of(rows[:, -1].astype(int), file).named(first.split(",")[2:])
    return Samples(rows[:, :-1].copy(), labels, names=names, header=names)


BUNDLED: dict[str, Callable[[], Samples]] = {
    "symbols": symbols,
    "digits": _digits,
    "iris": partial(_table, "iris.csv", _IRIS),
    "wine": partial(_table, "wine_data.csv", _WINE),
    "breast-cancer": partial(_table, "breast_cancer.csv", _CANCER),
}
