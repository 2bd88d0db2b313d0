"""Prediction answers every row."""

import numpy as np
import openpyxl
import pytest
import torch

import bulwarq as bq
from bulwarq.data import read_inputs
from tests.data.samples import notes, pictures

X, Y = np.linspace([0, 10], [4, 30], 40), np.arange(40) % 2


def read(source, schema):
    inputs = read_inputs(source, schema)
    return torch.cat(list(inputs)), notes(inputs)


@pytest.fixture
def schema(saved):
    return bq.load_data(
        saved("a,b,label\n" + "".join(f"{a},{b},{y}\n" for (a, b), y in zip(X, Y, strict=True)))
    ).schema


@pytest.mark.parametrize("header", ["a,b\n", ""])
def test_rows_of_empty_cells_keep_their_place_and_empty_lines_are_no_rows(saved, schema, header):
    x, said = read(saved(f"{header},\n1,11\n\n , \n2,inf\n1e99,13\n,\n\n"), schema)
    a, b = (column.fill for column in schema.columns)
    assert torch.equal(x, torch.tensor([[a, b], [1, 11], [a, b], [2, b], [a, 13], [a, b]]))
    assert ("Filled 6 empty cells" in said, "Filled 2 infinite cells" in said) == (True, True)


def test_the_blank_row_below_a_title_is_not_answered(saved, schema):
    assert read(saved("Survey,\n,\n1,11\n2,12\n"), schema)[0].tolist() == [[1, 11], [2, 12]]


def test_a_last_column_that_is_empty_throughout_is_still_a_column(saved, schema):
    assert read(saved("1,\n2,\n"), schema)[0].tolist() == [[a, schema.columns[1].fill] for a in (1, 2)]


def test_an_empty_row_of_a_sheet_keeps_its_place(tmp_path, schema):
    book = openpyxl.Workbook()
    for row in (["a", "b"], [1, 11], [], [2, 12], [], [None, None]):
        book.active.append(row)
    book.save(tmp_path / "new.xlsx")
    assert read(tmp_path / "new.xlsx", schema)[0][:, 1].tolist() == [11, schema.columns[1].fill, 12]


def test_rows_far_outside_the_training_range_are_answered_and_counted(saved, schema):
    x, said = read(saved("a,b\n1,11\n6,35\n2,1100\n2,-900\n"), schema)
    assert x[:, 1].tolist() == [11, 35, 1100, -900]
    assert "2 rows far outside the training range of 'b' (first: row 3," in said
    assert read(X, schema)[1] == ""


def test_a_model_with_bounds_and_no_fills_answers_every_row():
    schema = bq.Dataset.from_arrays(X, Y, X, Y, bounds=(0, 30)).schema
    x, said = read(np.array([[1, np.nan], [-0.5, 12], [3, 30]]), schema)
    assert x.tolist() == [[1, 20], [-0.5, 12], [3, 30]]
    assert ("Filled 1 empty" in said, "1 row far outside" in said) == (True, True)


def test_images_on_another_scale_are_pointed_out():
    images, labels = pictures(30)
    assert "30 rows far outside" in read(images.astype(float), bq.load_data((images, labels)).schema)[1]


def test_the_options_of_training_serve_for_rows_without_the_label(birds):
    schema = bq.load_data(birds, label="class").schema
    assert sum(map(len, read_inputs(birds.drop(columns="class"), schema, label="class"))) == len(birds)
