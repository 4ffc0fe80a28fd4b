"""Fixtures for the tests of quax-units."""

import jax
import pytest


@pytest.fixture(scope="module")
def quick_compilation():
    """For tests that compile hundreds of tiny programs, and run each once."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
