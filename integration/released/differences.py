"""A pytest plugin for a release's own tests, which expects the listed ones to fail.

`differences.toml` gives each such test, and the reason that it breaks no promise.
"""

import fnmatch
import importlib
import sys
import tomllib
from pathlib import Path

import pytest

# Private modules that an old test imports, and where they are now.
MOVED = {"quax._operation": "quax._dispatch.operation"}


def pytest_collection():
    for old, new in MOVED.items():
        sys.modules[old] = importlib.import_module(new)


def pytest_collection_modifyitems(items):
    listed = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
    for item in items:
        for test, reason in listed.items():
            if fnmatch.fnmatchcase(item.nodeid, "*/" + test.replace("[", "[[]")):
                item.add_marker(pytest.mark.xfail(reason=reason))
