"""Sparse arrays for unmodified JAX programs."""

import quax_core as _quax_core  # noqa: F401

from . import _rules as _rules
from ._bcoo import BCOO
from ._functions.attention import sampled_matmul, softmax
from ._functions.diagonals import diags, eye
from ._functions.eigenpairs import eigsh
from ._functions.matrix_market import read_matrix_market, write_matrix_market
from ._functions.prune import prune
from ._index.limit import dense_limit, get_dense_limit, set_dense_limit
from ._jacobians.jacobian import hessian, jacobian
from ._solve.direct import spsolve

__all__ = [
    "BCOO",
    "dense_limit",
    "diags",
    "eigsh",
    "eye",
    "get_dense_limit",
    "hessian",
    "jacobian",
    "prune",
    "read_matrix_market",
    "sampled_matmul",
    "set_dense_limit",
    "softmax",
    "spsolve",
    "write_matrix_market",
]
