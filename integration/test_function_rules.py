"""Each function that has a rule, under wrappers that share its source line.

A rule that took a wrapper for its function would lose an argument or a derivative. So
every answer must be that of the dense program, in SI for units, or else a refusal.
"""

import functools
import random

import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
import numpy as np
import pint
import pytest
import random_programs as programs
from tolerance import assert_near

import quax
import quax_units
from quax._dispatch.registry import FUNCTION_RULES
from quax._jax.jits import jitted_part
from quax_sparse import BCOO
from quax_units import Quantity

pytestmark = pytest.mark.sweep

X = np.array([[4.3, -1.2, 0], [0, 3.4, 0.6], [2.2, 0, 5.7]], np.float32)
Y = np.array([[1.5, 2.1, 0], [0.7, 3.4, 0], [0, -0.9, 2.4]], np.float32)
RISING = np.array([0.4, 1.3, 2.9], np.float32)


def case(function, *arrays, unit="km", **options):
    """A function, its arrays, and other arguments that a wrapper may give it."""
    return function, arrays, options, unit


STATISTICS = [
    jnp.mean, jnp.median, jnp.nanmean, jnp.nanmedian, jnp.nanstd, jnp.nanvar, jnp.std,
    jnp.var,
]  # fmt: skip
QUANTILES = [jnp.nanpercentile, jnp.nanquantile, jnp.percentile, jnp.quantile]
UNITS = [
    *(case(f, X, unit="degC", axis=1) for f in STATISTICS),
    *(case(f, X, unit="degC", q=0.3, axis=0) for f in QUANTILES),
    case(jnp.average, X, unit="degC", axis=1, weights=RISING, returned=True),
    case(jnp.linspace, RISING, 2 * RISING, unit="degC", num=4, retstep=True),
    case(jnp.searchsorted, RISING, X[0], unit="degC", side="right"),
    case(jnp.geomspace, RISING, 2 * RISING, num=4),
    case(jnp.hypot, X + 1, Y),
    case(jnp.ldexp, X, x2=3),
    case(jnp.spacing, X + 2, unit="rad"),
    case(jnp.logaddexp, X, Y, unit="rad"),
    case(jnp.polyfit, RISING, X[0], deg=1),
    case(jnp.linalg.slogdet, X, method="qr"),
    case(jnp.frexp, X),
    case(jnp.i0, X, unit="deg"),
    case(jnp.sinc, X, unit="deg"),
    case(jnp.unwrap, X, unit="deg", axis=0),
    case(jnp.deg2rad, X, unit="deg"),
    case(jnp.rad2deg, X, unit="deg"),
    case(jnp.heaviside, X, x2=0.5),
    case(jnp.signbit, X),
    case(jnp.nan_to_num, np.where(X == 0, np.nan, X), nan=5.0),
    case(jnp.interp, X[0], RISING, Y[0], left=7.0),
    case(jnp.isclose, X, Y, atol=1.0),
    case(jnp.allclose, X, 1.1 * X, rtol=0.5),
    case(jnp.linalg.det, X),
    case(jnp.polyval, RISING, X, unit="deg", unroll=2),
    case(jsl.expm, X, unit="deg", max_squarings=8),
    case(jnp.linalg.lstsq, X[:, :2], Y, rcond=0.6),
    case(jsl.lu, X, permute_l=True),
    case(jnp.linalg.solve, X, Y),
]
# These rules are for a sparse factor, and `test_sparse_units.py` runs them.
FACTORED = jsl.cho_solve, jsl.lu_solve
SPARSE = [
    *(case(f, X) for f in (jax.nn.hard_silu, jax.nn.mish, jax.nn.silu)),
    *(case(f, X) for f in (jax.nn.soft_sign, jnp.signbit)),
    *(case(f, X, Y) for f in (jnp.copysign, jnp.fmax, jnp.fmin)),
    *(case(f, X, x2=1.5) for f in (jnp.floor_divide, jnp.fmod, jnp.remainder)),
    case(jnp.hypot, X, Y),
    case(jax.nn.leaky_relu, X, negative_slope=0.2),
    case(jnp.clip, X, min=-0.5, max=1.0),
    case(jnp.kron, X, Y),
    case(jnp.linalg.slogdet, X),
    case(jnp.linalg.solve, X, Y),
]


def by_partial(function, options, _):
    return jax.jit(functools.partial(function, **options))


def by_static_arguments(function, options, _):
    hashable = {k: v for k, v in options.items() if not isinstance(v, np.ndarray)}
    return functools.partial(jax.jit(function, static_argnames=[*hashable]), **options)


