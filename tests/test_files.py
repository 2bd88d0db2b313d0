import os
from itertools import permutations
from pathlib import Path

import pytest

from bulwarq.errors import FileError
from bulwarq.output import files
from bulwarq.output.files import all_or_none, check_outputs, write_atomically

# How each kind of file starts, as the first release wrote it.
_PAGE = b'<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n<title>'
RELEASED = {
    files.MODEL_FILE: (Path(__file__).parent / "storage/format-1/sealed.safetensors").read_bytes(),
    files.AUDIT_RECORD: b'{"seed":0,"versions":{"bulwarq":"0.1.0","python":"3.11.7"},"format":1,"data":{',
    files.AUDIT_PAGE: _PAGE + b"Bulwarq audit: iris</title>",
    files.STUDY_PAGE: _PAGE + b"Bulwarq study: grid</title>",
    files.STUDY_TABLE: b"data,model,defense,threat,seed,measure,at,value\niris,",
}
FOREIGN = (
    b"data,model\n1,2\n",
    b'{"seed":0,"format":1}',
    _PAGE + b"My notes on a Bulwarq audit: iris</title>",
    b'\x20\0\0\0\0\0\0\0{"__metadata__":{"format":"pt"}}',
    b"\0" * 5000,
)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("failure", "raised"),
    [(OSError(28, "No space left"), FileError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_failed_write_leaves_the_earlier_file_and_nothing_else(tmp_path, monkeypatch, failure, raised):
    path = tmp_path / "model"
    path.write_bytes(b"earlier")

    def fail(_):
        raise failure

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(raised):
        write_atomically(path, b"later")
    assert path.read_bytes() == b"earlier"
    assert list(tmp_path.iterdir()) == [path]


def test_a_private_file_stays_private_and_a_link_stays_a_link(tmp_path):
    path, link = tmp_path / "model", tmp_path / "link"
    path.touch(0o600)
    link.symlink_to(path)
    write_atomically(link, b"later")
    assert (path.read_bytes(), path.stat().st_mode & 0o777, link.is_symlink()) == (b"later", 0o600, True)


def test_a_file_of_another_kind_is_left_alone(tmp_path):
    path = tmp_path / "output"
    others = [(kind, RELEASED[other]) for kind, other in permutations(RELEASED, 2)]
    for kind, content in others + [(kind, content) for kind in RELEASED for content in FOREIGN]:
        path.write_bytes(content)
        with pytest.raises(FileError, match=f"is not {kind.name}"):
            check_outputs({path: kind}, [])
        with pytest.raises(FileError, match=f"is not {kind.name}"):
            write_atomically(path, RELEASED[kind], kind)
        assert contents(tmp_path) == {"output": content}


@pytest.mark.parametrize("kind", RELEASED, ids=lambda kind: kind.name)
@pytest.mark.parametrize("length", [None, 200, 0], ids=["whole", "cut short", "empty"])
def test_a_file_of_the_same_kind_is_replaced(tmp_path, kind, length):
    (path := tmp_path / "output").write_bytes(RELEASED[kind][:length])
    write_atomically(path, b"later", kind)
    assert contents(tmp_path) == {"output": b"later"}


def test_a_file_that_holds_rows_is_never_readable_by_others(tmp_path, monkeypatch):
    (earlier := tmp_path / "earlier").touch()
    earlier.chmod(0o666)
    modes = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: modes.append(os.fstat(descriptor).st_mode & 0o777))
    for kind in files.MODEL_FILE, files.AUDIT_RECORD, files.AUDIT_PAGE:
        for path in earlier, tmp_path / "new":
            write_atomically(path, b"", kind)
            modes.append(path.stat().st_mode & 0o777)
    assert modes == [0o600] * 12


@pytest.mark.parametrize(
    ("call", "n_successes"), [("fsync", n) for n in range(4)] + [("replace", 0), ("replace", 1)]
)
def test_a_disk_that_fills_leaves_a_set_of_files_as_it_was(tmp_path, monkeypatch, call, n_successes):
    """Renaming needs room only for the two new names."""
    earlier = {"a": b"old a", "c": b"old c"}
    for name, content in earlier.items():
        (tmp_path / name).write_bytes(content)
    real, successes = getattr(os, call), iter(range(n_successes))

    def filling(*arguments):
        if next(successes, None) is None:
            raise OSError(28, "No space left on device")
        return real(*arguments)

    def write_all():
        with all_or_none():
            write_atomically(tmp_path / "a", b"new")
            with all_or_none():
                for name in "bcd":
                    write_atomically(tmp_path / name, b"new")

    with monkeypatch.context() as patch:
        patch.setattr(os, call, filling)
        with pytest.raises(FileError, match="No space left"):
            write_all()
    assert contents(tmp_path) == earlier
    write_all()
    assert contents(tmp_path) == dict.fromkeys("abcd", b"new")
