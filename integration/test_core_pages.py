"""The manual's tables of hooks and folders follow the code."""

import re
from pathlib import Path

import quax

ROOT = Path(__file__).parent.parent


def page(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def test_the_table_of_hooks_has_every_hook():
    section = page("writing-a-type.md").partition("| hook |")[2].partition("\n\n")[0]
    listed = {
        name
        for row in section.splitlines()[2:]
        for name in row.split("|")[1].split(",")
    }
    hooks = {f"`{name}`" for name in vars(quax.Value) if not name.startswith("_")}
    assert set(map(str.strip, listed)) == hooks - {"`aval`", "`materialise`"}


def test_the_architecture_page_follows_the_folders():
    named = set(re.findall(r"`([\w/]+(?:/|\.py))`", page("architecture.md")))
    packages = ROOT / "packages"
    for path in named:
        assert any(packages.glob(f"*/**/{path}")), path
    folders = {f"{p.parent.name}/" for p in packages.glob("*/src/*/_*/__init__.py")}
    assert folders and folders <= named
