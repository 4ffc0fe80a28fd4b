"""Settings shared by every test in the workspace."""

from pathlib import Path

import jax
import pytest

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)
# Most programs here run once, so optimising them would take most of the time. The
# manual's pages, the examples and the benchmarks run in processes that do optimise.
jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture(scope="module", autouse=True)
def _bounded_memory():
    """Drop each module's compiled programs, which would add up to gigabytes."""
    yield
    jax.clear_caches()


@pytest.fixture(scope="session")
def repository():
    """The root of the checkout."""
    return Path(__file__).parent
