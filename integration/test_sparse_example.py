"""The sparse solve in docs/examples, run as a user would."""

import re
import subprocess
import sys

import pytest


def run(repository, *args):
    script = repository / "docs" / "examples" / "sparse_solve.py"
    return subprocess.run(
        [sys.executable, script, *args], capture_output=True, text=True
    )


def test_power_network_matches_scipy(repository):
    path = repository.parent / "shared" / "matrices" / "494_bus.mtx"
    if not path.exists():
        pytest.skip("the SuiteSparse matrices are not beside this checkout")
    result = run(repository, path)
    assert result.returncode == 0, result.stderr
    assert float(re.search(r"differ by (\S+),", result.stdout)[1]) < 1e-8


def test_unsymmetric_matrix_is_refused(repository, tmp_path):
    path = tmp_path / "a.mtx"
    path.write_text("%%MatrixMarket matrix coordinate integer general\n2 2 1\n1 2 3\n")
    result = run(repository, path)
    assert result.returncode == 1
    assert "is not symmetric" in result.stderr
