"""Files of arrays: IDX, npy, npz, HDF5 and MATLAB's, and which reader a name calls for."""

import math
import struct
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from bulwarq.data.limits import check_bytes, check_shape
from bulwarq.data.readers.access import open_bytes, open_zip, reading
from bulwarq.data.readers.parts import Arrays, role_of
from bulwarq.errors import FileError

_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_BLOCK = 2**24


def read_idx(path: Path) -> Arrays:
    """Read MNIST's format: two zero bytes, a type, a rank, the sizes, then big-endian values."""
    with reading(path, "an IDX file"), open_bytes(path) as file:
        zeros, code, rank = struct.unpack(">HBB", file.read(4))
        if zeros or code not in _IDX_TYPES:
            raise ValueError("it does not start like one")
        shape = struct.unpack(f">{rank}I", file.read(4 * rank))
        array = _values(file, shape, np.dtype(_IDX_TYPES[code]), path.name).reshape(shape)
    is_transposed = rank == 3 and path.name.startswith("emnist")
    return {path.name: array.swapaxes(1, 2) if is_transposed else array}


def read_npy(path: Path) -> Arrays:
    with reading(path, "a NumPy file"), open_bytes(path) as file:
        return {path.name: _npy(file, str(path))}


def read_npz(path: Path) -> Arrays:
    """A lone array that was saved without a key takes the name of its file."""
    with reading(path, "a NumPy archive"), open_zip(path) as archive:
        arrays = {}
        for member in archive.namelist():
            with archive.open(member) as file:
                arrays[member.removesuffix(".npy")] = _npy(file, f"{member!r} in {path}")
    return {path.name: arrays["arr_0"]} if list(arrays) == ["arr_0"] else arrays


def read_hdf5(path: Path) -> Arrays:
    """Read every array. Links and storage that point to other files are never followed."""
    import h5py

    with reading(path, "an HDF5 file"), h5py.File(path, "r", locking=False) as file:
        nodes: dict[str, Any] = {}
        file.visititems(nodes.__setitem__)
        nodes = {name: node for name, node in nodes.items() if isinstance(node, h5py.Dataset) and node.shape}
        for name, node in nodes.items():
            what = f"{name!r} in {path}"
            if node.external or node.is_virtual:
                raise FileError(f"{what} keeps its values in other files. Save them in this one.")
            check_shape(node.shape, what)
            check_bytes(math.prod(node.chunks or ()) * node.dtype.itemsize, f"A chunk of {what}")
            if node.size and not node.id.get_storage_size():
                raise FileError(f"{what} was never written. Save the file again.")
        check_bytes(sum(node.nbytes for node in nodes.values()), f"{path}, unpacked,")
        return {name: node[()] for name, node in nodes.items()}


def read_mat(path: Path) -> Arrays:
    """MATLAB has no vectors, and its users keep samples along the first axis or the last."""
    from scipy.io import loadmat, whosmat

    with reading(path, "a MATLAB file of version 7 or earlier"), open_bytes(path) as file:
        shapes = {name: shape for name, shape, _ in whosmat(file)}
        check_shape((sum(map(math.prod, shapes.values())), 1), str(path))
        found = loadmat(file, simplify_cells=True)
        arrays = {name: _dense(found[name]) for name in shapes}
    roles = {name: role_of(name) if len(shapes) > 1 else "inputs" for name in shapes}
    counts = {max(shape) for name, shape in shapes.items() if roles[name] == "labels"}
    for name, shape in shapes.items():
        array = arrays[name].reshape(shape) if roles[name] == "inputs" else arrays[name]
        is_last = roles[name] and shape[0] not in counts and shape[-1] in counts
        arrays[name] = np.moveaxis(array, -1, 0) if is_last else array
    return arrays


def _dense(values: Any) -> NDArray[Any]:
    if hasattr(values, "check_format"):  # sparse: SciPy would follow a damaged index out of its memory
        values.check_format()
        values = values.toarray()
    array = np.asarray(values)
    return (
        array.astype(str) if array.dtype == object and all(isinstance(v, str) for v in array.flat) else array
    )


def array_reader(path: Path) -> Callable[[Path], Arrays] | None:
    """Return the reader that a file's name calls for, if any."""
    name = path.name.lower().removesuffix(".gz")
    if name.endswith(("ubyte", ".idx")):
        return read_idx
    readers = {".npy": read_npy, ".npz": read_npz, ".h5": read_hdf5, ".hdf5": read_hdf5, ".mat": read_mat}
    return readers.get(Path(name).suffix)


def _npy(file: IO[bytes], what: str) -> NDArray[Any]:
    """Unlike `np.load`, believe the header only as far as there are bytes to back it."""
    major, _ = np.lib.format.read_magic(file)
    read_header = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
    shape, fortran, dtype = read_header(file)
    if dtype.hasobject:
        raise FileError(f"{what} holds pickled objects, which could run code. Save it as numbers or text.")
    return _values(file, shape, dtype, what).reshape(shape, order="F" if fortran else "C")


def _values(file: IO[bytes], shape: tuple[int, ...], dtype: np.dtype[Any], what: str) -> NDArray[Any]:
    check_shape(shape, what)
    size, content = math.prod(shape) * dtype.itemsize, bytearray()
    check_bytes(size, what)
    while len(content) <= size and (block := file.read(min(_BLOCK, size + 1 - len(content)))):
        content += block
    if len(content) != size:
        raise ValueError(f"its length does not fit the shape {shape} that its header gives")
    return np.frombuffer(content, dtype)
