"""ARFF, LIBSVM and MATLAB files."""

import gzip

import numpy as np
import pytest
import torch
from scipy import sparse
from scipy.io import savemat
from sklearn.datasets import dump_svmlight_file

import bulwarq as bq
from bulwarq.data import load_audit_data, read_inputs
from bulwarq.errors import FileError, LimitError
from tests.data.samples import assert_same_rows, notes, pictures

X, Y = np.random.default_rng(0).normal(size=(40, 4)).round(3).clip(0), np.arange(40) % 2 * 2 - 1
ARFF = """% A comment
@RELATION birds
@ATTRIBUTE 'wing length' NUMERIC
@ATTRIBUTE site {1,2,5}
@ATTRIBUTE class {'grey heron',ibis}
@DATA
""" + "".join(f"{row}.5,{'125'[row % 3]},{('ibis', repr('grey heron'))[row % 2]}\n" for row in range(30))


def test_arff_declares_its_categories(saved):
    data = bq.load_data(path := saved(ARFF + "?,?,ibis\n", "birds.arff"))
    assert data.schema.feature_names == ("wing length", "site=1", "site=2", "site=5")
    assert (data.class_names, "Filled 2 empty cells" in notes(data)) == (("grey heron", "ibis"), True)
    assert data.x_train[data.x_train[:, 0] % 6 == 1.5, 1:].unique(dim=0).tolist() == [[0, 1, 0]]
    assert_same_rows(load_audit_data(path, data.schema), data)


@pytest.mark.parametrize("name", ["a.libsvm", "a.txt", "heart_scale", "a.svm.gz"])
@pytest.mark.parametrize("zero_based", [False, True])
def test_libsvm_under_any_name(tmp_path, name, zero_based):
    with (gzip.open if name.endswith("gz") else open)(tmp_path / name, "wb") as file:
        dump_svmlight_file(X, Y, file, zero_based=zero_based)
    data = bq.load_data(tmp_path / name)
    assert_same_rows(data, bq.load_data((X, Y)))
    assert data.class_names == ("-1", "1")


def test_libsvm_rows_line_up_with_the_model_whichever_zeros_they_skip(saved, tmp_path):
    dump_svmlight_file(X, Y, str(tmp_path / "a.svm"))
    inputs = read_inputs(saved("1 1:2 2:3\n-1\n", "b.svm"), bq.load_data(tmp_path / "a.svm").schema)
    assert torch.cat(list(inputs)).tolist() == [[0, 2, 3, 0], [0, 0, 0, 0]]
    with pytest.raises(LimitError):
        bq.load_data(saved("1 1:2 999999999:3\n", "c.svm"))


@pytest.mark.parametrize(
    "arrays",
    [
        {"X": X, "Y": Y},
        {"fea": sparse.csc_array(X), "gnd": Y[:, None]},
        {"inputs": X.T, "labels": Y.astype(str).astype(object)},
        {"X": X.T, "targets": np.eye(2)[Y.clip(0)].T},
    ],
)
def test_matlab_arrays_in_either_direction(tmp_path, arrays):
    savemat(tmp_path / "a.mat", arrays, do_compression=True)
    assert_same_rows(bq.load_data(tmp_path / "a.mat"), bq.load_data((X, Y)))


def test_matlab_images_with_the_samples_last(tmp_path):
    images = pictures(40, (6, 5, 3))[0]
    savemat(tmp_path / "a.mat", {"X": np.moveaxis(images, 0, -1), "y": Y[:, None]})
    assert_same_rows(bq.load_data(tmp_path / "a.mat"), bq.load_data((images, Y)))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.arff", ARFF + "1,7,ibis\n"),
        ("a.arff", ARFF + "1,2\n"),
        ("a.svm", "1 2:x\n"),
        ("a.mat", "not one" * 30),
    ],
    ids=["undeclared", "short", "libsvm", "matlab"],
)
def test_a_damaged_file_is_named(saved, name, content):
    with pytest.raises(FileError, match=f"Cannot read .*{name}"):
        bq.load_data(saved(content, name))
