"""Letting diffrax's own classes be built from times with units.

Three of them call `jnp.asarray` on their times, which a Quantity refuses, and every
`SaveAt` and `PIDController` is made of those. We run such a call under `quaxify`.
A call with no Quantity in it is left exactly as it was.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import diffrax
import equinox as eqx
import jax

import quax

from .._quantity.value import Quantity
from .._types import PyTree


def _has_units(tree: PyTree) -> bool:
    leaves = jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, Quantity))
    return any(isinstance(x, Quantity) and not quax.is_lifting(x) for x in leaves)


def _extend_constructor(cls: Any) -> None:
    original = cls.__init__

    @functools.wraps(original)
    def __init__(self: eqx.Module, *args: PyTree, **kwargs: PyTree) -> None:
        if not _has_units((args, kwargs)):
            return original(self, *args, **kwargs)
        built = quax.quaxify(lambda args, kwargs: cls(*args, **kwargs))(args, kwargs)
        vars(self).update(vars(built))

    cls.__init__ = __init__


def _extend_converter(field: dataclasses.Field[Any]) -> None:
    original: Callable[[Any], Any] = field.metadata["converter"]
    convert = lambda x: quax.quaxify(original)(x) if _has_units(x) else original(x)
    field.metadata = type(field.metadata)({**field.metadata, "converter": convert})


def accept_quantities() -> None:
    """Extend the classes. Importing `quax_units.diffrax` does this, once."""
    _extend_constructor(diffrax.SubSaveAt)
    _extend_constructor(diffrax.ClipStepSizeController)
    (times,) = dataclasses.fields(diffrax.StepTo)
    _extend_converter(times)
