"""A pytest plugin for a release's own tests, which expects the listed ones to fail.

`differences.toml` gives each such test, and the reason that it breaks no promise.
"""

import fnmatch
import sys
import tomllib
import types
from pathlib import Path

import pytest


def pytest_collection():
    """Stand in for a private module that is gone, so that its importer's tests run."""
    from quax._dispatch.operation import HANDLERS

    old = types.SimpleNamespace(HANDLERS=HANDLERS, FUNCTION_HANDLERS={})
    sys.modules["quax._operation"] = old


def pytest_collection_modifyitems(items):
    listed = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
    for item in items:
        for test, reason in listed.items():
            if fnmatch.fnmatchcase(item.nodeid, "*/" + test.replace("[", "[[]")):
                item.add_marker(pytest.mark.xfail(reason=reason))
