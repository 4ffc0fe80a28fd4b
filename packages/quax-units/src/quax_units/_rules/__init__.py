"""What each JAX operation does to units. Importing this registers the rules."""

from . import (  # noqa: F401
    arithmetic,
    dispatch,
    functions,
    linalg,
    logarithms,
    mixed,
    products,
    selection,
    shape,
)
