"""Custom derivatives and linear maps, with differentiation inside and outside."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.custom_derivatives import SymbolicZero, linear_call
from sample_types import (
    Bare,
    Box,
    Length,
    LowRank,
    Pair,
    Sealed,
    assert_close,
    assert_gradients_match,
    assert_matches_dense,
    dense,
    low_rank,
    normal,
)

import quax
from quax.examples.unitful import Unitful, meters, seconds
from quax.examples.zero import Zero

X, M = normal(0, 3), normal(1, 3, 3)
EAGER_AND_JIT = pytest.mark.parametrize(
    "wrap", [lambda f: f, jax.jit], ids=["eager", "jit"]
)


@jax.custom_vjp
def sevenfold(x, y):
    return x + y


sevenfold.defvjp(lambda x, y: (x + y, None), lambda _, g: (7 * g, 7 * g))


@EAGER_AND_JIT
@pytest.mark.parametrize("argnum", [0, 1])
def test_backward_rule_is_kept(wrap, argnum):
    args = Sealed(jnp.array(1.0)), jnp.array(2.0)
    outside = jax.grad(lambda *xs: wrap(quax.quaxify(sevenfold))(*xs).array, argnum)
    inside = quax.quaxify(jax.grad(wrap(sevenfold), argnum))
    assert dense(outside(*args)) == dense(inside(*args)) == 7


def test_backward_rule_on_a_plain_operand_beside_a_value():
    fn = quax.quaxify(lambda v, x: v * sevenfold(x, x))
    assert jax.grad(lambda x: fn(Sealed(jnp.array(1.0)), x).array)(2.0) == 14


@jax.custom_jvp
def steep(x):
    return x * 2.0


steep.defjvp(lambda p, t: (p[0] * 2.0, t[0] * 5.0 + t[0] * jnp.sin(p[0])))


def test_plain_primal_with_a_value_tangent():
    assert_matches_dense(
        lambda x, t: jax.jvp(jax.jit(steep), (x,), (t,)), X, Pair(X, X)
    )


def test_jvp_in_one_argument():
    a, b = Sealed(jnp.array(2.0)), Sealed(jnp.array(3.0))
    outside = jax.jvp(lambda a: quax.quaxify(jnp.multiply)(a, b), (a,), (Sealed(1.0),))
    inside = quax.quaxify(lambda a, b: jax.jvp(lambda a: a * b, (a,), (a / a,)))(a, b)
    assert outside[1].array == inside[1].array == 3


@jax.custom_vjp
def scaled(w):
    return w * 2.0


scaled.defvjp(lambda w: (w * 2.0, w), lambda w, g: (3 * g * w,))


@EAGER_AND_JIT
@pytest.mark.parametrize(
    "fn", [steep, scaled, jax.nn.relu, lambda w: scaled(steep(w)).T]
)
@pytest.mark.parametrize("value", [low_rank(), low_rank(3), Pair(M, M.T)])
def test_rules_on_several_leaves(fn, value, wrap):
    assert_gradients_match(fn, value, transform=wrap)


def test_second_derivatives_through_rules():
    def hessian(fn):
        return jax.jacrev(jax.grad(lambda w: jnp.sum(fn(w) ** 2)))(low_rank())

    fn = lambda w: scaled(steep(w))
    ours = hessian(lambda w: dense(quax.quaxify(fn)(w)))
    assert_close(ours, hessian(lambda w: fn(dense(w))), 1e-4)


def test_unperturbed_value_is_never_materialised():
    @jax.custom_vjp
    def apply(w, x):
        return w @ x

    apply.defvjp(
        lambda w, x: (w @ x, (w, x)), lambda s, g: (jnp.outer(g, s[1]), s[0].T @ g)
    )
    with quax.strict():
        gradient = jax.jit(
            jax.grad(lambda x: quax.quaxify(apply)(low_rank(), x).sum())
        )(X)
    assert_close(gradient, dense(low_rank()).sum(0))


def test_tangent_hook_replaces_the_derivative_of_materialise():
    class Hooked(LowRank):
        def to_tangent(self, leaves, *, cotangent):
            if cotangent:
                return NotImplemented
            return LowRank(leaves.base + self.a @ leaves.b, leaves.a, self.b)

    apply = jax.custom_jvp(lambda w: w @ X)
    apply.defjvp(lambda p, t: (p[0] @ X, 2 * (t[0] @ X)))
    with quax.strict():
        assert_gradients_match(apply, Hooked(*jax.tree.leaves(low_rank())))


@EAGER_AND_JIT
def test_tangent_is_converted_to_its_primal(wrap):
    first = jax.custom_jvp(lambda x, y: x * 1.0)
    first.defjvp(lambda p, t: (p[1] * 0.0 + p[0], t[0] + t[1]))
    args = Length(X, 1000.0), Length(X, 1.0)
    out, tangent = jax.jvp(wrap(quax.quaxify(first)), args, args)
    assert_close([out.to(1).array, tangent.to(1).array], [1000 * X, 1001 * X])


def test_plain_operand_of_a_backward_rule_in_units():
    scale = jax.custom_vjp(jnp.multiply)
    scale.defvjp(
        lambda *xs: (xs[0] * xs[1], xs), lambda xs, g: (g * xs[1], 7 * g * xs[0])
    )
    loss = lambda y: quax.quaxify(scale)(Unitful(X, meters), y).array.sum()
    assert_close(jax.grad(loss)(M[0]), 7 * X)


def test_tangent_in_the_wrong_unit_is_refused():
    square = jax.custom_jvp(lambda x: x * x)
    square.defjvp(lambda p, t: (p[0] * p[0], t[0]))
    with pytest.raises(ValueError, match="Refusing"):
        jax.jvp(quax.quaxify(square), (Unitful(X, meters),), (Unitful(X, meters),))


@EAGER_AND_JIT
def test_rule_may_give_a_fill_a_tangent(wrap):
    through = jax.custom_jvp(jnp.zeros_like)
    through.defjvp(lambda p, t: (jnp.zeros_like(p[0]), t[0]))

    def fn(zero, x):
        return lax.cond(False, lambda: zero, lambda: through(x))

    loss = lambda x: dense(wrap(quax.quaxify(fn))(Zero((3,), jnp.float32), x)).sum()
    assert_close(jax.grad(loss)(X), jnp.ones(3))


@EAGER_AND_JIT
def test_symbolic_zeros_and_integers(wrap):
    seen = []

    @jax.custom_jvp
    def fn(x, y, n):
        return x * y * n, n

    def rule(primals, tangents):
        seen.append([type(t) is SymbolicZero for t in tangents])
        return fn(*primals), (tangents[0] * 5, tangents[2])

    fn.defjvp(rule, symbolic_zeros=True)
    loss = lambda x: wrap(quax.quaxify(fn))(x, Sealed(X), jnp.array(2))[0].array.sum()
    assert_close(jax.grad(loss)(Sealed(X)).array, jnp.full(3, 5.0))
    assert seen == [[False, True, True]]


def test_rules_in_loops_under_vmap():
    fn = lambda w: lax.scan(lambda c, _: (scaled(steep(c)) * 0.1, None), w, length=2)[0]
    batch = jax.tree.map(lambda x: jnp.stack([x, x + 1]), low_rank())
    grad = lambda f: jax.jit(jax.vmap(jax.grad(lambda w: f(w).sum())))(batch)
    assert_close(
        grad(lambda w: dense(quax.quaxify(fn)(w))), grad(lambda w: fn(dense(w))), 1e-4
    )


def root(x):
    def newton(f, y):
        return lax.fori_loop(0, 20, lambda _, y: y - f(y) / (2 * y), y)

    target = x * x + 1
    return lax.custom_root(
        lambda y: y * y - target, target, newton, lambda g, y: y / g(jnp.ones(3))
    )


@pytest.mark.sweep
@EAGER_AND_JIT
@pytest.mark.parametrize("kind", [Bare, Box, lambda x: Pair(x, x)])
@pytest.mark.parametrize(
    "fn", [lambda x: jnp.ldexp(x, 3), lambda x: jnp.frexp(x)[0], root]
)
def test_functions_that_are_hijax_primitives(fn, kind, wrap):
    assert_gradients_match(fn, kind(X), transform=wrap)
    assert_matches_dense(jax.grad(lambda x: fn(x).sum()), kind(X), transform=wrap)


def test_custom_root_keeps_the_type():
    assert isinstance(assert_matches_dense(root, Sealed(X), transform=jax.jit), Sealed)


def richardson(w, b):
    matvec = lambda x: x + 0.1 * (w @ x)
    solve = lambda f, b: lax.fori_loop(0, 30, lambda _, x: x + b - f(x), b)
    return lax.custom_linear_solve(matvec, b, solve, solve)


@pytest.mark.parametrize(
    "args", [(low_rank(), X), (Sealed(M), X), (M, Sealed(X)), (low_rank(), Pair(X, X))]
)
def test_custom_linear_solve(args):
    assert_matches_dense(richardson, *args)
    assert_gradients_match(richardson, *args)
    assert_matches_dense(jax.grad(lambda *xs: richardson(*xs).sum(), 1), *args)


def test_custom_linear_solve_in_units():
    def fn(t, b):
        solve = lambda _, y: y / t
        return lax.custom_linear_solve(lambda x: x * t, b, solve, solve)

    args = Unitful(X, seconds), Unitful(M[0], meters)
    assert quax.quaxify(fn)(*args).units == {meters: 1, seconds: -1}
    gradient = jax.grad(lambda xs: quax.quaxify(fn)(*xs).array.sum())(args)
    assert_close(gradient, [-M[0] / X**2, 1 / X], 1e-4)


@pytest.mark.unchecked_leaks  # JAX's own `linear_call` holds its operands.
def test_linear_call():
    def fn(w, x):
        return linear_call(lambda w, x: w @ x, lambda w, g: 7 * (w.T @ g), w, x)

    loss = lambda x: quax.quaxify(fn)(Sealed(M), x).array.sum()
    assert_close(jax.grad(loss)(Sealed(X)).array, 7 * M.sum(0))
    with quax.strict():
        assert_matches_dense(fn, low_rank(), X)


@pytest.mark.parametrize("value", [Sealed(M), Pair(M, M)])
def test_custom_vmap(value):
    fn = jax.custom_batching.custom_vmap(lambda x, y: x * y)
    fn.def_vmap(lambda size, batched, x, y: (x * 5.0, True))
    assert type(assert_matches_dense(fn, value, X)) is type(value)
    outside = jax.vmap(quax.quaxify(fn), (0, None))(value, X)
    inside = quax.quaxify(jax.vmap(fn, (0, None)))(value, X)
    assert type(outside) is type(inside) is type(value)
    assert_close(dense([outside, inside]), [5 * dense(value)] * 2)


def test_composite():
    fn = lax.composite(lambda x: jnp.sin(x) * x, name="my.wave")
    assert isinstance(assert_matches_dense(fn, Sealed(X), transform=jax.jit), Sealed)


@EAGER_AND_JIT
@pytest.mark.parametrize("inner", [lambda f: f, jax.jit], ids=["direct", "in a jit"])
def test_closure_convert_hoists_a_value_that_is_differentiated(wrap, inner):
    def fn(w):
        converted, consts = jax.closure_convert(lambda x: (w * x).sum(), X)
        call = jax.custom_jvp(converted)
        call.defjvp(lambda xs, tangents: jax.jvp(converted, xs, tangents))
        return inner(call)(X, *consts)

    assert_close(wrap(jax.grad(lambda w: dense(quax.quaxify(fn)(w))))(Box(X)), X)
