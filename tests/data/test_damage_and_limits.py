import gzip
import io
import struct
import tracemalloc
import zipfile

import h5py
import numpy as np
import pandas as pd
import pytest

import bulwarq as bq
from bulwarq.data import limits
from bulwarq.errors import FileError, LimitError
from tests.data.samples import idx, image_file, pictures

X, Y = pictures(12)
FRAME = pd.DataFrame({"a": np.arange(12) / 7, "b": list("ppqq") * 3, "label": Y})


def written(write):
    write(file := io.BytesIO())
    return file.getvalue()


def zipped(members):
    def write(file):
        with zipfile.ZipFile(file, "w") as archive:
            for name, content in members.items():
                archive.writestr(zipfile.ZipInfo(name), content)

    return written(write)


def hdf5(file, **options):
    with h5py.File(file, "w") as root:
        root.create_dataset("x", **{"data": X, "compression": "gzip"} | options)
        root["y"] = Y


def npy(array):
    return written(lambda file: np.save(file, array))


FILES = {
    "images-idx3-ubyte": lambda: idx(X),
    "images-idx3-ubyte.gz": lambda: gzip.compress(idx(X), mtime=0),
    "images.npy": lambda: npy(X),
    "a.npz": lambda: zipped({"x.npy": npy(X), "y.npy": npy(Y)}),
    "a.h5": lambda: written(hdf5),
    "a.zip": lambda: zipped({f"{Y[row]}/{row}.png": image_file(X[row]) for row in range(6)}),
    "a.csv": lambda: FRAME.to_csv(index=False).encode(),
    "a.parquet": FRAME.to_parquet,
    "a.xlsx": lambda: written(FRAME.to_excel),
}


def damaged(content, random):
    content, place = bytearray(content), int(len(content) * random.random() ** random.choice([1, 3]))
    match random.integers(4):
        case 0:
            del content[place:]
        case 1:
            content[place] ^= 1 << random.integers(8)
        case 2:
            content[place : place + 4] = b"\x7f\xff\xff\xff"
        case _:
            content[place:place] = (
                random.choice(list(b'\n",;.-0e \0'), random.integers(1, 4)).astype("u1").tobytes()
            )
    return bytes(content)


@pytest.fixture
def peak_bytes():
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()


@pytest.mark.parametrize("name", FILES)
def test_a_damaged_file_loads_or_gives_our_error(saved, name):
    for labels in ("labels-idx1-ubyte", "labels-idx1-ubyte.gz", "labels.npy"):
        saved({"e": idx(Y), "z": gzip.compress(idx(Y)), "y": npy(Y)}[labels[-1]], labels)
    content, random, n_refused = FILES[name](), np.random.default_rng(0), 0
    assert len(bq.load_data(saved(content, name)).x_test) == 3
    for _ in range(60):
        try:
            assert bq.load_data(saved(damaged(content, random), name)).x_train.isfinite().all()
        except bq.BulwarqError:
            n_refused += 1
    assert n_refused > 6


def huge_npy(shape):
    about = {"descr": "<f4", "fortran_order": False, "shape": shape}
    return written(lambda file: np.lib.format.write_array_header_1_0(file, about))


@pytest.mark.parametrize(
    ("name", "content", "error"),
    [
        ("a.idx", struct.pack(">4I", 0x803, 2**31, 28, 28), LimitError),
        ("a.idx", struct.pack(">4I", 0x803, 500_000, 28, 28), FileError),
        ("a.npz", zipped({"x.npy": huge_npy((10**6, 500))}), FileError),
        ("a.npz", zipped({"x.npy": huge_npy((2, 10**6))}), LimitError),
        ("a.h5", written(lambda file: hdf5(file, data=None, shape=(10**9, 99), dtype="f4")), LimitError),
        ("a.h5", written(lambda file: hdf5(file, data=None, shape=(10**6, 99), dtype="f4")), FileError),
        ("a.zip", zipped({"cat/1.pgm": b"P5 9000 9000 255 "}), LimitError),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_header_that_claims_too_much_allocates_nothing(saved, peak_bytes, name, content, error):
    with pytest.raises(error):
        bq.load_data(saved(content, name))
    assert peak_bytes() < 40e6


def test_a_file_past_the_size_limit_is_not_read(tmp_path):
    with (tmp_path / "a.csv").open("wb") as file:
        file.truncate(limits.MAX_BYTES + 1)
    with pytest.raises(LimitError, match="2 GiB"):
        bq.load_data(tmp_path / "a.csv")


@pytest.mark.parametrize("name", ["a.csv.gz", "a.npz", "a.zip", "a.xlsx"])
def test_what_unpacks_past_the_limit_is_refused(saved, monkeypatch, name):
    monkeypatch.setattr(limits, "MAX_BYTES", 10**5)
    path = saved(gzip.compress(b"1,2\n" * 10**5), name)
    if not name.endswith("gz"):
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("cat/x.png", bytes(10**6))
    with pytest.raises(LimitError, match="unpacked"):
        bq.load_data(path)


def test_too_many_columns_categories_or_classes(saved):
    with pytest.raises(LimitError, match="features per row"):
        bq.load_data(saved("1," * (limits.MAX_FEATURES + 1) + "1\n"))
    table = pd.DataFrame(
        {"town": [f"town {row % 1001}" for row in range(3003)], "label": np.arange(3003) % 2}
    )
    with pytest.raises(LimitError, match="'town' has 1,001 categories"):
        bq.load_data(table)
    with pytest.raises(LimitError, match="1,001 different values"):
        bq.load_data(table, label="town")
