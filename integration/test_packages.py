"""The packages stay apart, and say so when PyPI's quax is in the way."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
DOMAINS = ["quax_units", "quax_sparse", "quax_lora"]


def imports(package):
    """Each source file of a package, with each dotted name that it imports."""
    for path in ROOT.glob(f"packages/*/src/{package}/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from ((path, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield from (
                    (path, f"{node.module}.{alias.name}") for alias in node.names
                )


@pytest.mark.parametrize("package", DOMAINS)
def test_domain_package_imports_no_sibling_and_nothing_private(package):
    for path, name in imports(package):
        top, *rest = name.split(".")
        assert top == package or top not in DOMAINS, (path, name)
        assert top == package or not any(part[0] == "_" for part in rest), (path, name)


def test_one_module_of_core_holds_the_private_imports():
    assert {path.name for path, name in imports("quax") if "._" in name} == {
        "_compat.py"
    }


def test_rules_name_primitives_that_jax_has():
    """A rule for a name that JAX has dropped would silently never apply."""
    program = f"""
import quax
from quax._jax.primitives import named
quax.primitive = lambda name: next(iter(named(name)), None)
import {", ".join(DOMAINS)}, quax.examples.hijax, quax.examples.zero
import quax.examples.unitful
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def import_beside_pypi_quax(package, folder, replaced):
    metadata = folder / "quax-0.4.6.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(
        "Metadata-Version: 2.1\nName: quax\nVersion: 0.4.6\n"
    )
    if replaced:
        (folder / "quax").mkdir()
        (folder / "quax" / "__init__.py").touch()
    return subprocess.run(
        [sys.executable, "-c", f"import {package}"],
        env={**os.environ, "PYTHONPATH": str(folder)},
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize("package", DOMAINS)
def test_import_fails_clearly_when_pypi_quax_has_won(package, tmp_path):
    done = import_beside_pypi_quax(package, tmp_path, replaced=True)
    assert "ImportError: Both quax-core and PyPI's quax 0.4.6" in done.stderr


def test_import_warns_when_ours_has_won(tmp_path):
    done = import_beside_pypi_quax("quax_sparse", tmp_path, replaced=False)
    assert done.returncode == 0
    assert "UserWarning: Both quax-core and PyPI's quax 0.4.6" in done.stderr
