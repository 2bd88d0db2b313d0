"""Images that come as arrays, or as the rows of a table."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.ndimage import gaussian_filter

import bulwarq as bq
from bulwarq.data import load_audit_data, read_inputs
from tests.data.samples import assert_same_rows, image_file, notes

RANDOM, Y = np.random.default_rng(0), np.arange(60) % 2


def blurred(shape, sigma):
    values = gaussian_filter(RANDOM.normal(size=(60, *shape)), (0, *sigma))
    return (255 * (values - values.min()) / np.ptp(values)).astype("u1")


GREY = blurred((12, 12), (1, 1))


def table(images):
    return pd.DataFrame(images.reshape(60, -1)).add_prefix("v").assign(label=Y)


@pytest.mark.parametrize(
    "images",
    [GREY, GREY / 255, GREY > 128, blurred((3, 10, 10), (1, 1, 1)), blurred((10, 10, 3), (1, 1, 1))],
    ids=["bytes", "fractions", "black and white", "planes", "interleaved"],
)
def test_a_table_of_pixels_is_the_images_that_it_holds(saved, images):
    images = images.astype(int) if images.dtype == bool else images
    data, expected = bq.load_data(path := saved(table(images))), bq.load_data((images, Y))
    assert_same_rows(data, expected)
    assert (data.bounds, data.schema.fixed_features) == ((0, 1), ())
    for schema in (data.schema, expected.schema)[: 1 if images.shape[-1] == 3 else 2]:
        for source in (path, (images, Y)):
            assert_same_rows(load_audit_data(source, schema), expected)
    shuffled = read_inputs(table(images).iloc[:, ::-1], data.schema)
    assert torch.equal(next(iter(shuffled)), next(iter(read_inputs(images, data.schema))))


def test_pixels_whose_white_is_unknown_keep_their_units():
    data = bq.load_data(table(GREY // 16))
    assert (data.bounds, data.x_train.shape[1:], data.x_train.max() > 12) == ((0, np.inf), (12, 12), True)
    assert_same_rows(load_audit_data(table(GREY // 16), data.schema), data)


@pytest.mark.parametrize(
    "values",
    [
        blurred((144,), (6,)),
        RANDOM.integers(0, 2, (60, 256)),
        RANDOM.integers(0, 3, (60, 1)) + RANDOM.integers(1, 4, (60, 100)),
        blurred((8, 8), (2, 0)),
        GREY * 1.5,
    ],
    ids=["spectra", "fingerprints", "questionnaire", "sensors over time", "measurements"],
)
def test_other_wide_tables_stay_columns(values):
    assert bq.load_data(table(values)).x_train.ndim == 2


def test_a_user_can_say_what_a_table_holds():
    assert bq.load_data(table(GREY), keep="v0").x_train.shape[1:] == (144,)
    assert bq.load_data(table(GREY), fixed="v13").schema.fixed_features == (13,)
    wide = GREY[:, :4]
    assert_same_rows(bq.load_data(table(wide), image_size=(4, 12)), bq.load_data((wide, Y)))


def test_flattened_black_and_white_images_are_not_flags():
    assert bq.load_data(((GREY > 128).reshape(60, -1), Y)).schema.fixed_features == ()


def test_arrays_and_tables_are_resized_as_image_files_are(saved, tmp_path):
    for row, image in enumerate(GREY):
        saved(image_file(image), f"images/{Y[row]}/{row}.png")
    expected = bq.load_data(tmp_path / "images", image_size=(6, 4))
    for source in ((GREY, Y), table(GREY)):
        data = bq.load_data(source, image_size=(6, 4))
        assert sorted(data.x_test.tolist()) == sorted(expected.x_test.tolist())
        assert "Resized 60 images to 4 x 6" in notes(data)
        assert_same_rows(load_audit_data(source, data.schema), data)


def test_floats_in_colour_are_resized_in_their_own_units():
    images = np.broadcast_to(RANDOM.normal(size=(60, 1, 1, 3)), (60, 8, 8, 3))
    data = bq.load_data((images, Y, images, Y), image_size=2)
    assert data.x_test.numpy() == pytest.approx(images[:, :2, :2].transpose(0, 3, 1, 2))
    assert torch.equal(next(iter(read_inputs(images, data.schema))), data.x_test)
