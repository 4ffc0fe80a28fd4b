"""An oracle for programs with units: plain JAX, run in coherent systems of units.

Agreeing with the plain program in SI checks a result's numbers. Agreeing in a second
system too, whose base units have other sizes, checks the dimension of each entry.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pint
from tolerance import assert_near

from quax_units import Quantity

SI = {}
OTHER = {"[length]": 0.5, "[time]": 1.7, "[mass]": 0.8, "[substance]": 1.3}


@functools.cache
def _in_si(unit):
    zero, one = (pint.Quantity(x, unit).to_base_units() for x in (0.0, 1.0))
    return one.m - zero.m, zero.m, dict(one.dimensionality)


def _conversion(unit, system):
    if unit is None:
        return 0.0, 0.0
    if str(unit).startswith("log("):  # Its number is that of the logarithm in SI.
        return 1.0, math.log(_conversion(str(unit)[4:-1], system)[0])
    factor, shift, dimension = _in_si(unit)
    size = math.prod(system.get(d, 1) ** power for d, power in dimension.items())
    return factor / size, shift / size


def numbers(x, system=SI):
    """A Quantity's entries in a system, converted by pint. Anything else as it is."""
    if not isinstance(x, Quantity):
        return x
    convert = np.vectorize(lambda unit: _conversion(unit, system), otypes=[float] * 2)
    units = np.empty(np.shape(x.units) if isinstance(x.units, list) else (), object)
    units[...] = x.units
    factors, shifts = convert(units)
    return np.asarray(x.magnitude) * factors + shifts


def leaves(tree):
    return jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, Quantity))


def plain(tree, system=SI):
    """A tree of quantities as JAX arrays in a system."""
    convert = lambda x: (
        jnp.asarray(numbers(x, system)) if isinstance(x, Quantity) else x
    )
    return jax.tree.map(convert, tree, is_leaf=lambda x: isinstance(x, Quantity))


def assert_lawful(result, fn, *args, rtol=2e-4, of_largest=2e-5):
    """Check what `fn` gave for some quantities against `fn` on plain numbers."""
    for system in (SI, OTHER):
        expected = leaves(fn(*plain(args, system)))
        for ours, theirs in zip(leaves(result), expected, strict=True):
            assert np.shape(ours) == np.shape(theirs)
            assert_near(numbers(ours, system), theirs, rtol, of_largest)