def by_wraps(function, options, _):
    @functools.wraps(function)
    def reordered(x, *rest):
        return function(x + x[1:2] - x[:1], *rest, **options)

    return jax.jit(reordered)


def by_grad(function, options, choose):
    call, index = functools.partial(function, **options), choose(range(4))

    @functools.wraps(function)
    def total(*arrays):
        outs = jax.tree.leaves(call(*arrays))
        return jnp.mean(outs[index % len(outs)] * 1.0)

    return jax.jit(jax.grad(total))


def by_jvp(function, options, _):
    call = functools.partial(function, **options)
    return jax.jit(lambda *xs: jax.jvp(call, xs, tuple(x - x[:1] for x in xs)))


def by_vmap(function, options, choose):
    axis, call = choose([0, 1]), functools.partial(function, **options)

    def batched(x, *rest):
        axes = (axis, *[None] * len(rest))
        return jax.jit(jax.vmap(call, axes))(jnp.stack([x, x[::-1]], axis), *rest)

    return batched


def by_unused_results(function, options, choose):
    index = choose(range(4))

    @jax.jit
    def weighted(w, *arrays):
        outs = jax.tree.leaves(function(*arrays, **options))
        return jnp.sum(w * outs[index % len(outs)])

    return lambda *arrays: jax.grad(weighted)(1.0, *arrays)


WRAPPERS = [
    by_partial, by_static_arguments, by_wraps, by_grad, by_jvp, by_vmap,
    by_unused_results,
]  # fmt: skip


def programs_of(function, options, seed):
    """The function under two wrappers, with its options or with its defaults."""
    if "x2" in options:  # A ufunc takes it by position alone.
        function = functools.partial(lambda f, x, x2: f(x, x2), function)
    required = {name: options[name] for name in options.keys() & {"x2", "q", "deg"}}
    source = random.Random(seed)
    return [
        wrapper(function, source.choice([options, options, required]), source.choice)
        for wrapper in source.sample(WRAPPERS, 2)
    ]


def results(tree):
    return jax.tree.leaves(tree, is_leaf=quax.is_value)


def names(cases):
    return [function.__name__ for function, *_ in cases]


def test_every_function_with_a_rule_is_here():
    ruled = {
        jitted
        for table in FUNCTION_RULES.values()
        for jitted in table
        if jitted.__module__.startswith("jax.")
    }
    ruled -= set(map(jitted_part, FACTORED))
    assert ruled == {jitted_part(function) for function, *_ in UNITS + SPARSE}


@pytest.mark.parametrize("seed", programs.seeds(1))
@pytest.mark.parametrize("function, arrays, options, _", SPARSE, ids=names(SPARSE))
def test_sparse(function, arrays, options, _, seed):
    for fn in programs_of(function, options, f"{seed}{function.__name__}"):
        outs = quax.quaxify(fn)(*map(BCOO.from_dense, arrays))
        expected = fn(*map(jnp.asarray, arrays))
        for out, dense in zip(results(outs), results(expected), strict=True):
            if dense.dtype == jax.dtypes.float0:
                continue
            # Where dense JAX has no derivative, an implicit zero has a zero one.
            out = np.where(np.isnan(dense), np.nan, quax.materialise(out))
            assert_near(out, dense, rtol=1e-4)


SI = {"rad": "rad", "km": "m", "m": "m", "degC": "K", "deg": "rad"}


@pytest.mark.parametrize("seed", programs.seeds(1))
@pytest.mark.parametrize("function, arrays, options, unit", UNITS, ids=names(UNITS))
def test_units(function, arrays, options, unit, seed):
    quantities = [Quantity(x / 1000 if unit == "km" else x, unit) for x in arrays]
    in_si = [q.m_as(SI[unit]) for q in quantities]
    # These two change the unit of an angle, and never the angle.
    plain = jnp.positive if function in (jnp.deg2rad, jnp.rad2deg) else function
    seed = f"{seed}{function.__name__}"
    for fn, in_plain in zip(
        *(programs_of(f, options, seed) for f in (function, plain))
    ):
        try:
            outs = quax.quaxify(fn)(*quantities)
        except (pint.DimensionalityError, pint.OffsetUnitCalculusError):
            continue
        except TypeError as error:
            assert "packed LU factors" in str(error)
            continue
        for out, si in zip(results(outs), results(in_plain(*in_si)), strict=True):
            assert_near(quax_units.in_si(out), si, rtol=1e-3, of_largest=1e-4)
