import gzip

import h5py
import numpy as np
import pytest
import torch

import bulwarq as bq
from bulwarq.data import load_audit_data, read_inputs
from bulwarq.errors import FileError, InputError
from tests.data.samples import assert_same_rows, idx, notes, pictures

X, Y = pictures(30)
PARTS = (X[:21], Y[:21], X[21:], Y[21:])
EXPECTED = bq.Dataset.from_arrays(X[:21] / 255, Y[:21], X[21:] / 255, Y[21:])


@pytest.mark.parametrize(
    "names",
    [
        "x_train y_train x_test y_test",
        "img_train labels_train img_test labels_test",
        "trainImages trainLabels valImages valLabels",
        "Xtrain ytrain Xtest ytest",
        "train/data train/target test/data test/target",
    ],
)
def test_parts_are_found_by_name_in_npz_and_hdf5(tmp_path, names):
    arrays = dict(zip(names.split(), PARTS, strict=True))
    np.savez_compressed(tmp_path / "a.npz", **arrays)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update(arrays)
    for name in ("a.npz", "a.h5"):
        assert_same_rows(data := bq.load_data(tmp_path / name), EXPECTED)
        assert data.bounds == (0, 1)


def test_a_folder_of_idx_files_as_torchvision_leaves_it(saved, tmp_path):
    names = [f"{part}-{role}-ubyte" for part in ("train", "t10k") for role in ("images-idx3", "labels-idx1")]
    for name, array in zip(names, PARTS, strict=True):
        saved(gzip.compress(idx(array)), f"raw/{name}.gz")
        saved(idx(array), f"raw/{name}")
    assert_same_rows(bq.load_data(tmp_path), EXPECTED)
    assert len(bq.load_data(tmp_path / "raw" / names[0]).x_train) == 18


def test_colour_goes_channels_first_and_grey_loses_its_channel():
    colour = pictures(21, (5, 6, 3))[0]
    data = bq.load_data((colour, Y[:21], colour, Y[:21]))
    assert torch.equal(data.x_test, torch.tensor(colour).permute(0, 3, 1, 2) / 255)
    assert_same_rows(bq.load_data((X[:21, ..., None], Y[:21], X[21:, ..., None], Y[21:])), EXPECTED)


@pytest.mark.parametrize(
    ("labels", "names"),
    [
        (np.array([-1, 2, 10])[Y], ("-1", "2", "10")),
        (Y[:, None] + 1.0, ("1", "2", "3")),
        (np.eye(3)[Y], ("0", "1", "2")),
        (np.array([b"c1", b"c2", b"c10"])[Y], ("c1", "c2", "c10")),
    ],
)
def test_labels_of_any_kind_become_0_to_k(labels, names):
    data = bq.load_data((X, labels))
    assert data.class_names == names
    assert_same_rows(data, bq.load_data((X, Y)))


def test_unused_arrays_are_reported_and_class_names_used(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.asfortranarray(X), y=Y, weights=Y, class_names=["z", "y", "x"])
    data = bq.load_data(tmp_path / "a.npz")
    assert (data.class_names, "'weights'" in notes(data)) == (("z", "y", "x"), True)
    assert_same_rows(data, bq.load_data((X, Y)))


def test_a_torch_data_set_is_read_with_its_class_names():
    dataset = torch.utils.data.TensorDataset(torch.tensor(X[:, None]) / 255, torch.tensor(Y))
    dataset.classes = ["a", "b", "c"]
    assert_same_rows(data := bq.load_data(dataset), bq.load_data((X, Y)))
    assert data.class_names == ("a", "b", "c")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"a": X, "b": Y}, "Name the arrays x and y"),
        ({"x": X, "images": X, "y": Y}, "could both be the inputs"),
        (X, "no labels"),
        ((X, Y[1:]), "each of the 30 rows"),
        ((X, Y / 2), "0.5 in row 1"),
        ((X, 0 * Y), "two classes or more"),
        ((X, ["a", None] * 15), "missing"),
        ((X[:2], Y[:2]), "cannot be split"),
        ((X, Y, X / 255, Y), "Save them alike"),
        ((np.where(X[7, 0, 0] == X, np.nan, X), Y), "NaN or infinite"),
        (3, "Cannot read data from a int"),
    ],
)
def test_wrong_arrays_are_refused(source, message):
    with pytest.raises(InputError, match=message):
        bq.load_data(source)


def test_pickles_are_not_loaded(tmp_path):
    np.savez(tmp_path / "a.npz", x=X, y=Y.astype(object))
    with pytest.raises(FileError, match="pickled"):
        bq.load_data(tmp_path / "a.npz")


def test_hdf5_cannot_read_other_files(saved, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", X.shape, "u1", external=[(saved(X.tobytes(), "other"), 0, X.size)])
        file["y"] = Y
    with pytest.raises(FileError, match="other files"):
        bq.load_data(tmp_path / "a.h5")


def test_other_arrays_are_scaled_and_checked_as_the_model_expects():
    schema = bq.load_data(PARTS).schema
    assert torch.equal(load_audit_data(PARTS, schema).x_test, EXPECTED.x_test)
    assert torch.equal(torch.cat(list(read_inputs(X[21:].reshape(9, -1), schema))), EXPECTED.x_test)
    with pytest.raises(InputError, match="outside the bounds"):
        load_audit_data((X.astype(float), Y), schema)
    with pytest.raises(InputError, match=r"shape \(4, 5\), but the model takes \(5, 4\)"):
        read_inputs(X.swapaxes(1, 2), schema)


def test_a_model_of_some_classes_is_audited_on_those():
    data = bq.load_data((X, Y + 5), classes=[7, 5])
    audited = load_audit_data((X, Y + 5), data.schema)
    assert_same_rows(audited, data)
    assert "Left out 10 rows" in notes(audited)


def test_the_real_plus_minus_file(real_data):
    data = bq.load_data(real_data / "plus-minus.h5")
    with h5py.File(real_data / "plus-minus.h5", locking=False) as file:
        arrays = [file[name][()] for name in ("img_train", "labels_train", "img_test", "labels_test")]
    assert_same_rows(data, bq.Dataset.from_arrays(*arrays))
    assert data.class_names == ("minus", "plus", "right tack", "left tack")


@pytest.mark.parametrize(("name", "n_rows"), [("mnist", 4157), ("fashion-mnist", 4000), ("kmnist", 4000)])
def test_real_folders_with_only_a_test_part(real_data, name, n_rows):
    data = bq.load_data(real_data / name, classes=range(4))
    assert (len(data.x_train) + len(data.x_test), data.x_test.shape[1:]) == (n_rows, (28, 28))
    assert (data.x_train.min(), data.x_train.max()) == (0, 1)
