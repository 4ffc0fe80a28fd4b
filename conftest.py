"""Settings shared by every test in the workspace."""

import gc
import re
import uuid
from pathlib import Path

import jax
import pytest
from jax._src import lru_cache

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)
# Most programs here run once, so optimising them would take most of the time. The
# manual's pages, the examples and the benchmarks run in processes that do optimise.
jax.config.update("jax_disable_most_optimizations", True)
# Tracing makes many short-lived objects, and each full collection walks all of JAX.
gc.set_threshold(50_000)


def _put_atomically(cache, key, value):
    draft = cache.path / f"{key}.{uuid.uuid4()}"
    draft.write_bytes(value)
    draft.replace(cache.path / f"{key}{lru_cache._CACHE_SUFFIX}")


def pytest_configure(config):
    # Many tests compile the same small programs, so all workers and runs share them on
    # disk. JAX writes in place, where another worker could read half a file.
    lru_cache.LRUCache.put = _put_atomically
    jax.config.update("jax_compilation_cache_dir", str(config.cache.mkdir("jax")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_persistent_cache_min_entry_size_bytes", -1)


def pytest_addoption(parser):
    parser.addoption("--without", help="leave out the files that import this package")


def _is_left_out(path, config):
    package = config.getoption("without")
    if not package or path.suffix not in (".py", ".md"):
        return False
    return re.search(rf"^(from|import) {package}\b", path.read_text("utf-8"), re.M)


def pytest_ignore_collect(collection_path, config):
    return True if _is_left_out(collection_path, config) else None


def pytest_collection_modifyitems(config, items):
    for item in items:
        page = getattr(item, "callspec", None) and item.callspec.params.get("page")
        if page and _is_left_out(page, config):
            item.add_marker(pytest.mark.skip(reason="needs a package left out"))


@pytest.fixture(scope="module", autouse=True)
def _bounded_memory():
    """Drop each module's compiled programs, which would add up to gigabytes."""
    yield
    jax.clear_caches()


@pytest.fixture(scope="session")
def repository():
    """The root of the checkout."""
    return Path(__file__).parent
