"""The rules for arrays with several units. Importing this registers them."""

from . import (  # noqa: F401
    elementwise,
    functions,
    indexing,
    linalg,
    matrix_functions,
    products,
    reductions,
    shape,
)
