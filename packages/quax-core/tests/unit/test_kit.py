"""What a type's author gets with no hook, and what the errors ask of them."""

import inspect
import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.typing import ArrayLike
from sample_types import Bare, assert_close, assert_gradients_match, dense, normal

import quax
import quax.testing
from quax.examples import interval
from quax.examples.interval import Interval
from quax.examples.unitful import Unitful, meters

X, M = normal(0, 3), normal(1, 3, 3)


class Positive(Bare):
    def materialise(self):
        return jnp.exp(self.array)


class Tenfold(Bare):
    def materialise(self):
        return 10 * self.array


class Holder(quax.ArrayValue):
    inner: quax.ArrayValue

    def aval(self):
        return quax.typeof(self.inner)

    def materialise(self):
        return self.inner


@pytest.mark.unchecked_leaks
@pytest.mark.parametrize("x", [Positive(X), Tenfold(X), Holder(Positive(X))], ids=repr)
def test_one_leaf_that_is_not_the_entries(x):
    quax.testing.check_value(x, [jax.nn.relu])
    assert_gradients_match(lambda b: jnp.linalg.solve(M, b), x)


class Diagonal(quax.Operators):
    entries: jax.Array

    def aval(self):
        return jax.core.ShapedArray(self.entries.shape * 2, self.entries.dtype)

    def materialise(self):
        return jnp.diag(self.entries)


def test_materialise_notices_stacked_leaves():
    with pytest.raises(TypeError, match="must agree in shape.*`vmap`"):
        np.asarray(jax.vmap(Diagonal)(M))


def test_materialise_that_reads_a_size_is_not_sliced():
    class Mean(Bare):
        def materialise(self):
            return self.array / self.array.shape[0]

    x = Mean(normal(0, 2, 4))
    assert_close(quax.quaxify(lambda x: lax.map(jnp.sin, x))(x), jnp.sin(x.array / 2))


class Named(Bare):
    names: tuple = eqx.field(static=True)


@quax.register(lax.neg_p)
def _(x: Named):
    return Named(-x.array, x.names)


def test_scan_reuses_static_fields_only_if_the_type_says_so():
    x = Named(M, ("time", "space"))
    for fn in (lambda x: lax.map(lax.neg, x), lambda x: lax.map(lambda _: -x, X)):
        assert_close([quax.quaxify(fn)(x)], [fn(M)])
        assert isinstance(quax.quaxify(fn)(x), jax.Array)
    # Its rules for indexing and broadcasting say that the unit stays.
    lengths = quax.quaxify(lambda x: lax.map(lax.neg, x))(Unitful(M, meters))
    assert lengths.units == {meters: 1}


def solve_with(**options):
    class Ruled(Diagonal):
        pass

    @quax.register_function(jnp.linalg.solve, **options)
    def _(d: Ruled, b: ArrayLike, *, call):
        calls.append((call.batch_rank, call.is_batched))
        return [b / d.entries.reshape(-1, *[1] * (b.ndim - 1 - call.batch_rank))]

    def run(transform, b):
        fn = lambda d, b: transform(lambda b: jnp.linalg.solve(d, b))(b)
        assert_close(quax.quaxify(fn)(Ruled(X), b), fn(jnp.diag(X), b), 1e-4)
        return calls.pop() if calls else None

    calls = []
    return run


@pytest.mark.unchecked_leaks
def test_function_rule_takes_batched_calls_only_if_it_asks():
    plain, batched = solve_with(), solve_with(batched=True)
    assert plain(lambda f: f, M) == batched(lambda f: f, M) == (0, (False, False))
    assert plain(jax.vmap, M) is None
    assert batched(jax.vmap, M) == (1, (False, True))
    twice = lambda f: jax.vmap(jax.vmap(f))
    assert batched(twice, normal(2, 3, 3, 3)) == (2, (False, True))
    assert batched(lambda f: jax.vmap(f, 1), M) is None


