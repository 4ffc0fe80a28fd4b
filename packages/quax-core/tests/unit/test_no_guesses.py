"""Shortcuts apply only where their conditions hold, and errors are not answers."""

import functools
import gc
import random
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from sample_types import Bare, Box, Sealed, assert_close, dense, normal

import quax
import quax.testing
from quax._jax import primitives
from quax.examples.unitful import Unitful, meters

X, M = normal(0, 3), normal(1, 3, 3)


class Marked(Bare):
    """Its function rules add 100 to each result, to show that they fired."""


def with_rule(function):
    @quax.register_function(function, batched=True)
    def _(x: Marked, *others: jax.typing.ArrayLike, call):
        return [out + 100 for out in call(x.array, *others)]

    return function


def fires(fn, x=X):
    ours, theirs = dense(quax.quaxify(fn)(Marked(x))), fn(x)
    shifts = {
        round(float(jnp.mean(a - b)))
        for a, b in zip(*map(jax.tree.leaves, (ours, theirs)))
    }
    (shift,) = shifts
    assert_close(ours, jax.tree.map(lambda y: y + shift, theirs))
    return {0: False, 100: True}[shift]


def test_closures_of_one_factory():
    power = lambda n: jax.jit(lambda x: x**n)
    square, cube, fourth = with_rule(power(2)), power(3), with_rule(power(4))
    assert fires(square) and fires(fourth) and not fires(cube)
    assert fires(jax.vmap(square)) and not fires(jax.vmap(cube))


def test_wrappers_that_share_the_source_line():
    def scale(x, by=2.0):
        return by * x

    ruled = with_rule(jax.jit(scale))
    assert fires(ruled) and fires(lambda x: ruled(x, 3.0)) and fires(jax.jit(scale))
    assert not fires(jax.jit(functools.partial(scale, by=3.0)))
    assert not fires(lambda x: jax.jit(scale, static_argnums=1)(x, 3.0))
    assert not fires(jax.jit(functools.wraps(ruled)(lambda x: -x)))
    assert not fires(jax.jit(jax.grad(scale)), X[0])
    assert not fires(lambda x: jax.jvp(ruled, (x,), (x,))[1])


def test_static_arguments_and_several_results():
    @with_rule
    @functools.partial(jax.jit, static_argnums=1)
    def powers(x, count):
        return [x ** (n + 2) for n in range(count)]

    for count in (1, 3, 2):
        assert fires(lambda x, n=count: powers(x, n))
        assert fires(jax.vmap(lambda x, n=count: powers(x, n), 1), M)
    # Differentiation prunes the results that are not used.
    second = lambda x: jax.grad(jax.jit(lambda w, x: w * powers(x, 3)[1]))(1.0, x)
    assert fires(second, X[0])


def test_literal_that_wraps_around():
    found = quax.quaxify(lambda: quax.known_literal(-jnp.ones(2, jnp.uint8)))()
    assert found in (255, None)


class Scaled(quax.ArrayValue):
    array: jax.Array
    scale: float = eqx.field(static=True)

    def aval(self):
        return jax.typeof(self.array)

    def materialise(self):
        return self.array * self.scale


def test_strict_changes_no_gradient():
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, g: (quax.lift(Scaled(g, 10.0)),))
    gradient = jax.grad(lambda x: quax.quaxify(identity)(x).sum())
    assert_close(gradient(X), np.full(3, 10))
    with quax.strict(), pytest.raises(quax.MaterialisationError):
        gradient(X)


def test_strict_changes_nothing_that_a_callback_gets():
    show = quax.quaxify(lambda x: jax.debug.callback(print, x))
    with quax.strict(), pytest.raises(quax.MaterialisationError):
        show(Scaled(X, 2.0))


@pytest.mark.parametrize(
    ("materialise", "error", "message"),
    [
        (lambda self: None, TypeError, "returned NoneType"),
        (lambda self: self.array[None], TypeError, "must agree in shape"),
    ],
)
def test_a_bad_result_of_materialise_is_no_refusal(materialise, error, message):
    """Taken for a refusal, it would let the leaf choose the branch."""
    faulty = type("Faulty", (Bare,), {"materialise": materialise})
    choose = lambda i: lax.cond_p.bind(i, branches=branches)
    branches = tuple(jax.make_jaxpr(lambda x=x: x)() for x in (1.0, 2.0))
    with pytest.raises(error, match=message):
        quax.quaxify(choose)(faulty(jnp.int32(1)))


def test_explain_raises_what_quaxify_would():
    # Without `quaxify` this works on the leaves, and so seems to materialise nothing.
    each = lambda tree: jax.tree.map(jnp.exp, tree)
    with pytest.raises(ValueError, match="Refusing"):
        quax.explain(each)({"length": Unitful(X, meters)})


def test_explain_takes_code_that_needs_the_value_itself():
    assert quax.explain(lambda x: jnp.exp(x.array))(Unitful(X, meters)) == ()


def test_an_error_in_a_backward_rule_is_raised_once():
    calls = []

    def backward(_, g):
        calls.append(g)
        raise KeyError("mine")

    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), backward)
    with pytest.raises(KeyError, match="mine"):
        jax.grad(lambda x: dense(quax.quaxify(identity)(x)).sum())(Box(X))
    assert len(calls) == 1


