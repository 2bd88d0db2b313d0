"""Reading files for a model that has already been trained."""

import csv
import io

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import bulwarq as bq
from bulwarq.data import Schema, column_moves, csv_text, load_audit_data, read_inputs
from bulwarq.data.scored_rows import without_repeats
from bulwarq.errors import InputError
from tests.data.samples import assert_same_rows, notes, row_set


def held_out(data):
    return row_set(data.x_test, data.y_test)


def predicted(source, schema, **options):
    return torch.cat(list(read_inputs(source, schema, **options)))


def test_the_training_file_is_known_again_through_a_model_file(birds, saved, tmp_path):
    birds.loc[3, "mass"] = np.nan
    data = bq.load_data(saved(birds), seed=7)
    bq.save(bq.models.reuploading(data, n_qubits=3, n_layers=1), tmp_path / "model")
    resaved = birds.sample(frac=1, random_state=0).iloc[:, ::-1].rename(columns=str.upper).assign(extra=1)
    resaved.to_excel(tmp_path / "again.xlsx")
    audited = load_audit_data(tmp_path / "again.xlsx", bq.load(tmp_path / "model").schema)
    assert held_out(audited) == held_out(data)
    assert "only its 18 held-out rows" in notes(audited)
    assert "does not read 'column 0', 'extra'" in notes(audited)


@given(st.integers(0, 2**32), st.integers(12, 300), st.sampled_from([4, 10**6]))
def test_the_split_is_stratified_whatever_the_order_and_the_copies(seed, n_rows, n_values):
    random = np.random.default_rng(seed)
    x, y, order = random.integers(0, n_values, (n_rows, 2)), np.arange(n_rows) % 3, random.permutation(n_rows)
    data = bq.load_data((x, y), seed=seed)
    if n_values > 4:
        assert data.y_test.bincount().tolist() == [max(1, round(count / 5)) for count in np.bincount(y)]
    assert held_out(load_audit_data((x[order], y[order]), data.schema)) == held_out(data)
    assert held_out(bq.load_data((x[order], y[order]), seed=seed)) == held_out(data)


def test_seeds_give_different_splits(birds):
    assert held_out(bq.load_data(birds, seed=0)) != held_out(bq.load_data(birds, seed=1))


def test_the_split_that_model_files_rely_on_does_not_drift():
    data = bq.load_data((np.arange(20.0).reshape(10, 2), np.arange(10) % 2))
    assert (data.x_test[:, 0].tolist(), data.schema.splits[0].fingerprint) == (
        [8, 14],
        "93960b2014ee422680b765987bcec80a",
    )


def test_an_edited_training_file_scores_no_training_row(birds):
    data = bq.load_data(birds)
    edited = pd.concat([birds[4:], birds[:4].assign(mass=1)])
    audited = load_audit_data(edited, data.schema)
    assert 10 < len(audited.x_test) < 25
    assert not set(map(tuple, audited.x_test.tolist())) & set(map(tuple, data.x_train.tolist()))


def trained_on_and_scored(data, source):
    scored = load_audit_data(source, data.schema).x_test
    return len(set(map(tuple, scored.tolist())) & set(map(tuple, data.x_train.tolist()))), len(scored)


@pytest.mark.parametrize("seed", range(20))
def test_training_rows_are_not_scored_in_a_part_or_a_mixture_and_fresh_rows_all_are(seed):
    x, y = np.random.default_rng(seed).normal(size=(1000, 3)), np.arange(1000) % 2
    data = bq.load_data((x[:300], y[:300]))
    for rows, least in ((slice(40), 1), (slice(150), 15), (slice(200, 400), 40), (slice(1000), 350)):
        n_trained_on, n_scored = trained_on_and_scored(data, (x[rows], y[rows]))
        assert (n_trained_on, n_scored >= least) == (0, True)
    assert "shares rows with the training data" in notes(load_audit_data((x, y), data.schema))
    assert notes(load_audit_data((x[300:], y[300:]), data.schema)).endswith("whole: 700 rows.")
    assert notes(load_audit_data((data.x_test, data.y_test), data.schema)).endswith("whole: 60 rows.")


def test_a_part_of_a_large_file_is_known():
    x, y = np.random.default_rng(0).normal(size=(100_000, 2)), np.arange(100_000) % 2
    assert trained_on_and_scored(bq.load_data((x, y)), (x[:500], y[:500]))[0] == 0


