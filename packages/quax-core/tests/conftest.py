"""Core's tests run with JAX's tracer-leak checker on."""

import jax
import pytest


@pytest.fixture(autouse=True)
def _check_tracer_leaks(request):
    # The checker turns JAX's caches off, so tests of caching must opt out.
    with jax.check_tracer_leaks("unchecked_leaks" not in request.keywords):
        yield
