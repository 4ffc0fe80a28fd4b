"""Settings shared by every test in the workspace."""

from pathlib import Path

import jax
import pytest

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)


@pytest.fixture(scope="session")
def repository():
    """The root of the checkout."""
    return Path(__file__).parent
