import gzip
import io
import unicodedata

import numpy as np
import openpyxl
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import bulwarq as bq
from bulwarq.data.options import ReadOptions
from bulwarq.data.tables import delimited
from bulwarq.data.tables import table as table_module
from bulwarq.errors import FileError, InputError
from tests.data.samples import assert_same_rows, notes


def csv(frame, **options):
    return frame.to_csv(**{"index": False} | options)


def workbook(frame):
    file = io.BytesIO()
    with pd.ExcelWriter(file) as book:
        pd.DataFrame(["Read me"]).to_excel(book, sheet_name="Notes")
        frame.to_excel(book, sheet_name="Birds", index=False, startrow=3, startcol=1)
        book.sheets["Birds"]["A1"] = "Survey of 2024"
    return file.getvalue()


def numbers(frame):
    file = io.StringIO()
    np.savetxt(file, frame, delimiter=",", header=",".join(frame))
    return file.getvalue()


SAVED_AS = {
    "semicolons.csv": lambda t: csv(t, sep=";", decimal=","),
    "quoted-commas.csv": lambda t: csv(t, decimal=","),
    "one-column-of-commas.csv": lambda t: csv(
        t.assign(song=t.song.astype(str).str.replace(".", ",")), sep=";"
    ),
    "windows.CSV": lambda t: "\ufeff" + csv(t, lineterminator="\r\n"),
    "old-mac.csv": lambda t: csv(t, lineterminator="\r"),
    "blank-rows.csv": lambda t: "\n" + csv(t).replace("\n", "\n\n,,,,\n  \n", 9),
    "title.csv": lambda t: "Birds, by the lake\nSeen in,2024,,,\n\n" + csv(t),
    "title-and-semicolons.csv": lambda t: "sep=;\nBirds;;;;\n" + csv(t, sep=";", decimal=","),
    "long-title.csv": lambda t: "Birds, herons, lake, 2024\n" + csv(t),
    "padded-quotes.csv": lambda t: csv(t, quoting=1).replace(",", " , ").replace("\n", " \n"),
    "padded.csv": lambda t: csv(t).replace(",", " , "),
    "capitals.csv": lambda t: csv(t.rename(columns=str.upper)),
    "decomposed.csv": lambda t: unicodedata.normalize("NFD", csv(t)),
    "one-odd-spelling.csv": lambda t: csv(t).replace("égret", "Égret", 1).replace("oak", "OAK.", 1),
    "trailing-commas.csv": lambda t: csv(t).replace("\n", ",\n"),
    "some-trailing-commas.csv": lambda t: csv(t).replace("ibis\n", "ibis,,\n"),
    "line-breaks.csv": lambda t: csv(
        t.set_axis([f'a "{n}",\n\nb' for n in t.index]), index=True, index_label="free\ntext"
    ),
    "thousands.csv": lambda t: csv(t.assign(mass=t.mass.map("{:,}".format))),
    "german-thousands.csv": lambda t: csv(
        t.assign(mass=t.mass.map("{:_}".format).str.replace("_", ".")), sep=";", decimal=","
    ),
    "dollars.csv": lambda t: csv(t.assign(mass=t.mass.map("${:,.2f}".format))),
    "index.csv": lambda t: csv(t, index=True),
    "from-r.csv": lambda t: csv(t, index=True).removeprefix(","),
    "no-header.data": lambda t: csv(t, header=False),
    "spaces.txt": lambda t: t.to_string(index=False, header=False),
    "tabs.tsv.gz": lambda t: gzip.compress(csv(t, sep="\t").encode()),
    "book.xlsx": workbook,
    "columns.parquet": lambda t: t.astype({"class": "category"}).to_parquet(),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_however_it_is_saved_a_table_gives_the_same_rows(birds, saved, name):
    data = bq.load_data(saved(SAVED_AS[name](birds), name), label=-1)
    assert_same_rows(data, bq.load_data(birds))
    assert data.class_names == ("heron", "ibis", "égret")


def test_values_and_categories_reach_the_features(birds):
    data = bq.load_data(birds, fixed=" MASS")
    expected = pd.get_dummies(birds.drop(columns="class"), prefix_sep="=")[list(data.schema.feature_names)]
    loaded = torch.cat([data.x_train, data.x_test])
    assert sorted(loaded.tolist()) == sorted(expected.to_numpy("f4").tolist())
    fixed = [data.schema.feature_names[feature] for feature in data.schema.fixed_features]
    assert (fixed, data.bounds) == (["mass", "forêt=mangrove", "forêt=oak", "forêt=pine"], None)
    assert_same_rows(bq.load_data((birds.drop(columns="class"), birds["class"])), data)


@pytest.mark.parametrize("header", [[0, 1, 2], [2019, 2020, "kind"], ["400", "450", "kind"], ["a", "b", "3"]])
def test_headers_made_of_numbers(birds, saved, header):
    table = birds[["wing length", "song", "class"]].assign(**{"class": birds["class"].factorize()[0]})
    data = bq.load_data(
        saved(table.set_axis(header, axis=1)), label=str(header[2]) if header[2] == "kind" else -1
    )
    assert_same_rows(data, bq.load_data(table))


@pytest.mark.parametrize(
    "name", ["windows.CSV", "german-thousands.csv", "blank-rows.csv", "line-breaks.csv", "columns.parquet"]
)
def test_a_table_read_in_many_blocks_gives_the_same_rows(birds, saved, monkeypatch, name):
    path, whole = saved(SAVED_AS[name](birds), name), bq.load_data(birds)
    monkeypatch.setattr(delimited, "_BLOCK", 200)
    monkeypatch.setattr(table_module, "_CHUNK_ROWS", 16)
    assert_same_rows(bq.load_data(path), whole)
    assert_same_rows(bq.load_data(birds), whole)


def test_lines_are_counted_past_blank_ones_and_cells_with_line_breaks(saved):
    rows = "".join(f'{row}.5,"a\n\nb",{row % 2}\n\n' for row in range(30))
    with pytest.raises(InputError, match=r"line 122, column 'x': '1\.5x'"):
        bq.load_data(saved(f"x,note,label\n{rows}1.5x,c,1\n"))


@given(
    st.lists(st.lists(st.text('a1 ,;"\né', max_size=5), min_size=2, max_size=2), max_size=12),
    st.sampled_from([0, 1]),
    st.sampled_from(["\n", "\r\n"]),
)
def test_cells_come_back_as_pandas_wrote_them(tmp_path_factory, rows, quoting, ending):
    frame = pd.DataFrame([["x", "y"]] * 30 + rows, columns=["first", "second"]).assign(n="7")
    path = tmp_path_factory.getbasetemp() / "written.csv"
    path.write_bytes(csv(frame, quoting=quoting, lineterminator=ending).encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(delimited, "_BLOCK", 100)
        cells = delimited.read_delimited(path, ReadOptions()).whole().cells
    assert cells.to_pandas().to_numpy().tolist() == frame.to_numpy().tolist()


def test_times_of_day_are_not_taken_for_libsvm(saved):
    path = saved("".join(f"{row % 2} 9:{10 + row % 3} 17:45 {row}.5\n" for row in range(20)), "shifts.txt")
    assert bq.load_data(path, label=0).schema.n_features == 5


def test_a_file_from_numpy(birds, saved):
    table = birds[["song", "mass"]].assign(label=np.arange(90) % 2)
    data = bq.load_data(saved(numbers(table)))
    assert (data.class_names, data.schema.feature_names) == (("0", "1"), ("song", "mass"))


def test_tables_of_text_alone_with_and_without_a_header(birds, saved):
    table = birds[["forêt", "class"]]
    for header in (True, False):
        assert_same_rows(bq.load_data(saved(csv(table, header=header)), label=1), bq.load_data(table))


@pytest.mark.parametrize("row", [0, 40])
@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("typo", ["2O.5", "n.a.", "#DIV/0!", "1e99", "21,500"])
def test_one_mistyped_cell_is_named(birds, saved, row, header, typo):
    birds = birds.astype({"wing length": object})
    birds.loc[row, "wing length"] = typo
    with pytest.raises(
        InputError, match=f"line {row + 1 + header}, column '(wing length|column 0)': '{typo}'"
    ):
        bq.load_data(saved(csv(birds, header=header)), label=-1)


def test_a_typo_among_few_numbers_is_named_but_a_recurring_word_is_a_category(birds):
    assert "doors=more" in bq.load_data(birds.assign(doors=["2", "4", "more"] * 30)).schema.feature_names
    with pytest.raises(InputError, match="row 89, column 'doors': '4x'"):
        bq.load_data(birds.assign(doors=["2", "4"] * 44 + ["2", "4x"]))
    with pytest.raises(InputError, match="'l' is not a number, though the other labels are"):
        bq.load_data(birds.assign(**{"class": ["0", "1"] * 44 + ["0", "l"]}))


def test_a_mark_that_could_mean_either_is_not_guessed(saved):
    path = saved("a;class\n" + "".join(f"{1 + row % 4},{500 + 7 * row};{row % 2}\n" for row in range(20)))
    with pytest.raises(InputError, match=r"'1,500'.*decimal=','"):
        bq.load_data(path)
    small, large = (bq.load_data(path, decimal=mark).x_train.mean() for mark in ",.")
    assert (1 < small < 5, 1000 < large < 5000) == (True, True)


def test_empty_cells_are_filled_from_training_rows_and_counted(birds, saved):
    birds = birds.astype(object)
    birds.loc[:29, "mass"], birds.loc[0, "forêt"], birds.loc[50, "class"] = ["", "NA", "?"] * 10, "", "NA"
    data = bq.load_data(saved(birds))
    fill, trained = data.schema.columns[1].fill, data.x_train[:, 1]
    tested = data.x_test[:, 1]
    known = birds.mass[30:].drop(50).astype(float)
    assert fill == known[~known.isin(tested[tested != fill].tolist())].median() != known.median()
    assert (trained == fill).sum() + (tested == fill).sum() >= 30
    assert "Filled 31 empty cells" in notes(data)
    assert "Left out 1 row with no label (first: line 52)" in notes(data)


@pytest.mark.parametrize(
    ("column", "reason"),
    [
        ({"No.": np.random.default_rng(0).permutation(90) + 100}, "only numbers the rows"),
        ({"BirdID": np.random.default_rng(0).permutation(9000)[:90]}, "only numbers the rows"),
        ({"ring": [f"R{row}x" for row in range(90)]}, "names rows"),
        ({"code": lambda t: t["class"].factorize()[0] * 2.5}, "the label under other names"),
        ({"latin": lambda t: t["class"].str[::-1]}, "the label under other names"),
        ({"owner id": np.random.default_rng(0).integers(0, 90, 90)}, "only numbers the rows"),
        ({"remarks": np.nan}, "it is empty"),
    ],
)
def test_useless_and_leaking_columns_are_left_out_aloud(birds, column, reason):
    data = bq.load_data(birds.assign(**column))
    assert_same_rows(data, bq.load_data(birds))
    name = next(iter(column))
    assert any(note.startswith(f"Left out '{name}'") and reason in note for note in data.notes)
    if reason != "it is empty":
        assert name in bq.load_data(birds.assign(**column), keep=name).schema.column_names


def test_a_column_that_may_be_an_identifier_is_kept_aloud(birds):
    data = bq.load_data(birds.sort_values("mass"))
    assert "mass" in data.schema.feature_names
    assert "'mass' looks like an identifier" in notes(data)
    assert "identifier" not in notes(bq.load_data(birds))


def test_a_formula_that_was_never_computed_is_not_an_empty_cell(birds, saved):
    birds = birds.astype({"mass": object})
    birds.loc[5, "mass"] = None
    assert "Filled 1 empty cell" in notes(bq.load_data(saved(workbook(birds), "gap.xlsx")))
    book = openpyxl.load_workbook(path := saved(workbook(birds), "formula.xlsx"))
    book["Birds"]["C10"].number_format, book["Birds"]["C20"] = "0.00", "=B20*100"
    book.save(path)
    with pytest.raises(FileError, match=r"Cell C20 .* never computed"):
        bq.load_data(path)


def test_the_label_is_taken_only_if_there_is_one_candidate(birds):
    birds = birds.rename(columns={"class": "kind"})
    with pytest.raises(InputError, match=r"candidates are 'forêt', 'kind'\.$"):
        bq.load_data(birds)
    assert "Took 'kind' as the label" in notes(bq.load_data(birds, ignore="Foret"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": "species"}, "no column 'species'.*'wing length'"),
        ({"label": ["class", "mass"]}, "no column"),
        ({"label": 5}, "position from 0 to 4"),
        ({"label": "song"}, "Classes must recur.*'forêt', 'class'"),
        ({"label": "class", "ignore": [4]}, "both the label and ignored"),
        ({"ignore": range(4)}, "no column to train on"),
        ({"fixed": ["beak"]}, "no column 'beak'"),
    ],
)
def test_wrong_columns_are_refused(birds, options, message):
    with pytest.raises(InputError, match=message):
        bq.load_data(birds, **options)


@pytest.mark.parametrize(
    ("damage", "error", "message"),
    [
        (lambda text: text + "21.5,3000,oak\n", InputError, "Line 92 .* has 3 cells"),
        (lambda text: text + "21,5,3000,oak,0.1,ibis\n", InputError, "Line 92 .* has 6 cells"),
        (lambda text: text + "Total,9000,,3,\n", InputError, "sums up the others"),
        (lambda text: text.replace("ibis", '"ibis', 1), FileError, "quotation marks"),
        (lambda text: text.encode("cp1252"), FileError, "UTF-8"),
        (lambda text: text.encode("utf-16"), FileError, "UTF-8"),
        (lambda text: text.splitlines()[0], InputError, "no rows"),
        (lambda text: "\n", InputError, "is empty"),
    ],
)
def test_damage_is_named(birds, saved, damage, error, message):
    with pytest.raises(error, match=message):
        bq.load_data(saved(damage(csv(birds))))


@pytest.mark.parametrize(
    ("name", "options", "n_rows", "n_features", "classes"),
    [
        ("iris.data", {}, 150, 4, "Iris-setosa Iris-versicolor Iris-virginica"),
        ("wine.data", {}, 178, 13, "1 2 3"),
        ("breast-cancer-wisconsin.data", {"label": -1, "ignore": 0}, 699, 9, "2 4"),
        ("banknote_authentication.csv", {}, 1372, 4, "0 1"),
        ("penguins.csv", {"label": "species"}, 344, 10, "Adelie Chinstrap Gentoo"),
        ("winequality-red.csv", {}, 1599, 11, "3 4 5 6 7 8"),
        ("Raisin_Dataset.xlsx", {}, 900, 7, "Besni Kecimen"),
    ],
)
def test_real_tables(real_data, name, options, n_rows, n_features, classes):
    data = bq.load_data(real_data / "tables" / name, **options)
    assert (len(data.x_train) + len(data.x_test), data.schema.n_features) == (n_rows, n_features)
    assert data.class_names == tuple(classes.split())


def test_the_real_identifier_column_is_pointed_out(real_data):
    data = bq.load_data(real_data / "tables" / "breast-cancer-wisconsin.data", label=10)
    assert "'column 0' looks like an identifier" in notes(data)


@pytest.mark.parametrize("mark", ["yes", "1"])
def test_a_column_of_one_mark_or_nothing_is_a_tick_box(saved, mark):
    rows = (f"{i * 37 % 101},{mark * (i % 3 == 0)},{'ab'[i % 2]}\n" for i in range(90))
    data = bq.load_data(saved("age,smoker,label\n" + "".join(rows)))
    assert data.x_train[:, 1].sum() + data.x_test[:, 1].sum() == 30
    assert 1 in data.schema.fixed_features


def test_a_half_empty_copy_of_the_label_is_no_exact_copy(saved):
    rows = (f"{i * 37 % 101},{['cat', 'dog', '', ''][i % 4]},{'ab'[i % 2]}\n" for i in range(120))
    with pytest.raises(InputError, match="keep='pet'"):
        bq.load_data(saved("age,pet,label\n" + "".join(rows)))
