"""Converting pint's, astropy's and unxt's quantities to ours when we meet them."""

from typing import Any

import jax
import jax.core
import jax.numpy as jnp

import quax

from ._foreign import is_foreign, read
from ._labels import is_quaxified
from ._magnitudes import floating
from ._quantity import Quantity, labelled
from ._registry import PintQuantity


def adopted(x: Any) -> Any:
    """Another library's quantity as one of ours."""
    numbers, factor, unit = read(x)
    if isinstance(numbers, jax.core.Tracer) and is_quaxified():
        # In quaxified code, `pint_quantity * x` wraps the tracer `x`, which may stand
        # for a Quantity with a unit of its own. Multiplying keeps both units.
        return numbers * labelled(floating(factor), unit)
    return Quantity(x)


def adopted_if_foreign(x: Any) -> Any:
    """Convert another library's quantity, and leave anything else as it is."""
    return adopted(x) if is_foreign(x) else x


def adopted_in(tree: Any) -> Any:
    """A pytree with each foreign quantity in it as one of ours."""
    return jax.tree.map(adopted_if_foreign, tree, is_leaf=quax.is_value)


quax.register_foreign("astropy.units", "Quantity", adopted)
quax.register_foreign(
    "astropy.table",
    "Column",
    lambda x: adopted(x) if is_foreign(x) else jnp.asarray(x.data),
)
quax.register_foreign(PintQuantity.__module__, PintQuantity.__name__, adopted)
