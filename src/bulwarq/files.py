"""Writing files so that a failure never damages what was there."""

import os
import tempfile
import uuid
from collections.abc import Iterable
from pathlib import Path

from bulwarq.arguments import as_path
from bulwarq.errors import FileError

PathLike = str | os.PathLike[str]


def write_atomically(path: PathLike, content: bytes) -> None:
    """Replace `path` with `content` in one step, making its folder if needed."""
    target = as_path(path).resolve()
    draft = target.parent / f".{uuid.uuid4().hex}.part"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("xb") as file:
                if target.exists():
                    draft.chmod(target.stat().st_mode)
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise FileError(f"Cannot write {path}: {error.strerror}.") from error


def check_outputs(outputs: Iterable[Path], inputs: Iterable[PathLike | None]) -> None:
    """Before any long work, refuse an output that cannot be written or that would replace an input."""
    sources = [Path(source).expanduser() for source in inputs if source is not None]
    for output in outputs:
        try:
            _check_output(output, sources)
        except OSError as error:
            raise FileError(f"Cannot write {output}: {error.strerror}. Choose another place.") from error


def _check_output(output: Path, inputs: list[Path]) -> None:
    if output.exists():
        if not output.is_file():
            raise FileError(f"{output} is a folder or a device. Give the name of a file.")
        if any(source.exists() and source.samefile(output) for source in inputs):
            raise FileError(f"{output} is an input of this command, and would be lost. Choose another name.")
        output.open("r+b").close()  # a file that its owner made read-only is not ours to replace
    folder = next(parent for parent in output.resolve().parents if parent.exists())
    tempfile.TemporaryFile(dir=folder).close()
