"""The sparse solve in docs/examples, run as a user would."""

import re
import runpy
import subprocess
import sys
import types

import jax
import numpy as np
import pytest
import scipy.optimize
import scipy.stats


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


def example(repository, name):
    return types.SimpleNamespace(
        **runpy.run_path(str(repository / "docs/examples" / name))
    )


@pytest.mark.sweep
def test_the_plate_matches_navier(repository, tmp_path):
    plate = example(repository, "plate.py")
    with jax.enable_x64(True):
        hertz, shapes, slopes = plate.analyse(39)
        plate.draw(hertz, shapes, slopes, tmp_path / "picture.png")
        waves = (np.array([[1, 1], [2, 1], [1, 2]]) / [0.6, 0.4]) ** 2
        speed = np.sqrt(200e9 / (12 * (1 - 0.3**2) * 7850))
        np.testing.assert_allclose(hertz, np.pi / 2 * 2e-3 * speed * waves.sum(1), 3e-3)
        np.testing.assert_allclose(slopes.sum(), hertz[0] / 2, rtol=1e-8)
    assert (tmp_path / "picture.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.sweep
def test_the_random_field_is_fitted_at_the_dense_likelihoods_maximum(repository):
    field = example(repository, "random_field.py")
    with jax.enable_x64(True):
        laplacian = field.grid_laplacian(16)
        _, seen, readings = field.simulate(laplacian)
        best = np.log(list(field.fit(laplacian, seen, readings)[0].values()))
        found = float(field.misfit(best, laplacian, seen, readings)[0])

    def misfit(logarithms):
        kappa, scale, noise = np.exp(logarithms)
        root = (
            np.linalg.inv(kappa**2 * np.eye(256) + laplacian.to_scipy())[seen] * scale
        )
        normal = scipy.stats.multivariate_normal(
            cov=root @ root.T + noise**2 * np.eye(len(root))
        )
        return -normal.logpdf(readings[seen]) / len(root) - np.log(2 * np.pi) / 2

    np.testing.assert_allclose(found, misfit(best), rtol=1e-9)
    assert found < scipy.optimize.minimize(misfit, best).fun + 1e-5
