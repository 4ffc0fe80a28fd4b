"""A pytest plugin for a release's own tests, which expects the listed ones to fail.

`differences.toml` gives each such test, and the reason that it breaks no promise.
"""

import fnmatch
import tomllib
from pathlib import Path

import pytest


def pytest_collection_modifyitems(items):
    listed = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
    for item in items:
        for test, reason in listed.items():
            if fnmatch.fnmatchcase(item.nodeid, "*/" + test.replace("[", "[[]")):
                item.add_marker(pytest.mark.xfail(reason=reason, strict=False))
