"""Public data sets that are fetched once, by name."""

import hashlib
import string
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from bulwarq.data.bundled import SIGNS
from bulwarq.data.readers.access import reading
from bulwarq.data.readers.arrays import read_hdf5, read_idx
from bulwarq.data.readers.parts import Arrays, from_named_arrays
from bulwarq.data.samples import Samples
from bulwarq.errors import FileError
from bulwarq.output.files import cache_folder


@dataclass(frozen=True)
class Download:
    """Where a data set is published, and how to tell that it arrived whole."""

    address: str
    files: Mapping[str, str | None]  # each with the MD5 that its publisher gives
    credit: str
    class_names: tuple[str, ...] = ()
    first_label: int = 0
    members: tuple[str, ...] = ()  # the IDX files to read, if the download is a zip
    arrays_sha256: str | None = None  # for an HDF5 file, whose bytes differ from copy to copy


_IDX = tuple(
    f"{part}-{role}-ubyte.gz" for part in ("train", "t10k") for role in ("images-idx3", "labels-idx1")
)


def _idx_files(*md5s: str) -> dict[str, str | None]:
    return dict(zip(_IDX, md5s, strict=True))


DOWNLOADS = {
    "plus-minus": Download(
        "https://datasets.cloud.pennylane.ai/datasets/h5/other/PlusMinus/",
        {"PlusMinus_PlusMinus.h5": None},
        "Wendlinger, Tscharke and Debus",
        SIGNS,
        arrays_sha256="ba30d826f4a7907f5d3652649878ca32134c6286122ac05f6187ebdccd11a5de",
    ),
    "mnist": Download(
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        _idx_files(
            "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "d53e105ee54ea40749a09fcbcd1e9432",
            "9fb629c4189551a2d022fa330f9573f3",
            "ec29112dd5afa0611ce80d1b7f02629c",
        ),
        "LeCun, Cortes and Burges",
    ),
    "fashion-mnist": Download(
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        _idx_files(
            "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "25c81989df183df01b3e8a0aad5dffbe",
            "bef4ecab320f06d8554ea6380940ec79",
            "bb300cfdad3c16e7a12a480ee83cd310",
        ),
        "Xiao, Rasul and Vollgraf",
        (
            "T-shirt/top",
            "Trouser",
            "Pullover",
            "Dress",
            "Coat",
            "Sandal",
            "Shirt",
            "Sneaker",
            "Bag",
            "Ankle boot",
        ),
    ),
    "kmnist": Download(
        "http://codh.rois.ac.jp/kmnist/dataset/kmnist/",
        _idx_files(
            "bdb82020997e1d708af4cf47b453dcf7",
            "e144d726b3acfaa3e44228e80efcd344",
            "5c965bf0a639b31b8f53240b1b52f4d7",
            "7320c461ea6c1c855c0b718fb2a4b134",
        ),
        "the Center for Open Data in the Humanities",
        ("o", "ki", "su", "tsu", "na", "ha", "ma", "ya", "re", "wo"),
    ),
    "emnist-letters": Download(
        "https://biometrics.nist.gov/cs_links/EMNIST/",
        {"gzip.zip": "58c8d27c78d21e728a6bc7b3cc06412e"},
        "Cohen, Afshar, Tapson and van Schaik",
        tuple(string.ascii_lowercase),
        first_label=1,
        members=tuple(f"gzip/emnist-letters-{name.replace('t10k', 'test')}" for name in _IDX),
    ),
}


def downloaded(name: str) -> Samples:
    """Read a data set from the cache, fetching first whatever is not there."""
    import pooch

    entry = DOWNLOADS[name]
    folder = cache_folder() / name
    for file, md5 in entry.files.items():
        if (folder / file).exists():
            continue

        def fetch(address: str, draft: str, client: Any) -> None:
            pooch.HTTPDownloader()(address, draft, client)
            if entry.arrays_sha256:  # pooch keeps the draft only if this returns
                _read(entry, Path(draft))

        try:
            pooch.retrieve(entry.address + file, md5 and f"md5:{md5}", file, folder, downloader=fetch)
        except (OSError, ValueError, FileError) as error:
            missing = [entry.address + file for file in entry.files if not (folder / file).exists()]
            raise FileError(
                f"Cannot download {name}: {_reason(error)}. Fetch {' and '.join(missing)} some other way, "
                f"put {'it' if len(missing) == 1 else 'them'} in {folder}, and run this again."
            ) from error
    arrays = {key: array for file in entry.files for key, array in _read(entry, folder / file).items()}
    samples = from_named_arrays(arrays, str(folder)).noting(f"{name} is the work of {entry.credit}.")
    if samples.labels and entry.class_names:
        return replace(samples, labels=samples.labels.named(entry.class_names, entry.first_label))
    return samples


def is_plus_minus(arrays: Arrays) -> bool:
    """Whether these are the published plus-minus arrays, under whatever file name."""
    names = {"img_train", "labels_train", "img_test", "labels_test"}
    return arrays.keys() == names and _sha256(arrays) == DOWNLOADS["plus-minus"].arrays_sha256


def _sha256(arrays: Arrays) -> str:
    """Return a checksum of the arrays' values, whatever file they came in."""
    digest = hashlib.sha256()
    for name in sorted(arrays):
        numeric = arrays[name].dtype.kind in "iuf"
        digest.update(name.encode() + (arrays[name].astype("<f4").tobytes() if numeric else b""))
    return digest.hexdigest()


def _read(entry: Download, path: Path) -> Arrays:
    if entry.members:
        with reading(path, "a zip archive"), zipfile.ZipFile(path) as archive, TemporaryDirectory() as folder:
            files = [Path(archive.extract(member, folder)) for member in entry.members]
            return {file.name: read_idx(file)[file.name] for file in files}
    if not entry.arrays_sha256:
        return read_idx(path)
    arrays = read_hdf5(path)
    with reading(path, "the published data set"):
        if _sha256(arrays) != entry.arrays_sha256:
            raise ValueError("its arrays have another checksum")
    return arrays


def _reason(error: Exception) -> str:
    if isinstance(error, OSError):
        status = getattr(getattr(error, "response", None), "status_code", None)
        return f"the server answered {status}" if status else error.strerror or "the connection failed"
    return "what arrived is not the published file"
