from pkgutil import resolve_name

import numba
import pytest

from tests.private_names import SOURCE, is_private, names_used

INTERNALS = SOURCE / "engine" / "numba_internals.py"

# What the module reaches through the objects that Numba hands it, and the methods that it overrides.
MEMBERS = """
    base.BaseContext.add_linking_libs base.BaseContext.call_internal_no_propagate base.BaseContext.cast
    base.BaseContext.make_array caching.CacheImpl.filename_base caching.CacheImpl.locator
    caching.FunctionCache.cache_path caching.FunctionCache.save_overload
    caching.IndexDataCacheFile._load_index caching.IndexDataCacheFile.load caching.IndexDataCacheFile.save
    caching.InTreeCacheLocator.get_source_stamp compiler.CompileResult.fndesc compiler.CompileResult.library
    types.Dispatcher.dispatcher types.Dispatcher.get_call_type
    cpu.CPUTargetOptions._nrt cpu.CPUTargetOptions.no_cfunc_wrapper cpu.CPUTargetOptions.no_cpython_wrapper
"""


def identity(x):
    return x


@pytest.mark.parametrize(
    "name", names_used(INTERNALS, "numba") + [f"numba.core.{member}" for member in MEMBERS.split()]
)
def test_numba_still_has_the_private_name(name):
    assert resolve_name(name) is not None


@pytest.mark.parametrize("name", ["_impl", "_cache_file"])
def test_a_dispatchers_cache_still_has_the_private_attribute(name, tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    assert hasattr(numba.njit(cache=True)(identity)._cache, name)


def test_no_other_module_uses_a_private_name():
    paths = set(SOURCE.rglob("*.py")) - {INTERNALS}
    names = [
        name for path in paths for library in ("numba", "llvmlite") for name in names_used(path, library)
    ]
    assert "numba.extending.intrinsic" in names
    assert not [name for name in names if is_private(name) or name.startswith("numba.core")]
