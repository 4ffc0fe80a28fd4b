"""Every example in the manual, the READMEs and the docstrings runs."""

import doctest
import importlib
import pkgutil
import re
from pathlib import Path

import pytest
from manual import blocks, run_in_order

ROOT = Path(__file__).parent.parent
PAGES = sorted(
    [ROOT / "README.md", *ROOT.glob("packages/*/README.md"), *ROOT.glob("docs/**/*.md")]
)
PACKAGES = ["quax", "quax_units", "quax_sparse", "quax_lora"]


def modules(package):
    """Those that import without torch. `integration/peft` checks the others."""
    path = importlib.import_module(package).__path__
    names = [package, *(m.name for m in pkgutil.walk_packages(path, f"{package}."))]
    return [name for name in names if not re.search(r"\.(_?torch|_finetune)\b", name)]


def runs_here(page):
    code = "".join(blocks(page.read_text("utf-8")))
    return code and "quax_lora.torch" not in code


@pytest.mark.sweep
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if runs_here(page)],
    ids=lambda page: page.relative_to(ROOT).as_posix(),
)
def test_python_blocks(page, tmp_path):
    """The blocks of a page run in order, as one program."""
    run_in_order(blocks(page.read_text("utf-8")), tmp_path)


def test_shell_blocks_name_what_exists():
    noxfile = (ROOT / "noxfile.py").read_text()
    sessions = {
        *re.findall(r"^def (\w+)\(session", noxfile, re.M),
        *re.findall(r'name="(.*?)"', noxfile),
    }
    for page in PAGES:
        text = page.read_text(encoding="utf-8")
        assert set(re.findall(r"noxfile\.py -s ([\w.-]*\w)", text)) <= sessions, page
        for path in re.findall(
            r"\b(?:docs|integration|packages)/[\w/-]+(?:\.py)?",
            "".join(blocks(text, "sh")),
        ):
            assert list(ROOT.glob(f"{path}*")), (page, path)


@pytest.mark.sweep
@pytest.mark.parametrize("package", PACKAGES)
def test_docstring_examples(package, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    results = [
        doctest.testmod(importlib.import_module(m), optionflags=flags)
        for m in modules(package)
    ]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0


@pytest.mark.parametrize("package", PACKAGES)
def test_every_public_name_is_in_the_reference(package):
    reference = "".join(
        page.read_text(encoding="utf-8") for page in ROOT.glob("docs/api/*.md")
    )
    listed = set(re.findall(r"^::: ([\w.]+)", reference, re.M))
    public = [m for m in modules(package) if not any(p[0] == "_" for p in m.split("."))]
    names = {
        f"{module}.{name}": id(getattr(importlib.import_module(module), name))
        for module in public
        for name in getattr(importlib.import_module(module), "__all__", ())
    }
    # An object that two modules export needs one entry, and a module needs none.
    documented = {item for name, item in names.items() if name in {*listed, *public}}
    assert documented
    assert {name for name, item in names.items() if item not in documented} == set()
