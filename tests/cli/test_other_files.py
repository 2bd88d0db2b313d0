"""Auditing a model on a file that it was not trained on."""

from pathlib import Path

import numpy as np

import bulwarq as bq
from bulwarq.auditing import Audit

X = np.random.default_rng(0).normal(size=(400, 2)).round(4)


def save(name, rows, label=lambda row: "ab"[int(row[0] > 0)]):
    Path(name).write_text("u,v,label\n" + "".join(f"{row[0]},{row[1]},{label(row)}\n" for row in rows))


def audited(bulwarq, *options):
    bulwarq("audit", "m", "test.csv", *options, "--out", "r")
    return Audit.model_validate_json(Path("r/report.json").read_text("utf-8"))


def test_the_training_file_lets_a_few_repeats_be_left_out_exactly(bulwarq):
    save("train.csv", X[:300])
    save("test.csv", [*X[300:], *bq.load_data("train.csv").x_train[:5].double().numpy().round(4)])
    bulwarq("train", "train.csv", "-o", "m", "--model", "fourier")
    data = audited(bulwarq, "--training-data", "train.csv").data
    assert (data.n_test, data.n_train) == (100, 240)


def test_the_verdict_counts_rows_of_classes_that_the_model_lacks(bulwarq):
    save("train.csv", X[:300])
    save("test.csv", X[300:], lambda row: "new" if row[1] > 0 else "ab"[int(row[0] > 0)])
    bulwarq("train", "train.csv", "-o", "m", "--model", "fourier")
    assert f"{(X[300:, 1] > 0).sum()} rows of classes that" in audited(bulwarq).answers[0].untested
