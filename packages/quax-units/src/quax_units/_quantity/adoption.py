"""Converting pint's, astropy's and unxt's quantities to ours when we meet them."""

import functools
from types import ModuleType
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
import wrapt
from pint.facets.plain import PlainQuantity

import quax

from .._convert.magnitudes import check_integers, floating, on_host
from .._foreign.read import is_foreign, read
from .._types import Item, PyTree
from .._unit.token import ONE
from .value import Quantity, is_quaxified, label_in, labelled


def adopted(x: object) -> Item:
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


def adopted_in(tree: PyTree) -> PyTree:
    """A pytree with each foreign quantity in it as one of ours."""
    return jax.tree.map(adopted_if_foreign, tree, is_leaf=quax.is_value)


def _adopted_column(column: Any) -> Item:
    if column.dtype.kind not in "biufc":
        return column  # Names or dates, which JAX will not take for numbers.
    return adopted(column) if is_foreign(column) else jnp.asarray(column.data)


def _only_child(x: np.ndarray) -> tuple[list[Any], None]:
    """What an astropy quantity or column holds as a pytree. It stays on the host."""
    if not is_foreign(x):
        return [x.data], None
    numbers, factor, unit = read(x)
    check_integers(numbers)
    return [labelled(on_host(numbers if factor == 1 else numbers * factor), unit)], None


def _register_pytrees(name: str, module: ModuleType) -> None:
    """Have `jit` and the like turn an astropy class, and its subclasses, into ours.

    Otherwise they take it for a NumPy array, and drop its unit before Quax can see it.
    """
    base, registered = getattr(module, name), set()
    original = vars(base).get("__init_subclass__")

    def register(kind: type) -> None:
        if kind not in registered:
            registered.add(kind)
            jax.tree_util.register_pytree_node(kind, _only_child, lambda _, xs: xs[0])
        for subclass in kind.__subclasses__():
            register(subclass)

    def init_subclass(kind: Any, **options: object) -> None:
        if original is None:
            super(base, kind).__init_subclass__(**options)
        else:
            original.__func__(kind, **options)
        register(kind)

    base.__init_subclass__ = classmethod(init_subclass)
    register(base)


def _refuse_in_constructor(name: str, module: ModuleType) -> None:
    """Have one of astropy's classes refuse our quantities, which it would relabel.

    `np.array` takes an angle in radians or a percentage. So without this,
    `u.Quantity(x, "deg")` would turn 1.57 rad into 1.57°.
    """
    kind = getattr(module, name)
    original = kind.__new__

    @functools.wraps(original)
    def new(cls: type, *args: object, **kwargs: object) -> object:
        if _holds_unit((*args, *kwargs.values())):
            raise TypeError(
                "astropy would read this Quantity as bare numbers. Use `.to_astropy()`."
            )
        return original(cls, *args, **kwargs)

    kind.__new__ = staticmethod(new)


def _holds_unit(x: object) -> bool:
    if not isinstance(x, list | tuple):
        return label_in(x) is not ONE
    # Looking at the types first keeps a long list of numbers cheap.
    return not {Quantity, list, tuple}.isdisjoint(map(type, x)) and any(
        map(_holds_unit, x)
    )


for _patch, _module, _name in [
    (_register_pytrees, "astropy.units", "Quantity"),
    (_register_pytrees, "astropy.table", "Column"),
    (_refuse_in_constructor, "astropy.units", "Quantity"),
    (_refuse_in_constructor, "astropy.coordinates", "Angle"),
    (_refuse_in_constructor, "astropy.table", "Column"),
]:
    wrapt.register_post_import_hook(functools.partial(_patch, _name), _module)

quax.register_foreign("astropy.units", "Quantity", adopted)
quax.register_foreign("astropy.table", "Column", _adopted_column)
quax.register_foreign(PlainQuantity.__module__, PlainQuantity.__name__, adopted)
