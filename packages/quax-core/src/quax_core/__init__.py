"""Importing this checks that `import quax` will give quax-core.

The `quax` on PyPI installs into the same folder, and the later install silently wins.
This module lies outside that folder so that it survives. A package built on quax-core
imports it first.
"""

import importlib.metadata
import importlib.util
import pathlib
import warnings

__all__: list[str] = []

_REMEDY = (
    "Run `pip uninstall quax`, then install quax-core again with `--force-reinstall "
    "--no-deps`. Packages that ask for PyPI's quax, such as unxt, run on quax-core."
)


def _is_ours() -> bool:
    origin = getattr(importlib.util.find_spec("quax"), "origin", None)
    return origin is not None and b"_IS_QUAX_CORE" in pathlib.Path(origin).read_bytes()


def _check() -> None:
    try:
        version = importlib.metadata.version("quax")
    except importlib.metadata.PackageNotFoundError:
        clash = None
    else:
        clash = f"Both quax-core and PyPI's quax {version} are installed"
    if not _is_ours():
        cause = clash or "PyPI's quax was installed or removed after quax-core"
        raise ImportError(f"{cause}, and has replaced quax-core's files. {_REMEDY}")
    if clash:
        message = (
            f"{clash}. They share the `quax` folder, so either may break the other."
        )
        warnings.warn(f"{message} {_REMEDY}", stacklevel=2)


_check()
