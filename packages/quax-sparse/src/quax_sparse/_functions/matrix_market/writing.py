"""Writing a Matrix Market file."""

import bz2
import gzip
import io
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import scipy.io

from ..._bcoo import BCOO
from ..._storage.conversion import to_coo
from ..._storage.storage import unwrap


def write_matrix_market(path: str | os.PathLike[str], a: BCOO) -> None:
    """Write a matrix in coordinate form, with enough digits to read it back exactly.

    A name that ends in `.gz` or `.bz2` is compressed. A file that is already there
    keeps its permissions, and is replaced only once the new one is on disk. A pipe or
    a device is refused.
    """
    if not isinstance(a, BCOO):
        raise TypeError(
            f"`write_matrix_market(path, a)` needs a BCOO, not {type(a).__name__}. "
            "Convert it with `BCOO.from_dense` or `BCOO.from_scipy`."
        )
    if a.ndim != 2:
        raise ValueError(
            f"Matrix Market holds matrices, not the shape {a.shape}. Reshape it."
        )
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(
            f"Cannot write {path}: there is no folder {target.parent}."
        )
    if target.exists() and not target.is_file():
        raise OSError(f"Cannot write {path}: it is no regular file. Give a new name.")
    compress = {".gz": gzip.compress, ".bz2": bz2.compress}.get(
        Path(path).suffix.lower(), bytes
    )
    # Nobody else can look into a temporary folder, whatever the new file's mode.
    with tempfile.TemporaryDirectory(prefix=".", dir=target.parent) as folder:
        partial = Path(folder, target.name)
        with partial.open("wb") as file:
            file.write(compress(_text(a)))
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, partial)
        partial.replace(target)


def _text(a: BCOO) -> bytes:
    matrix = to_coo(unwrap(a))
    kind = matrix.dtype.kind
    if not matrix.nnz:  # scipy would call it real.
        field = {"f": "real", "c": "complex"}.get(kind, "integer")
        banner = f"%%MatrixMarket matrix coordinate {field} general"
        return f"{banner}\n{a.shape[0]} {a.shape[1]} 0\n".encode()
    if kind in "biu" and matrix.dtype != np.uint64:
        matrix = matrix.astype(np.int64)
    text = io.BytesIO()
    scipy.io.mmwrite(text, matrix, symmetry="general")
    return text.getvalue()
