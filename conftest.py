"""Settings shared by every test in the workspace."""

import gc
import os
import re
import uuid
from pathlib import Path

import jax
import jax.extend
import pytest
from jax._src import compiler, lru_cache, util
from jax._src.interpreters import mlir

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


def _speed_up_jax_0_10():
    """Halve the time that it takes to compile a small program."""
    default_options = compiler.get_compile_options

    def get_compile_options(*args, **kwargs):
        options = default_options(*args, **kwargs)
        if jax.config.read("jax_disable_most_optimizations"):
            options.env_option_overrides += [
                ("xla_cpu_use_fusion_emitters", False),
                ("xla_cpu_parallel_codegen_split_count", 1),
            ]
        return options

    compiler.get_compile_options = get_compile_options
    # Later versions reuse MLIR's context too. A nested lowering needs its own.
    fresh = mlir.make_ir_context
    shared = util.cache(trace_context_in_key=False)(fresh)
    mlir.make_ir_context = lambda: fresh() if mlir.ir.Context.current else shared()


def pytest_configure(config):
    if jax.__version_info__ < (0, 11):
        _speed_up_jax_0_10()
    # Many tests compile the same small programs, so all workers and runs share them on
    # disk. JAX writes in place, where another worker could read half a file.
    lru_cache.LRUCache.put = _put_atomically
    settings = {
        "jax_compilation_cache_dir": str(config.cache.mkdir("jax")),
        "jax_persistent_cache_min_compile_time_secs": 0,
        "jax_persistent_cache_min_entry_size_bytes": -1,
    }
    for name, value in settings.items():
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)  # For the processes that tests start.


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
    """Drop the compiled programs now and then. They would add up to gigabytes."""
    # Neither the collector nor JAX's leak checker need walk what is there already.
    gc.collect()
    gc.freeze()
    yield
    if len(jax.extend.backend.get_backend().live_executables()) > 1500:
        jax.clear_caches()
        gc.unfreeze()


@pytest.fixture(scope="module")
def optimised():
    """Turns XLA's optimisations on, which reorder arithmetic and test our barriers."""
    jax.config.update("jax_disable_most_optimizations", False)
    jax.clear_caches()  # The setting is no part of their keys.
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture(scope="session")
def repository():
    """The root of the checkout."""
    return Path(__file__).parent