@pytest.mark.unchecked_leaks
def test_new_rule_reaches_a_compiled_function():
    class Mine(Bare):
        pass

    fn = jax.jit(quax.quaxify(jnp.sin))
    assert_close(fn(Mine(X)), jnp.sin(X))
    for factor in (2, 3):

        @quax.register(lax.sin_p)
        def _(x: Mine, factor=factor, **params):
            return factor * x.array

        assert_close(fn(Mine(X)), factor * X)


def test_one_rule_for_a_family():
    class Tagged(Bare):
        pass

    @quax.register(quax.families.ELEMENTWISE, quax.families.REARRANGING, lax.cumsum_p)
    def _(*xs: Tagged | ArrayLike, primitive, **params):
        return jax.tree.map(Tagged, primitive.bind(*dense(xs), **params))

    fn = lambda x: jnp.cumsum(jnp.split(jnp.tanh(x.T) * 2, 3)[1])
    assert_close(quax.quaxify(fn)(Tagged(M)).array, fn(M))
    with pytest.raises(TypeError, match="JAX primitive"):
        quax.register(lax.sin_p, "cos")


def test_primitive_is_not_one_of_pallas():
    program = """if True:
        import jax, jax.experimental.pallas.tpu_sc, quax
        assert quax.primitive("gather") is jax.lax.gather_p
        assert quax.primitive("scatter") is jax.lax.scatter_p
    """
    subprocess.run([sys.executable, "-c", program], check=True)


def test_intervals_are_short():
    assert len(inspect.getsourcelines(interval)[0]) < 60


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_intervals(wrap):
    def fn(x):
        step = lambda total, row: (total - 2 * jax.nn.relu(row), jnp.exp(row))
        return lax.scan(step, jnp.zeros(3), x)

    total, rows = wrap(quax.quaxify(fn))(Interval(M - 1, M + 1))
    assert_close([total.lo, total.hi], [fn(M + 1)[0], fn(M - 1)[0]])
    assert_close([rows.lo, rows.hi], [jnp.exp(M - 1), jnp.exp(M + 1)])


def test_interval_as_an_index_is_refused():
    either = Interval(jnp.array(False), jnp.array(True))
    with pytest.raises(ValueError, match="no one value"):
        quax.quaxify(jnp.where)(either, 1.0, 5.0)


@jax.custom_vjp
def passing(x):
    return x


passing.defvjp(lambda x: (x, None), lambda _, g: (g,))


@pytest.mark.parametrize("fn", [jax.nn.relu, passing])
def test_differentiating_a_custom_rule_needs_the_tangent_hooks(fn):
    x = Interval(X - 1, X + 1)
    assert_close(jax.jit(quax.quaxify(fn))(x).hi, fn(X + 1))
    scaled = lambda s: quax.quaxify(lambda x: s * fn(x))(x).hi.sum()
    assert_close(jax.grad(scaled)(1.0), fn(X + 1).sum())
    with pytest.raises(
        (TypeError, ValueError), match="`to_tangent` and `from_tangent`"
    ):
        jax.grad(lambda x: quax.quaxify(fn)(x).hi.sum())(x)


@pytest.mark.parametrize(
    ("fn", "hook"),
    [
        (lambda x: lax.map(lambda row: row, x), "leaf_axes"),
        (lambda x: lax.map(lambda _: x, X), "leaf_axes"),
        (lambda x: lax.cond(True, lambda: x, lambda: X), "join"),
        (lambda x: lax.fori_loop(0, 2, lambda _, c: x, X), "join"),
    ],
)
def test_error_names_the_missing_hook(fn, hook):
    class Hookless(Interval):
        leaf_axes, join = quax.Value.leaf_axes, quax.Value.join

    with pytest.raises(ValueError, match=f"needs.*`{hook}`"):
        quax.quaxify(fn)(Hookless(X, X))


def test_check_value_under_an_accelerators_precision():
    class Scaling(Diagonal):
        pass

    @quax.register(lax.dot_general_p)
    def _(d: Scaling, x: ArrayLike, **params):
        return d.entries * x if d.ndim == 2 and jnp.ndim(x) == 1 else NotImplemented

    with jax.default_matmul_precision("BF16_BF16_F32"):
        quax.testing.check_value(Scaling(X), [lambda d: d @ M[0]])
