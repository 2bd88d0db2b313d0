import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from scipy.io import savemat

import bulwarq as bq
from bulwarq.data import load_audit_data, read_inputs
from bulwarq.data.hashes import row_hashes
from bulwarq.data.scored_rows import repeated_rows
from bulwarq.errors import InputError


def states(n_rows, size=4, seed=0):
    x = np.random.default_rng(seed).normal(size=(n_rows, size, 2)) @ [1, 1j]
    return x / np.linalg.norm(x, axis=1, keepdims=True)


def rephased(x):
    return x * np.exp(1j * np.random.default_rng(1).uniform(0, 7, (len(x), 1)))


def frame(x):
    return pd.DataFrame(x, columns=[f"a{i}" for i in range(x.shape[1])]).assign(label=Y)


X, Y = states(60), np.arange(60) % 2


def saved(kind, x, folder):
    path = folder / f"images.{kind}"
    if kind == "npy":
        np.save(path, np.asfortranarray(x))
        np.save(folder / "labels.npy", Y)
    elif kind == "npz":
        np.savez(path, x=x.astype(x.dtype.newbyteorder(">")), y=Y)
    elif kind == "h5":
        with h5py.File(path, "w") as file:
            file.update(x=x, y=Y)
    elif kind == "mat":
        savemat(path, {"x": x.T, "y": Y})
    elif kind == "csv":
        frame(x).to_csv(path, index=False)
    elif kind == "txt":
        path.write_text("".join(f"{' '.join(map(str, row))} {y}\n" for row, y in zip(x, Y, strict=True)))
    else:
        return {"arrays": (x, Y), "tensors": (torch.tensor(x.conj()).conj(), Y), "frame": frame(x)}[kind]
    return path


ARRAYS, TABLES = ["arrays", "tensors", "npy", "npz", "h5", "mat"], ["csv", "txt", "frame"]


@pytest.mark.parametrize("real", [False, True])
@pytest.mark.parametrize("kind", ARRAYS + TABLES)
def test_every_source_gives_the_same_states_and_split(kind, real, tmp_path):
    x = np.abs(X) if real else X
    source, expected = saved(kind, x, tmp_path), bq.load_data((x.astype(complex), Y))
    data = bq.load_data(source, states=real or kind in TABLES)
    assert data.schema.states
    assert data.x_train.dtype == torch.complex64
    assert torch.equal(data.x_train, expected.x_train)
    for schema in (data.schema, expected.schema):
        assert torch.equal(load_audit_data(source, schema).x_test, expected.x_test)
        assert torch.equal(bq.load_data(source, like=schema).x_test, expected.x_test)
    assert torch.equal(torch.cat(list(read_inputs(source, data.schema))), torch.tensor(x).cfloat())


@pytest.mark.parametrize("factor", [0, 0.9, np.nan, 1e300])
@pytest.mark.parametrize(("kind", "where"), [("arrays", "[Rr]ow 7"), ("csv", "[Ll]ine 9")])
def test_the_row_that_is_no_state_is_named(kind, where, factor, tmp_path):
    schema = bq.load_data(saved(kind, X, tmp_path), states=True).schema
    source = saved(kind, X * np.where(np.arange(60) == 7, factor, 1)[:, None], tmp_path)
    for read in (lambda source, _: bq.load_data(source, states=True), load_audit_data, read_inputs):
        with pytest.raises(InputError, match=where):
            read(source, schema)


def test_what_does_not_fit_states_is_refused(tmp_path):
    plain = bq.load_data((X.real, Y)).schema
    for source, options, message in [
        ((states(60, 6), Y), {}, "power of two"),
        (frame(states(60, 3).real), {"states": True}, "3 amplitudes.*power of two"),
        ((X, Y, X * 2, Y), {}, "Row 0 of the test part"),
        ((X, Y), {"fixed": 0}, "Leave out fixed="),
        ((X, Y), {"image_size": 2}, "never resized"),
        ((X, Y), {"like": plain}, "holds complex numbers"),
        ((X.real, Y), {"like": plain, "states": True}, "not trained on states"),
        (saved("csv", X, tmp_path), {}, "pass states=True"),
        (frame(X), {}, "pass states=True"),
    ]:
        with pytest.raises(InputError, match=message):
            bq.load_data(source, **options)


def test_basis_states_are_not_flags_or_images():
    data = bq.load_data(frame(np.eye(64)[np.arange(60)]), states=True)
    assert data.schema.input_shape == (64,)
    assert not data.schema.fixed_features
    assert not data.bounds


def test_a_global_phase_makes_a_copy():
    data = bq.load_data((np.concatenate([X, rephased(X)]), np.tile(Y, 2)))
    assert (data.x_test @ data.x_train.mH).abs().max() < 0.999
    data = bq.load_data((X, Y))
    found = load_audit_data((rephased(X)[::-1], Y[::-1]), data.schema).x_test.flip(0)
    assert torch.allclose(found.abs(), data.x_test.abs())
    test = np.concatenate([rephased(X[:10]), X[:10].conj()])
    assert repeated_rows(bq.Dataset.from_arrays(X, Y, test, Y[:20])).tolist() == [True] * 10 + [False] * 10


@pytest.mark.parametrize("size", [2, 256])
def test_copies_are_seldom_missed_and_others_are_told_apart(size):
    x = states(4000, size)
    hashes, again = (row_hashes(each.astype(np.complex64)) for each in (x, rephased(x)))
    assert (hashes != again).mean() < 0.004
    assert len(set(hashes)) > 3995


@pytest.mark.parametrize("size", [2, 16, 256])
def test_a_rounded_copy_is_refused_whatever_its_phases_but_edited_and_new_states_are_not(size):
    x, y = states(500, size), np.arange(500) % 2
    schema = bq.load_data((x, y)).schema
    for digits in (4, 5, 6):
        for copy in (x, rephased(x)):
            with pytest.raises(InputError, match="with other digits"):
                load_audit_data((copy.round(digits), y), schema)
    new = states(500, size, seed=1)
    for same in (rephased(x), np.concatenate([new[:1], x[1:]])):
        assert "is the training data" in load_audit_data((same, y), schema).notes[-1]
    assert len(load_audit_data((new, y), schema).x_test) == 500
