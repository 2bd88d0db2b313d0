import numpy as np
import pandas as pd
import pytest
import torch

import bulwarq as bq
from bulwarq.data import column_moves, load_audit_data, read_inputs
from bulwarq.errors import InputError

X, Y = pd.DataFrame(np.random.default_rng(0).random((20, 3)), columns=list("abc")), np.arange(20) % 2
DATA = bq.Dataset.from_arrays(X, Y, X, Y)
TURNED = X[list("cba")]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bq.Dataset.from_arrays(X, Y, TURNED, Y), "one order"),
        (lambda: bq.load_data((X, Y, TURNED, Y)), "one order"),
        (lambda: bq.load_data({"img_train": X, "y_train": Y, "img_test": TURNED, "y_test": Y}), "one order"),
        (lambda: bq.Dataset.from_arrays(X, Y, X, Y, class_names=2), "class_names is 2"),
        (lambda: bq.Dataset.from_arrays(X, Y, X, Y, feature_names="abc"), "feature_names is 'abc'"),
        (lambda: bq.load_data((X, 3)), "one label for each"),
        (lambda: bq.load_data((X, np.ones((20, 2)))), "one label for each"),
        (lambda: bq.load_data((X, Y), like=DATA), "model.schema"),
        (lambda: load_audit_data((X, Y), DATA), "model.schema"),
        (lambda: bq.load_data((X, Y), decimal=";", seed=-1), "seed is -1.*decimal is ';'"),
        (lambda: bq.load_data((X, Y), image_size=0), "image_size.* is 0"),
        (lambda: load_audit_data((X, Y), DATA.schema, decimal=";"), "decimal is ';'"),
        (lambda: read_inputs(X, DATA.schema, decimal=";"), "decimal is ';'"),
        (lambda: read_inputs(X, None), "model.schema"),
        (lambda: column_moves(DATA, X, X), "model.schema"),
        (lambda: column_moves(DATA.schema, X, X[:1]), "the same rows"),
    ],
)
def test_a_wrong_argument_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_arrays_serve_where_tensors_and_lists_do():
    assert bq.load_data((X, Y), fixed=torch.tensor([0, 2])).schema.fixed_features == (0, 2)
    moves = column_moves(DATA.schema, X.to_numpy(), X.to_numpy() + np.array([0, 0.5, 0]))
    assert [move.largest for move in moves] == pytest.approx([0, 0.5, 0])
