"""`quax.known_constant`: what it knows, and that asking costs no compilations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.typing import ArrayLike
from sample_types import Bare, assert_close, normal

import quax

X, TABLE = normal(0, 3), np.array([3.0, -1.0, 2.0], np.float32)
EAGER_AND_JIT = pytest.mark.parametrize(
    "wrap", [lambda f: f, jax.jit], ids=["eager", "jit"]
)
INDEX = jax.jit(lambda x, i: x[i])
seen = []


class Folding(Bare):
    """Computes with the entries that it is told, so a stale answer shows."""


@quax.register(lax.mul_p)
def _(x: Folding, y: ArrayLike, **params):
    seen.append(constant := quax.known_constant(y))
    return x.array * (y if constant is None else constant)


@quax.register(lax.gather_p)
def _(x: Folding, indices: ArrayLike, **params):
    seen.append(quax.known_constant(indices))
    return lax.gather_p.bind(x.array, indices, **params)


@quax.register(lax.scatter_p)
def _(x: Folding, indices: ArrayLike, update: ArrayLike, **params):
    seen.append(quax.known_constant(indices))
    return lax.scatter_p.bind(x.array, indices, update, **params)


def ask(fn, wrap, *args):
    """What the last rule was told, once the program is known to be right."""
    jax.clear_caches()
    seen.clear()
    assert_close(wrap(quax.quaxify(fn))(Folding(X), *args), fn(X, *args))
    return seen[-1]


PLACES = {
    "directly": lambda make: lambda x: x * make(),
    "in a jit": lambda make: jax.jit(lambda x: x * make()),
    "in a loop": lambda make: lambda x: lax.map(lambda _: x * make(), jnp.arange(2)),
    "before a loop": lambda make: (
        lambda x: (lambda y: lax.fori_loop(0, 2, lambda _, c: c + x * y, 0 * X))(make())
    ),
    "before a while loop": lambda make: (
        lambda x: (
            lambda y: lax.while_loop(lambda c: c[0] == 0, lambda c: x * y, 0 * X)
        )(make())
    ),
    "two jits down": lambda make: jax.jit(lambda x: jax.jit(jnp.multiply)(x, make())),
}


@EAGER_AND_JIT
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    "make",
    [
        lambda: TABLE,
        lambda: jnp.array([1.0, 5.0, 2.0]),
        lambda: jnp.eye(3)[1] + 2,
        lambda: jnp.arange(1.0, 4.0),
        lambda: jnp.where(TABLE > 0, jnp.sort(TABLE), jnp.linspace(0, 1, 3)),
        lambda: jnp.zeros(3).at[0].set(2.5),
    ],
)
def test_known(make, place, wrap):
    constant = ask(PLACES[place](make), wrap)
    assert isinstance(constant, np.ndarray) and constant.dtype == np.float32
    assert_close(constant, make())


@EAGER_AND_JIT
def test_indices(wrap):
    assert ask(lambda x: x[np.array([-1, 0])], wrap).ravel().tolist() == [2, 0]
    assert ask(lambda x: jnp.take(x, np.array([-1])), wrap).ravel().tolist() == [2]
    assert ask(lambda x: x.at[-2].set(1.0), wrap).ravel().tolist() == [1]
    passed = lambda x: jax.jit(jnp.multiply)(x, jnp.eye(3)[0])
    assert ask(passed, wrap).tolist() == [1, 0, 0]


@EAGER_AND_JIT
@pytest.mark.parametrize(
    "fn",
    [
        lambda x, y: x * y,
        lambda x, y: x * (TABLE + y),
        lambda x, y: lax.fori_loop(0, 2, lambda _, c: x * c, jnp.arange(3.0)),
        lambda x, y: lax.map(lambda row: x * row, np.eye(3, dtype="f4")),
        lambda x, y: x * jax.pure_callback(np.negative, y, TABLE),
    ],
)
def test_unknown(fn, wrap):
    assert ask(fn, wrap, 2 * X) is None


@EAGER_AND_JIT
def test_one_sub_program_with_two_constants(wrap):
    inner = jax.jit(lambda x, y: lax.map(lambda _: x * (y + 1), jnp.arange(2)))
    fn = lambda x: [inner(x, y) for y in (*jnp.eye(3), TABLE, -TABLE, X, jnp.eye(3)[0])]
    ask(fn, wrap)


def test_array_that_is_changed_after_it_was_used():
    def fn(x):
        table = np.array([1.0, 2.0, 3.0])
        doubled = 2 * jnp.asarray(table)
        table[:] = 0
        return x * doubled

    assert ask(fn, jax.jit).tolist() == [2, 4, 6]


@EAGER_AND_JIT
def test_one_column_of_an_index(wrap):
    def columns(i):
        index = jnp.concatenate([i[:, None], jnp.array([[1], [2]])], -1)
        seen[:] = [quax.known_constant(index, column=k) for k in (0, 1)]

    wrap(quax.quaxify(columns))(jnp.array([4, 5]))
    assert seen[0] is None and seen[1].tolist() == [1, 2]


@pytest.mark.unchecked_leaks
def test_long_chain():
    def fn(x):
        y = jnp.arange(3.0)
        for _ in range(1500):
            y = y + 1
        return x * y

    jax.make_jaxpr(quax.quaxify(fn))(Folding(X))
    assert seen[-1].tolist() == [1500, 1501, 1502]


@pytest.mark.unchecked_leaks
@pytest.mark.parametrize(
    "fn",
    [
        INDEX,
        lambda x, i: INDEX(x, i + jnp.arange(1)),
        lambda x, i, f=lambda x, i: x[i]: lax.cond(True, f, f, x, i),
        jnp.take,
    ],
)
def test_no_compilation_for_each_value_of_an_argument(fn, caplog):
    for i in range(3):
        caplog.clear()
        with jax.log_compiles():
            out = quax.quaxify(fn)(Folding(X), np.array([i]))
        assert i == 0 or "Compiling" not in caplog.text
        assert_close(out, np.asarray(X)[[i]])


def test_outside_a_trace():
    assert quax.known_constant(TABLE).tolist() == TABLE.tolist()
    assert quax.known_constant(X) is quax.known_constant(Bare(TABLE)) is None
    with pytest.raises(ValueError, match="read-only"):
        quax.known_constant(TABLE)[0] = 0


@EAGER_AND_JIT
def test_a_jit_s_results_that_no_operand_changes_are_known(wrap):
    both = jax.jit(lambda x, y: (y + jnp.arange(3.0), 2 * jnp.arange(3.0)))
    known = ask(lambda x, y: x * both(x, y)[1], wrap, X)
    np.testing.assert_array_equal(known, [0, 2, 4])
    assert ask(lambda x, y: x * both(x, y)[0], wrap, X) is None


@EAGER_AND_JIT
@pytest.mark.parametrize(
    ("test", "expected"),
    [
        (lambda c, y: (c != 0) | (y > 0), True),
        (lambda c, y: (c == np.float32(0.1)) | (y > 0), True),
        (lambda c, y: ((c == 0) & (y > 0)) == np.False_, True),
        (lambda c, y: (c == 0) | (y > 0), None),
        (lambda c, y: (c != 0) & (y > 0), None),
    ],
)
def test_a_test_of_literals_can_settle_a_mask(wrap, test, expected):
    known = ask(lambda x, y: x * test(jnp.full((), 0.1), y), wrap, X)
    assert known is None if expected is None else (known == expected).all()
