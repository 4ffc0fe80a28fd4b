"""The packages stay apart, and say so when PyPI's quax is in the way."""

import ast
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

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


def test_the_lock_holds_the_lowest_version_of_each_dependency():
    """So that the tests run on it. `-s peft` pins those of `[torch]` by itself."""
    locked = tomllib.loads((ROOT / "uv.lock").read_text("utf-8"))["package"]
    for path in ROOT.glob("packages/*/pyproject.toml"):
        project = tomllib.loads(path.read_text("utf-8"))["project"]
        extras = project.get("optional-dependencies", {}) | {"torch": []}
        for wanted in map(Requirement, sum(extras.values(), project["dependencies"])):
            (bound,) = (x.version for x in wanted.specifier if x.operator == ">=")
            versions = [x["version"] for x in locked if x["name"] == wanted.name]
            assert min(map(Version, versions)) == Version(bound), wanted


def files_that_match(pattern):
    return {
        path.relative_to(source).as_posix()
        for source in ROOT.glob("packages/*/src")
        for path in source.rglob("*.py")
        if re.search(pattern, path.read_text(encoding="utf-8"))
    }


def test_few_files_read_the_call_stack():
    readers = r"_getframe|currentframe|(walk_|extract_|inspect\.)stack|source_info_util"
    assert files_that_match(readers) == {
        "quax/_errors.py",  # To name the user's line,
        "quax/_jax/_compat.py",  # to import JAX's means for that,
        "quax/_jax/context.py",  # and to read JAX's own record of it.
        "quax_lora/_model/patterns.py",  # To point a warning at the user's line.
        "quax_units/_convert/restacking.py",  # To tell `vmap` from other slicing.
    }


def test_few_files_patch_another_library():
    patches = (
        r"register_post_import_hook|mock\.patch|setattr\((owner|Axes)|\.__init__ ="
        r"|^torchax\.[\w.]+ ="
    )
    assert files_that_match(f"(?m){patches}") == {
        "quax/_jax/patches.py",
        "quax/_nnx.py",
        "quax/_values/foreign.py",
        "quax/_values/serialization.py",
        "quax_lora/_base/flax.py",
        "quax_lora/_torch/environment.py",
        "quax_lora/_torch/function.py",
        "quax_units/_adapt/plots.py",
        "quax_units/_quantity/adoption.py",
        "quax_units/diffrax/_constructors.py",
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
