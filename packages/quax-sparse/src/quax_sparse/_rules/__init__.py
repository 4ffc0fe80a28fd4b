"""The rules for BCOO, by family. Importing this registers them."""

from . import (  # noqa: F401
    deferred,
    elementwise,
    functions,
    identity,
    indexing,
    linalg,
    reductions,
    shape,
    solve,
    updates,
)
