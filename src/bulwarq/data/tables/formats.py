"""Tables whose columns have names and types of their own: Parquet, data frames, ARFF and LIBSVM."""

import io
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from bulwarq.data.limits import check_bytes, check_shape
from bulwarq.data.names import numbered
from bulwarq.data.options import ReadOptions
from bulwarq.data.readers.access import open_bytes, open_text, reading
from bulwarq.data.tables.table import Chunk, Table, chunk_rows, column_names


def read_parquet(path: Path, options: ReadOptions) -> Table:
    import pyarrow.parquet as pq

    with reading(path, "a Parquet file"), pq.ParquetFile(path) as file:
        names, about = file.schema_arrow.names, file.metadata
        check_shape((about.num_rows, len(names)), str(path))
        check_bytes(
            sum(about.row_group(i).total_byte_size for i in range(about.num_row_groups)), f"{path}, unpacked,"
        )

    def batches() -> Iterator[pa.RecordBatch]:
        with reading(path, "a Parquet file"), pq.ParquetFile(path) as file:
            for batch in file.iter_batches(chunk_rows(len(names))):
                batch.validate(full=True)
                yield batch

    return _from_batches(str(path), names, batches(), options)


def read_frame(frame: Any, options: ReadOptions) -> Table:
    """Read a pandas DataFrame. Its index is not a column."""
    columns = [
        pa.array(series if series.dtype.kind in "iuf" else series.astype("string"), from_pandas=True)
        for _, series in frame.items()
    ]
    return _from_columns("The data frame", list(map(str, frame.columns)), columns, options)


def read_arff(path: Path, options: ReadOptions) -> Table:
    """Read Weka's format, which declares the columns that are categories."""
    from scipy.io import arff

    with (
        reading(path, "a dense ARFF file of numbers and ASCII categories"),
        open_text(path, options.encoding) as file,
    ):
        # SciPy knows single quotes only if the first row has some, and double ones always.
        text = re.sub(r"""(?<![^,{\s])'([^'"\\\n]*)'(?= *[,}\n])""", r'"\1"', file.read() + "\n")
        rows, about = arff.loadarff(io.StringIO(text))
        columns = [
            pa.array(rows[name].astype(float if rows[name].dtype.kind == "f" else str)) for name in about
        ]
    table = _from_columns(str(path), [name.strip("'\"") for name in about], columns, options)
    return replace(
        table, categorical=[place for place, kind in enumerate(about.types()) if kind == "nominal"]
    )


def read_libsvm(path: Path, options: ReadOptions) -> Table:
    """Name each column by its index in the file, so that files which skip some zeros still line up."""
    from sklearn.datasets import load_svmlight_file

    with reading(path, "a LIBSVM file"), open_bytes(path) as file:
        sparse, labels = load_svmlight_file(file, zero_based=True)
    expected = [
        int(found[1]) for name in options.expected if (found := re.fullmatch(r"feature (\d{1,6})", name))
    ]
    first, end = min([1, sparse.indices.min(initial=1), *expected]), max([sparse.shape[1] - 1, *expected]) + 1
    check_shape((len(labels), end - first), str(path))
    sparse.resize(len(labels), end)
    names = ["label", *(f"feature {index}" for index in range(first, end))]
    return _from_columns(str(path), names, [labels, *sparse.toarray(order="F").T[first:]], options)


def _from_columns(name: str, names: list[str], columns: list[Any], options: ReadOptions) -> Table:
    cells = pa.table(columns, numbered(len(names)))
    check_shape(cells.shape, name)
    return _from_batches(name, names, cells.to_batches(chunk_rows(len(names))), options)


def _from_batches(
    name: str, names: list[str], batches: Iterable[pa.RecordBatch], options: ReadOptions
) -> Table:
    def chunks() -> Iterator[Chunk]:
        start = 0
        for batch in batches:
            yield Chunk(pa.Table.from_batches([batch]), start + np.arange(len(batch)))
            start += len(batch)

    notes: list[str] = []
    return Table(name, column_names(names, notes), True, chunks(), options.decimal or ".", notes=notes)
