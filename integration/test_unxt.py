"""unxt, quaxed and quax-blocks, written for PyPI's quax, run unchanged on our core."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(sys.version_info < (3, 12), reason="unxt needs Python 3.12")
def test_packages_written_for_pypi_quax():
    # In a process of their own, since importing them adds rules for plain arrays.
    program = Path(__file__).parent / "packaging" / "on_our_core.py"
    done = subprocess.run([sys.executable, program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
