"""Opening files that may be damaged, or unpack to far more than their size."""

import gzip
import io
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TextIO, cast

from bulwarq.data import limits
from bulwarq.errors import BulwarqError, FileError, option


@contextmanager
def reading(path: Path | str, kind: str) -> Iterator[None]:
    """Turn a parser's failure into a `FileError`. Given damaged bytes, parsers raise nearly anything."""
    try:
        yield
    except BulwarqError:
        raise
    except UnicodeDecodeError as error:
        raise FileError(
            f"{path} is not text in the encoding that was named, or in UTF-8 if none was. Name its encoding, "
            f"as in {option('encoding', 'cp1252')}, or save it again as UTF-8 ('CSV UTF-8' in Excel)."
        ) from error
    except Exception as error:
        reason = repr(str(error) or type(error).__name__)[1:-1][:200].rstrip(".")
        raise FileError(
            f"Cannot read {path} as {kind}: {reason}. Check the file, or save it again."
        ) from error


def open_bytes(path: Path) -> BinaryIO:
    """Open a file that may be gzipped. Gzip states no size that can be trusted, so it is measured."""
    if path.suffix.lower() != ".gz":
        return path.open("rb")
    with gzip.open(path) as file:
        while file.read(16 * io.DEFAULT_BUFFER_SIZE):
            limits.check_bytes(file.tell(), f"{path}, unpacked,")
    return cast(BinaryIO, gzip.open(path))


def open_text(path: Path, encoding: str | None) -> TextIO:
    return io.TextIOWrapper(open_bytes(path), encoding or "utf-8-sig")


def open_zip(path: Path) -> zipfile.ZipFile:
    """Open an archive. Python reads no member past the size that it states."""
    with zipfile.ZipFile(path) as archive:
        limits.check_bytes(sum(member.file_size for member in archive.infolist()), f"{path}, unpacked,")
    return zipfile.ZipFile(path)


def is_hidden(name: str) -> bool:
    """Whether a file or folder is one that operating systems and editors leave behind."""
    return name.startswith((".", "__MACOSX", "~$")) or name.lower() in ("thumbs.db", "desktop.ini")