def test_leaves_of_the_value_s_shape_need_not_be_its_entries():
    class Factors(quax.ArrayValue):
        left: jax.Array
        right: jax.Array

        def aval(self):
            return jax.typeof(self.left)

        def materialise(self):
            raise ValueError("Factors refuses.")

    class Transposed(Bare):
        def materialise(self):
            return self.array.T

    rows = quax.quaxify(lambda x: lax.map(lambda row: row, x))
    with pytest.raises(ValueError, match="Factors refuses") as error:
        rows(Factors(M, M))
    assert any("leaf_axes" in note for note in error.value.__notes__)
    assert_close(dense(rows(Transposed(M))), M.T)


class Wrapper(Sealed):
    """Wraps every result, booleans too."""

    @staticmethod
    def default(primitive, values, params):
        arrays = [x.array if isinstance(x, Wrapper) else x for x in values]
        return jax.tree.map(Wrapper, primitive.bind(*arrays, **params))


def test_predicate_that_refuses():
    a, b = np.array([12, 35]), np.array([18, 14])
    out = quax.quaxify(jnp.gcd)(Wrapper(jnp.array(a)), Wrapper(jnp.array(b)))
    np.testing.assert_array_equal(out.array, np.gcd(a, b))
    choose = lambda x: lax.cond(x.sum() > 100, lambda: x, lambda: -x)
    assert_close(quax.quaxify(choose)(Wrapper(X)).array, -X)


def test_check_value_says_when_nothing_was_checked():
    class Ruleless(Bare):
        def materialise(self):
            raise ValueError("Ruleless refuses.")

    for functions in (None, [], [jnp.sin]):
        with pytest.raises(AssertionError, match="Nothing was checked"):
            quax.testing.check_value(Ruleless(X), functions, dense=lambda x: x.array)


@pytest.mark.unchecked_leaks
def test_deep_nesting():
    fn, limit = lambda x: x, sys.getrecursionlimit()
    for _ in range(24):
        fn = jax.jit(lambda x, inner=fn: inner(x) + 1)
    assert_close(quax.quaxify(fn)(Sealed(X)).array, X + 24)
    assert sys.getrecursionlimit() == limit


@pytest.mark.unchecked_leaks
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_interrupt_at_any_line_of_quax():
    def program(x):
        y = jax.nn.relu(jax.jit(lambda x: x * Box(X))(x))
        return lax.fori_loop(0, 2, lambda _, c: c + y, jnp.zeros(3))

    def run(stop):
        """Trace the program, with Ctrl-C at Quax's line number `stop`."""
        count = 0

        def on_line(frame, event, _):
            nonlocal count
            if not frame.f_globals.get("__name__", "").startswith("quax."):
                return None
            count += event == "line"
            if count == stop:
                raise KeyboardInterrupt
            return on_line

        quaxified, previous = quax.quaxify(program), sys.gettrace()

        def traced(x):
            sys.settrace(on_line)
            try:
                return quaxified(x)
            except KeyboardInterrupt:
                assert type(jnp.sin(X)) is type(x.array)  # JAX's trace is current.
            finally:
                sys.settrace(previous)

        jax.make_jaxpr(traced)(Box(X))
        return count

    total = min(run(-1), run(-1))
    ends = [*range(1, 60), *range(total - 60, total)]
    for stop in ends + random.Random(0).sample(range(total), 100):
        run(stop)
        assert not quax.is_lifting(Box(X))
    gc.collect()
    assert not quax.is_lifting(Box(X))
    assert_close(dense(quax.quaxify(program)(Box(X))), 2 * X * X)


def test_primitive_that_jax_has_renamed():
    with pytest.raises(ImportError, match="no primitive named 'plus'"):
        primitives.named("add", "plus")


def test_check_value_prints_what_it_skips(capsys):
    class Misspelt(Bare):
        def materialise(self):
            return self.arary

    @quax.register(lax.neg_p)
    def _(x: Misspelt, **params):
        return Misspelt(-x.array)

    functions = [jnp.negative, jnp.sin]
    quax.testing.check_value(Misspelt(X), functions, dense=lambda x: x.array)
    assert "Skipped 1: sin: AttributeError: 'Misspelt'" in capsys.readouterr().out


@pytest.mark.parametrize("error", [ValueError, MemoryError, KeyError, AttributeError])
@pytest.mark.parametrize("in_helper", [False, True])
def test_a_type_may_refuse_with_an_error_of_any_class(error, in_helper):
    def refuse():
        raise error("too large")

    class Refusing(Bare):
        def materialise(self):
            if in_helper:
                refuse()
            raise error("too large")

    @quax.register(lax.neg_p)
    def _(x: Refusing, **params):
        return Refusing(-x.array)

    x, seen = Refusing(X), []
    quax.quaxify(lambda x: jax.debug.callback(seen.append, x))(x)
    jax.effects_barrier()
    assert_close(seen[0].array, X)
    assert_close(quax.quaxify(lambda x: lax.map(jnp.negative, x))(x).array, -X)
    quax.testing.check_value(x, [jnp.negative, jnp.sin], dense=lambda x: x.array)
    with pytest.raises(error, match="too large"):
        quax.quaxify(jnp.sin)(x)
