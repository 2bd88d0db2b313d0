"""No column is dropped, merged or retyped on a guess."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import bulwarq as bq
from bulwarq.data import Schema, load_audit_data
from bulwarq.errors import FileError, InputError
from tests.data.samples import assert_same_rows, notes

FORMAT_1 = Path(__file__).with_name("format_1")


def relabelled(birds, *names):
    return birds.assign(**{"class": np.resize(names, len(birds))})


@pytest.mark.parametrize("for_herons", ["grey", None])
def test_categories_that_each_belong_to_one_class_stop_the_load(birds, for_herons):
    breeds = birds["class"].str[:2] + np.resize(["-north", "-south"], 90)
    table = birds.assign(breed=breeds.where(birds["class"] != "heron", for_herons))
    with pytest.raises(InputError, match=r"ignore='breed'.*keep='breed'"):
        bq.load_data(table)
    assert_same_rows(bq.load_data(table, ignore="breed"), bq.load_data(birds))
    assert "breed" in bq.load_data(table, keep="Breed").schema.column_names
    with pytest.raises(InputError, match="both kept and ignored"):
        bq.load_data(table, keep="breed", ignore="breed")


def test_strong_predictors_numbers_and_coincidences_are_trained_on(birds):
    kind = birds["class"].factorize()[0]
    table = birds.assign(
        sighting=birds["class"].where(birds.index != 0, birds["class"][kind == 1].iloc[0]),
        code=2 * kind + np.arange(90) % 2,
        is_ibis=(birds["class"] == "ibis").astype(int),
        remark=pd.Series(["ringed"] * 2, np.flatnonzero(kind == 0)[:2]),
        day=np.arange(90) + 1,
    )
    data = bq.load_data(table)
    assert data.schema.column_names == tuple(table.columns.drop("class"))
    assert [name for name in table if f"Each value of '{name}'" in notes(data)] == ["code"]
    assert "'day' looks like an identifier" in notes(data)


@pytest.mark.parametrize(
    "names",
    [
        ("ma", "má", "mà"),
        ("pêche", "péché", "pèche"),
        ("AABB", "AaBb", "aabb"),
        ("NA", "Asia", "Europe"),
        ("null", "signal"),
    ],
)
def test_different_classes_stay_apart_in_training_and_audits(birds, saved, names):
    data = bq.load_data(path := saved(relabelled(birds, *names)))
    assert sorted(data.class_names) == sorted(names)
    assert_same_rows(load_audit_data(path, data.schema), data)


def test_an_accent_makes_a_class_or_a_category_new(birds):
    schema = bq.load_data(birds[:60]).schema
    audited = load_audit_data(birds[60:].replace({"égret": "egret", "pine": "piné", "ibis": "IBIS"}), schema)
    n_egrets = (birds["class"][60:] == "égret").sum()
    assert f"Left out {n_egrets} rows of classes that the model was not trained on: 'egret'" in notes(audited)
    assert (len(audited.x_test), audited.x_test[:, 4].sum()) == (30 - n_egrets, 0)


def test_na_is_a_category_among_codes_or_when_kept(birds, saved):
    for others, keep, expected in [("EU", (), True), ("wood", (), False), ("wood", "forêt", True)]:
        path = saved(birds.assign(forêt=np.resize([others, "NA", "lake", "?"], 90)))
        data = bq.load_data(path, keep=keep)
        assert ("forêt=NA" in data.schema.feature_names) == expected
        assert_same_rows(load_audit_data(path, data.schema), data)


def test_a_model_of_format_1_reads_its_file_as_it_did():
    """Its reader merged accents, dropped NA labels and 'guess', and left the flag free."""
    schema = Schema.model_validate_json((FORMAT_1 / "schema.json").read_text("utf-8"))
    data, expected = load_audit_data(FORMAT_1 / "table.csv", schema), np.loadtxt(FORMAT_1 / "held_out.txt")
    assert np.c_[data.x_test, data.y_test].tolist() == expected.tolist()
    assert (schema.fixed_features, data.schema.fixed_features) == ((2, 3), (1, 2, 3))
    assert len(bq.load_data(FORMAT_1 / "table.csv", keep="guess").class_names) == schema.n_classes + 2


def test_flags_are_fixed_and_filled_with_a_flag(birds):
    table = birds.assign(ringed=np.resize([0, 1, np.nan], 90), tame=np.resize([0, 0.5, 1], 90), none=0)
    for seed in range(4):
        data = bq.load_data(table, seed=seed)
        assert (data.schema.fixed_features, set(data.x_train[:, 6].tolist())) == ((2, 3, 4, 6), {0, 1})
    assert "Read 'ringed' as flags" in notes(data)
    assert load_audit_data(table[:40].assign(tame=[0, 1] * 20, mass=1), data.schema).schema == data.schema


def test_flags_in_arrays_are_fixed_unless_they_are_taken_as_they_are():
    x, y = np.random.default_rng(0).integers(0, [2, 3, 2], (60, 3)), np.arange(60) % 2
    assert bq.load_data((x, y)).schema.fixed_features == (0, 2)
    assert bq.Dataset.from_arrays(x, y, x, y).schema.fixed_features == ()


@pytest.mark.parametrize("decimal", ".,")
def test_infinite_cells_are_filled_and_counted(birds, saved, decimal):
    gaps = birds.assign(song=birds.song.where(birds.index > 2))
    text = gaps.to_csv(index=False, sep=";", decimal=decimal)
    for word in ("inf", "-Infinity", "+INF"):
        text = text.replace(";;", f";{word};", 1)
    data = bq.load_data(path := saved(text))
    assert "Filled 3 infinite cells" in notes(data)
    assert torch.cat([data.x_train, data.x_test])[:, -1].abs().max() == pytest.approx(gaps.song.abs().max())
    assert_same_rows(load_audit_data(path, data.schema), data)


@given(st.integers(0, 2**32), st.integers(0, 17), st.floats(2, 5), st.booleans())
def test_a_column_is_refused_only_if_float32_would_erase_it(seed, power, lead, erased):
    offset = lead * 10.0**power
    x = offset * (1 + (1e-8 if erased else 1e-5) * np.random.default_rng(seed).normal(size=(60, 1)))
    y = np.arange(60) % 2
    loads = {
        "Column 'at'": lambda: bq.load_data(pd.DataFrame({"at": x[:, 0], "label": y})),
        "Feature 0 of arrays": lambda: bq.load_data((x, y)),
        "Feature 0 of x_train": lambda: bq.Dataset.from_arrays(x, y, x, y),
    }
    for what, load in loads.items():
        if erased:
            with pytest.raises(InputError, match=f"{what} has values near .* Subtract"):
                load()
        else:
            assert len(load().x_train.unique()) > 35


def test_constants_and_the_noise_of_float64_are_not_taken_for_erased_columns(birds):
    table = birds.assign(year=1.7e9 + 1, total=np.resize([0.3, 0.1 + 0.2], 90))
    assert bq.load_data(table).schema.column_names[-2:] == ("year", "total")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "mac-roman"])
def test_a_named_encoding_is_used_by_every_entry(birds, saved, encoding):
    path, expected = saved(birds.to_csv(index=False).encode(encoding)), bq.load_data(birds)
    with pytest.raises(FileError, match="encoding="):
        bq.load_data(path)
    assert bq.load_data(path, encoding=encoding).schema == expected.schema
    assert_same_rows(load_audit_data(path, expected.schema, encoding=encoding), expected)
    assert sum(map(len, bq.data.read_inputs(path, expected.schema, encoding=encoding))) == 90
    with pytest.raises(InputError, match="encoding is 'ansi-ish'"):
        bq.load_data(path, encoding="ansi-ish")


def test_further_training_refuses_a_new_class_and_an_audit_another_numbering(birds):
    with pytest.raises(InputError, match="also has 'stork'"):
        bq.load_data(birds.replace("ibis", "stork"), like=bq.load_data(birds).schema)
    schema = bq.load_data(relabelled(birds, 0, 1)).schema
    for names in [(1, 2), (-1, 1)]:
        with pytest.raises(InputError, match="Label its rows as the model does"):
            load_audit_data(relabelled(birds, *names), schema)
    assert "not trained on: '2'" in notes(load_audit_data(relabelled(birds, 0, 1, 2).assign(mass=1), schema))


@pytest.mark.parametrize(
    "form", [lambda y: y[:, None], lambda y: np.eye(3)[y], lambda y: torch.eye(3).bool()[y]]
)
def test_labels_may_be_a_column_or_one_hot(birds, form):
    frame, y = birds[["song", "mass"]], np.arange(90) % 3
    x = frame.to_numpy()
    assert bq.Dataset.from_arrays(x, form(y), x, form(y)).y_test.tolist() == y.tolist()
    assert_same_rows(bq.load_data((frame, form(y))), bq.load_data((x, y)))
    with pytest.raises(InputError, match="a single 1 among zeros"):
        bq.Dataset.from_arrays(x, np.full((90, 2), 0.5), x, y)
