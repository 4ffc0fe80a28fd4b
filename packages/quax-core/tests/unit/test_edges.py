"""The six edges of `docs/sharp-bits.md`."""

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from jax import lax
from sample_types import Bare, Box, Pair, assert_close, assert_matches_dense, normal

import quax
from quax.examples.unitful import Unitful, meters, seconds

X = normal(0, 3)
METRES = Unitful(X, meters)
REFUSAL = "Refusing to materialise Unitful array."


def test_buffer_from_nothing_is_plain():
    out = assert_matches_dense(lambda x: jnp.zeros((2, 3)).at[1].set(x), Pair(X, X))
    assert isinstance(out, jax.Array)
    assert type(quax.quaxify(jnp.zeros_like)(METRES)) is type(X)
    with pytest.raises(ValueError, match=REFUSAL):
        quax.quaxify(lambda x: jnp.zeros((2, 3)).at[1].set(x))(METRES)


def test_buffer_from_a_value_keeps_the_type():
    out = quax.quaxify(lambda x: jnp.broadcast_to(x, (2, 3)).at[1].set(2 * x))(METRES)
    assert out.units == {meters: 1}
    assert_close(out.array, jnp.stack([X, 2 * X]))


@pytest.mark.parametrize("index", [0, 1, 2])
def test_branches_that_disagree_materialise_that_output(index):
    def fn(box, pair):
        branches = [lambda: (box, box), lambda: (pair, -box), lambda: (X, 2 * box)]
        return lax.switch(index, branches)

    mixed, agreed = assert_matches_dense(fn, Box(X), Pair(X, X))
    assert isinstance(mixed, jax.Array) and isinstance(agreed, Box)


def test_refusal_names_the_operation_and_line():
    def model(x):
        return jnp.exp(x)

    for fn in (model, jax.jit(model), lambda x: lax.map(model, x)):
        with pytest.raises(ValueError) as caught:
            quax.quaxify(fn)(METRES)
        assert str(caught.value) == REFUSAL
        line = f"{__file__}:{model.__code__.co_firstlineno + 1}"
        assert f"`exp` to (Unitful) at {line}" in caught.value.__notes__[0]
    with pytest.raises(ValueError, match=REFUSAL):
        quax.quaxify(lambda x: lax.cond(True, lambda: x, lambda: x * x))(METRES)


@jax.custom_vjp
def product(x, t):
    return x * t, x


product.defvjp(
    lambda x, t: ((x * t, x), (x, t)),
    lambda saved, g: (g[0] * saved[1] + g[1], g[0] * saved[0]),
)


@pytest.mark.parametrize("fn", [lambda x, t: (x * t, x), product])
def test_cotangent_wears_the_primal_metadata(fn):
    def loss(x, t):
        return sum(y.array.sum() for y in quax.quaxify(fn)(x, t))

    dx, dt = jax.grad(loss, (0, 1))(METRES, Unitful(2 * X, seconds))
    assert (dx.units, dt.units) == ({meters: 1}, {seconds: 1})
    assert_close((dx.array, dt.array), (2 * X + 1, X))


def _while(body, start):
    return lax.while_loop(
        lambda s: s[0] < 3, lambda s: (s[0] + 1, body(s[1])), (0, start)
    )[1]


def _fori(body, start):
    return lax.fori_loop(0, 3, lambda _, c: body(c), start)


LOOPS = pytest.mark.parametrize(
    ("loop", "name"), [(_fori, "scan"), (_while, "while_loop")]
)


@LOOPS
def test_carry_whose_metadata_keeps_changing(loop, name):
    with pytest.raises(
        TypeError, match=f"`lax.{name}` carry changed structure"
    ) as caught:
        quax.quaxify(lambda x: loop(lambda c: c * c, x))(METRES)
    assert "{m: 1}" in str(caught.value) and "{m: 2}" in str(caught.value)


@LOOPS
def test_carry_that_changes_unit_once_is_refused(loop, name):
    with pytest.raises(TypeError, match=f"`lax.{name}` carry changed structure"):
        quax.quaxify(lambda x, t: loop(lambda c: 2 * t, x))(METRES, Unitful(X, seconds))


@LOOPS
def test_plain_carry_never_gains_a_unit(loop, name):
    with pytest.raises(ValueError, match=REFUSAL):
        quax.quaxify(lambda x: loop(lambda c: c * x, 1.0))(Unitful(2.0, meters))


@LOOPS
def test_carry_that_changes_wrapper_settles(loop, name):
    assert_matches_dense(lambda a, b: loop(lambda c: c * b, a), Bare(X), Box(X))
    out = assert_matches_dense(lambda a: loop(jnp.sin, a), Pair(X, X))
    assert isinstance(out, jax.Array)


def test_aval_is_read_once_and_may_bind_primitives():
    reads = []

    class Counted(Bare):
        def aval(self):
            reads.append(None)
            return jax.typeof(jnp.sin(self.array))

    out = quax.quaxify(lambda x: x.shape[0] * x.ndim * jnp.cos(x) + (x + 0.5) - 0.5)(
        Counted(X)
    )
    assert len(reads) == 1
    assert_close(out, 3 * jnp.cos(X) + X)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, eqx.filter_jit])
def test_stored_shape_must_be_static(wrap):
    class Ones(quax.ArrayValue):
        dims: tuple

        def aval(self):
            return jax.core.ShapedArray(self.dims, jnp.float32)

        def materialise(self):
            return jnp.ones(self.dims)

    with pytest.raises(TypeError, match=r"field `dims`, which is not static"):
        wrap(quax.quaxify(jnp.sin))(Ones((2, 3)))


def test_stored_length_must_be_static():
    class Ones(quax.ArrayValue):
        length: int

        def aval(self):
            return jax.core.ShapedArray((self.length,), jnp.float32)

        def materialise(self):
            return jnp.ones(self.length)

    for fn in (jax.jit(quax.quaxify(jnp.sin)), quax.quaxify(jax.jit(lambda x: x + 1))):
        with pytest.raises(TypeError, match=r"field `length`, which is not static"):
            fn(Ones(3))