def test_the_marks_cannot_confirm_a_single_row():
    x, y = np.random.default_rng(0).normal(size=(2000, 3)), np.arange(2000) % 2
    marks = np.unpackbits(bytearray.fromhex(bq.load_data((x, y)).schema.splits[0].marks))
    assert 0.45 < marks.mean() < 0.55


def test_the_training_part_of_a_source_is_not_scored():
    x, y = np.random.default_rng(0).normal(size=(300, 3)), np.arange(300) % 2
    schema = bq.load_data(parts := (x[:200], y[:200], x[200:], y[200:])).schema
    assert len(load_audit_data(parts, schema).x_test) == len(load_audit_data(parts[2:], schema).x_test) == 100
    for n_rows in (200, 50):
        assert without_repeats(load_audit_data((x[:n_rows], y[:n_rows]), schema))[1]


@pytest.mark.parametrize("digits", [1, 3, 5])
def test_a_rounded_copy_is_refused_but_rounded_fresh_rows_are_not(digits):
    x, y = np.random.default_rng(digits).normal(size=(4000, 4)), np.arange(200) % 2
    schema = bq.load_data((x[:200], y)).schema
    with pytest.raises(InputError, match="with other digits"):
        load_audit_data((x[:200].round(digits)[::-1], y[::-1]), schema)
    for fresh in np.split(x[200:].round(digits), 19):
        assert len(load_audit_data((fresh, y), schema).x_test) == 200


@pytest.mark.parametrize(
    "change", [lambda t: t.replace(["oak", "pine"], ["elm", "fir"]), lambda t: t.assign(mass=t.mass + 1)]
)
def test_the_training_file_with_a_column_rewritten_is_refused(birds, change):
    with pytest.raises(InputError, match="seems to be the model's training data"):
        load_audit_data(change(birds), bq.load_data(birds).schema)


def test_files_of_one_size_that_were_each_standardised_are_not_copies():
    x, y = np.random.default_rng(0).normal(size=(2, 200, 4)), np.arange(200) % 2
    first, second = (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)
    assert len(load_audit_data((second, y), bq.load_data((first, y)).schema).x_test) == 200


def test_training_further_on_a_part_holds_out_no_row_that_was_trained_on(birds):
    first = bq.load_data(birds)
    second = bq.load_data(birds[:45], like=first.schema, seed=3)
    assert all(row in held_out(first) for row in held_out(second))


def test_a_schema_stays_small_however_many_the_rows():
    x, y = np.random.default_rng(0).normal(size=(200_000, 3)), np.arange(200_000) % 2
    schema = bq.load_data((x, y)).schema
    assert len(schema.model_dump_json()) < 4096 + 900  # the marks, and the rest
    assert Schema.model_validate_json(schema.model_dump_json()) == schema


def test_another_file_is_scored_whole_and_unclipped_with_classes_by_name(birds):
    data = bq.load_data(birds)
    other = pd.DataFrame(
        {
            "Class": ["ÉGRET", "ibis"],
            "song": [99, None],
            "foret": ["Pine", "elm"],
            "mass": -5,
            "Wing_Length": 1,
        }
    )
    audited = load_audit_data(other, data.schema)
    fill = pytest.approx(data.schema.columns[3].fill)
    assert audited.x_test.tolist() == [[1, -5, 0, 0, 1, 99], [1, -5, 0, 0, 0, fill]]
    assert (audited.y_test.tolist(), len(audited.x_train)) == ([2, 1], 0)
    assert torch.equal(audited.ranges[1], data.ranges[1])
    assert all(
        words in notes(audited) for words in ("scored whole", "1 cell named a category", "1 empty cell")
    )


def test_a_category_seen_only_in_test_rows_is_not_fitted(birds):
    birds["forêt"] = [f"wood {row % 15}" if row < 15 else "oak" for row in range(90)]
    data = bq.load_data(birds)
    categories = data.x_train[:, 2:-1]
    assert categories.shape[1] < 16
    assert categories.sum(0).all()


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda t: t.drop(columns="mass"), {}, "lacks 'mass'"),
        (lambda t: t.assign(**{"class": "stork"}), {}, "the data's are 'stork'"),
        (lambda t: t.assign(mass="heavy"), {}, "row 0, column 'mass': 'heavy'"),
        (lambda t: t.drop(columns="class"), {}, "which column is the label"),
        (lambda t: t, {"ignore": "mass"}, "cannot be ignored"),
    ],
)
def test_a_file_that_does_not_fit_is_refused(birds, change, options, message):
    with pytest.raises(InputError, match=message):
        load_audit_data(change(birds), bq.load_data(birds).schema, **options)


