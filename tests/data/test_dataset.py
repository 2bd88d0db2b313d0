import subprocess
import sys

import numpy as np
import pytest
import torch
from sklearn import datasets
from sklearn.linear_model import LogisticRegression

import bulwarq as bq
from bulwarq.errors import FileError, InputError
from tests.data.samples import assert_same_rows, notes, row_set

X, Y = np.linspace(0, 1, 12).reshape(6, 2), np.array([0, 1] * 3)


def test_arrays_keep_their_values_and_give_ranges():
    data = bq.Dataset.from_arrays(X, Y, 2 * X, Y, feature_names=["a", "b"], fixed="b")
    assert data.x_test.max() == 2
    assert [side.tolist() for side in data.ranges] == [pytest.approx(X[0]), pytest.approx(X[-1])]
    assert (data.bounds, data.class_names, data.schema.fixed_features) == (None, ("0", "1"), (1,))


def test_bounds_spread_over_channels_and_allow_float32_rounding():
    x = np.full((6, 3, 2, 2), 0.1)
    data = bq.Dataset.from_arrays(x, Y, x, Y, bounds=(0.1, np.array([0.1, 2, 3]).reshape(3, 1, 1)))
    assert data.bounds == (0.1, (0.1,) * 4 + (2,) * 4 + (3,) * 4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x_train": 3 * X, "bounds": (0, 1)}, r"Feature 0 of row 2 of x_train is 1.09.*\[0, 1\]"),
        ({"x_test": X - 1, "bounds": (0, 1)}, "row 0 of x_test is -1"),
        ({"bounds": (1, 0)}, "outside the bounds"),
        ({"bounds": (0, np.nan)}, "outside the bounds"),
        ({"bounds": 1}, "must be a pair"),
        ({"bounds": (0, [1, 1, 1])}, "must be a pair"),
        ({"y_train": 0 * Y}, "two classes or more"),
        ({"y_train": 10**12 * Y}, "from 0 to 999"),
        ({"y_train": Y + 1}, "no row of class 0"),
        ({"y_train": Y - 1}, "is -1 in row 0"),
        ({"y_train": Y / 2}, "is 0.5 in row 1"),
        ({"y_test": 2 * Y}, "y_test is 2 in row 1"),
        ({"y_test": Y[:5]}, "one label for each of 6 rows"),
        ({"x_test": X[:0], "y_test": Y[:0]}, "x_test has shape"),
        ({"x_test": X[:, :1]}, "one shape"),
        ({"x_train": X * 1j}, "a state has norm 1"),
        ({"x_train": X * 1e300}, "NaN or infinite"),
        ({"class_names": ["a", "a"]}, "Two classes are named 'a'"),
        ({"feature_names": ["a"]}, "each of 2 features"),
        ({"fixed": [2]}, "no feature 2"),
    ],
)
def test_wrong_arrays_are_refused(change, message):
    with pytest.raises(InputError, match=message):
        bq.Dataset.from_arrays(**{"x_train": X, "y_train": Y, "x_test": X, "y_test": Y} | change)


@pytest.mark.parametrize(
    ("name", "divisor"), [("iris", 1), ("wine", 1), ("breast-cancer", 1), ("digits", 16)]
)
def test_bundled_data_is_all_of_scikit_learns(name, divisor):
    data, bunch = bq.load_data(name), getattr(datasets, f"load_{name.replace('-', '_')}")()
    loaded = row_set(torch.cat([data.x_train, data.x_test]), torch.cat([data.y_train, data.y_test]))
    assert loaded == row_set(torch.tensor(bunch.data / divisor).float(), torch.tensor(bunch.target))
    assert data.class_names == tuple(map(str, bunch.target_names))
    assert name == "digits" or data.schema.feature_names == tuple(map(str, bunch.feature_names))
    assert data.y_test.bincount().tolist() == (np.bincount(bunch.target) / 5).round().tolist()


def test_symbols_are_repeatable_learnable_and_called_generated():
    data = bq.load_data("symbols")
    assert_same_rows(data, bq.load_data("symbols"))
    assert (data.x_train.shape, data.x_test.shape, data.bounds) == ((1000, 16, 16), (200, 16, 16), (0, 1))
    assert "generated" in notes(data)
    probe = LogisticRegression(max_iter=300).fit(data.x_train.flatten(1), data.y_train)
    assert probe.score(data.x_test.flatten(1), data.y_test) > 0.95


@pytest.mark.parametrize("classes", [["virginica", "Setosa"], [2, 0], ["2", "0"], np.array([2, 0])])
def test_classes_are_picked_in_the_order_given(classes):
    data = bq.load_data("iris", classes=classes)
    assert data.class_names == ("virginica", "setosa")
    assert (data.x_train[:, 2] < 2.5).long().tolist() == data.y_train.tolist()
    assert "100 of 150" in notes(data)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": [0, 3]}, "no class 3"),
        ({"classes": [0]}, "two or more"),
        ({"classes": [0, "setosa"]}, "each once"),
        ({"seed": -1}, "seed is -1"),
        ({"label": "species"}, "has its own labels"),
        ({"image_size": 8}, "resizes images"),
        ({"decimal": ";"}, "decimal is ';'"),
    ],
)
def test_wrong_options_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        bq.load_data("iris", **options)


def test_a_users_file_wins_over_a_name_and_an_empty_folder_does_not(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "iris").mkdir()
    assert len(bq.load_data("iris").x_test) == 30
    np.savez(tmp_path / "iris" / "mine.npz", x=X, y=Y)
    assert len(bq.load_data("iris").x_test) == 2
    with pytest.raises(FileError, match=r"no file or folder irs.*iris"):
        bq.load_data("irs")


def test_importing_loads_no_reader_library():
    heavy = "{'sklearn', 'pandas', 'pyarrow', 'h5py', 'PIL', 'pooch', 'openpyxl'}"
    subprocess.run(
        [sys.executable, "-c", f"import sys, bulwarq.data; assert not {heavy} & set(sys.modules)"], check=True
    )


@pytest.mark.parametrize(("low", "high"), [(-1, 1), (-1.0, 1.0), ("ham", "spam")])
def test_labels_may_be_signs_or_words(low, high):
    x = np.eye(3)
    data = bq.Dataset.from_arrays(x, [high, low, high], x[:2], np.array([high, high]))
    assert (data.y_train.tolist(), data.y_test.tolist()) == ([1, 0, 1], [1, 1])
    assert data.class_names == tuple(str(label).removesuffix(".0") for label in (low, high))
