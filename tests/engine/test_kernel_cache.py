import errno
import os
import resource
import shutil
import signal
import tempfile
from contextlib import contextmanager

import numba
import numpy as np
import pytest

from bulwarq.engine.compilation import entry_point

DAMAGES = {
    "empty": lambda data: b"",
    "truncated": lambda data: data[: len(data) // 2],
    "garbage": lambda data: np.random.default_rng(0).bytes(len(data)),
    "zeroed inside": lambda data: data[: len(data) // 4] + bytes(64) + data[len(data) // 4 + 64 :],
}


def triple(x):
    return 3 * x


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return tmp_path


def compiles(value=2, kernel=None):
    """Call the kernel as a new process would, and say whether it had to be compiled."""
    kernel = kernel or entry_point(triple)
    assert kernel(value) == 3 * value
    return bool(kernel.stats.cache_misses)


@contextmanager
def room_for(size):
    """No file can grow past `size` bytes, as on a full disk."""
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)
@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
def test_a_damaged_file_is_compiled_again_and_replaced(folder, pattern, damage):
    assert [compiles(), compiles()] == [True, False]
    (path,) = folder.rglob(pattern)
    path.write_bytes(damage(path.read_bytes()))
    assert [compiles(), compiles()] == [True, False]


def test_a_full_disk_only_costs_the_compilation():
    with room_for(0):
        assert [compiles(), compiles()] == [True, True]
    assert [compiles(), compiles()] == [True, False]


def test_a_disk_with_room_for_the_index_alone_does_not_mix_up_kernels(folder):
    compiles(2)
    (index,) = folder.rglob("*.nbi")
    room = index.stat().st_size + 200
    index.unlink()
    with room_for(room):
        compiles(0.5)
    assert index.exists()  # and it names the file that still holds the kernel for integers
    assert compiles(0.5)


def test_folders_that_are_read_only_from_the_start_or_from_later_on(monkeypatch):
    def refuse(*args, **options):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    earlier = entry_point(triple)
    monkeypatch.setattr(tempfile, "TemporaryFile", refuse)  # file modes would not stop root
    assert [compiles(kernel=earlier), compiles(), compiles()] == [True, True, True]


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
def test_a_file_that_can_be_neither_read_nor_replaced(folder, pattern):
    compiles()
    (path,) = folder.rglob(pattern)
    path.unlink()
    path.mkdir()
    assert compiles()
    shutil.rmtree(path.parent)
    assert [compiles(), compiles()] == [True, False]