def test_training_further_remembers_both_files(birds):
    first = bq.load_data(birds[:50])
    assert_same_rows(bq.load_data(birds[:50], like=first.schema, seed=5), first)
    second = bq.load_data(birds[50:], like=first.schema, fixed="song")
    assert (second.schema.columns, second.schema.fixed_features) == (first.schema.columns, (2, 3, 4, 5))
    assert held_out(load_audit_data(birds[:50], second.schema)) == held_out(first)
    assert held_out(load_audit_data(birds[50:], second.schema)) == held_out(second)


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("dropped", [[], ["class"], ["class", "mass"]])
@pytest.mark.parametrize("n_rows", [1, 90])
def test_rows_to_predict_come_in_order_with_or_without_names(birds, saved, header, dropped, n_rows):
    birds = birds.iloc[:, ::-1]
    schema = bq.load_data(saved(birds.to_csv(index=False, header=header)), label=0, ignore=3).schema
    x = predicted(saved(birds[:n_rows].drop(columns=dropped).to_csv(index=False, header=header)), schema)
    assert x[:, [0, -1]].tolist() == birds[["song", "wing length"]][:n_rows].to_numpy("f4").tolist()


def test_a_model_made_from_arrays_reads_tables_by_position(birds, saved):
    x, y = birds[["song", "mass"]].to_numpy("f4"), np.arange(90) % 2
    schema = bq.Dataset.from_arrays(x, y, x, y, class_names=["no", "yes"]).schema
    path = saved(birds[["song", "mass"]].assign(label=y))
    audited = load_audit_data(path, schema)
    assert (audited.x_test.tolist(), audited.y_test.tolist()) == (x.tolist(), y.tolist())
    assert predicted(path, schema, label="label").tolist() == x.tolist()
    with pytest.raises(InputError, match="3 columns to match by position, but the model reads 2"):
        predicted(path, schema)
    with pytest.raises(InputError, match="line 2, column 'b': '' is empty"):
        load_audit_data(saved("a,b,label\n1,,0\n2,3,1\n"), schema)


def test_prediction_streams_in_chunks_and_counts_over_all_of_them(birds, saved, monkeypatch):
    monkeypatch.setattr("bulwarq.data.tables.delimited._BLOCK", 400)
    birds.loc[[0, 89], "song"] = np.nan
    data = bq.load_data(path := saved(birds))
    inputs = read_inputs(path, data.schema)
    chunks = list(inputs)
    assert max(map(len, chunks)) < 25
    assert torch.cat(chunks)[:, 1].tolist() == birds.mass.tolist()
    assert "Filled 2 empty cells" in notes(inputs)


def test_moves_are_in_the_columns_own_units(birds):
    data = bq.load_data(birds)
    moved = data.x_test.clone()
    moved[:9, 1] -= 100
    wing, mass, forest, _ = column_moves(data.schema, data.x_test, moved)
    assert (mass.name, mass.mean, mass.largest, mass.share_moved) == ("mass", 50, 100, 0.5)
    assert mass.span == data.x_train[:, 1].max() - data.x_train[:, 1].min()
    assert (wing.largest, wing.fixed, forest.name, forest.span, forest.fixed) == (
        0,
        False,
        "forêt",
        None,
        True,
    )


@pytest.mark.parametrize(
    ("text", "written"),
    [
        ("=1+1", "'=1+1"),
        (" @SUM(A1)", "' @SUM(A1)"),
        ("-2+3", "'-2+3"),
        ("a;=1+1", "a;'=1+1"),
        ("\t=1", "\\t=1"),
        ("\x1b[2Jred\n", "\\x1b[2Jred\\n"),
        *((text, text) for text in ("<script>", 'a,"b"', "-1", "+", "égret", "T-shirt")),
    ],
)
def test_text_stays_text_in_csv(text, written):
    assert list(csv.reader(io.StringIO(csv_text([[text, -0.5]])))) == [[written, "-0.5"]]
