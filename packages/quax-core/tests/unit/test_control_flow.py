"""Values through jit, branches and loops, with each transformation on either side."""

import gc
import weakref

import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import pytest
from jax import lax
from sample_types import (
    Bare,
    Box,
    HookedScaled,
    Length,
    Pair,
    Scaled,
    Sealed,
    assert_close,
    assert_gradients_match,
    assert_matches_dense,
    dense,
    low_rank,
    normal,
)

import quax
from quax.examples.unitful import Unitful, meters
from quax.examples.zero import Zero

X, M = normal(0, 3), normal(1, 3, 3)


@jax.custom_jvp
def steep(x):
    return jnp.sin(x)


steep.defjvp(lambda p, t: (steep(*p), 3 * t[0] * jnp.cos(p[0])))


@jax.custom_vjp
def sevenfold(x):
    return jnp.sin(x)


sevenfold.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (7 * g * jnp.cos(x),))

PROGRAMS = {
    "jit": jax.jit(lambda x: x * jnp.sin(x)),
    "cond": lambda x: lax.cond(x[0] > 0, jnp.sin, lambda y: y * x, x),
    "switch": lambda x: lax.switch(jnp.argmax(x), [jnp.sin, jnp.cos, jnp.negative], x),
    "scan": lambda x: lax.scan(lambda c, y: (c * y, c + y), x[0], x, reverse=True)[1],
    "fori": lambda x: lax.fori_loop(0, 3, lambda i, c: jnp.sin(c) + x * i, x),
    "while": lambda x: lax.while_loop(lambda c: c @ c < 50, lambda c: 2 * c + x, x),
    "checkpoint": jax.checkpoint(lambda x: x * jnp.sin(x)),
    "custom_jvp": steep,
    "custom_vjp": sevenfold,
}
TRANSFORMS = {
    "none": lambda f: f,
    "jit": jax.jit,
    "grad": lambda f: jax.grad(lambda x: jnp.sum(dense(f(x)))),
    "jvp": lambda f: lambda x: jax.jvp(f, (x,), (x,))[1],
    "vmap": lambda f: (
        lambda x: jax.vmap(f)(jax.tree.map(lambda y: jnp.stack([y, -2 * y]), x))
    ),
}
JAX_REFUSES = {("while", "grad"), ("custom_vjp", "jvp")}


@pytest.mark.parametrize("side", ["inside", "outside"])
@pytest.mark.parametrize(
    ("program", "transform"),
    [(p, t) for p in PROGRAMS for t in TRANSFORMS if (p, t) not in JAX_REFUSES],
)
def test_type_is_kept(program, transform, side):
    fn, wrap = PROGRAMS[program], TRANSFORMS[transform]
    ours = quax.quaxify(wrap(fn)) if side == "inside" else wrap(quax.quaxify(fn))
    out = ours(Sealed(X))
    assert isinstance(out, Sealed)
    assert_close(out.array, wrap(fn)(X))


@pytest.mark.parametrize("name", sorted(PROGRAMS.keys() - {"while"}))
def test_gradients_of_several_leaves(name):
    assert_gradients_match(PROGRAMS[name], Pair(X, normal(2, 3)))


@pytest.mark.unchecked_leaks
def test_cached_body_notices_leaf_shapes():
    @jax.jit
    def fn(w, x):
        return lax.scan(lambda c, _: (w @ c, None), x, length=2)[0]

    for rank in (1, 3, 1):
        assert_matches_dense(fn, low_rank(rank), X)


@pytest.mark.parametrize("length", [0, 1, 3])
@pytest.mark.parametrize("loop", ["scan", "while"])
@pytest.mark.parametrize(
    "body",
    [
        lambda a, b, v: (a + v, b),
        lambda a, b, v: (a, jnp.sin(b)),
        lambda a, b, v: (b, a),
        lambda a, b, v: (b * 2.0, a + b),
    ],
)
def test_carry_whose_number_of_leaves_changes(body, loop, length):
    def fn(plain, pair):
        step = lambda c: body(*c, pair)
        if loop == "scan":
            return lax.scan(lambda c, _: (step(c), c), (plain, pair), length=length)
        counted = lambda s: (s[0] + 1, step(s[1]))
        return lax.while_loop(lambda s: s[0] < length, counted, (0, (plain, pair)))

    assert_matches_dense(fn, X, Pair(2 * X, normal(2, 3)))


def test_carries_that_swap_leaf_shapes():
    swap = lambda a, b: lax.fori_loop(0, 3, lambda _, c: (c[1], c[0] * 2.0), (a, b))
    assert_matches_dense(swap, low_rank(1), low_rank(3, seed=5))


def test_branches_that_differ_only_in_leaf_shapes():
    pick = lambda a, b: lax.cond(False, lambda: a, lambda: b)
    assert_matches_dense(pick, low_rank(1), low_rank(3, seed=5))


def test_branches_with_constants_of_their_own():
    class Shifted(Bare):
        pass

    @quax.register(lax.sin_p)
    def _(x: Shifted, **params):
        return x.array + M[0]

    @quax.register(lax.cos_p)
    def _(x: Shifted, **params):
        return x.array + M[1]

    fn = quax.quaxify(lambda p, x: lax.cond(p, jnp.sin, jnp.cos, x))
    assert_close([fn(True, Shifted(X)), fn(False, Shifted(X))], [X + M[0], X + M[1]])


@pytest.mark.parametrize("side", ["inside", "outside"])
def test_vmap_of_cond_with_a_batched_predicate(side):
    fn = lambda p, x: lax.cond(p, lambda: 2 * x, lambda: -x)
    ours = (
        quax.quaxify(jax.vmap(fn)) if side == "inside" else jax.vmap(quax.quaxify(fn))
    )
    out = ours(jnp.array([True, False]), Unitful(jnp.array([1.0, 2.0]), meters))
    assert out.units == {meters: 1}
    assert out.array.tolist() == [2, -2]


def test_batched_while_with_leaves_of_other_shapes():
    def fn(w, limit):
        return lax.while_loop(
            lambda c: c[0] < limit, lambda c: (c[0] + 1, c[1] * 2.0), (0, w)
        )

    assert_matches_dense(jax.vmap(fn), low_rank(3), jnp.array([1, 2, 3]))


@pytest.mark.parametrize("kind", [Scaled, HookedScaled])
def test_scan_over_rows_with_column_scales(kind):
    fn = lambda m: lax.scan(lambda c, row: (c + row, row * c), X, m)
    assert_matches_dense(fn, kind(M, X))
    assert_gradients_match(fn, kind(M, X))
    (entry, *_) = quax.explain(fn)(kind(M, X))
    assert entry.bytes == (12 if kind is HookedScaled else 36)


def test_scan_over_square_factors():
    assert_matches_dense(lambda m: lax.map(jnp.sin, m), low_rank(rank=3, size=3))
    with quax.strict():
        assert_matches_dense(lambda m: lax.map(lambda row: row + row, m), Pair(M, M.T))


def test_stacked_values():
    stack = lambda x: lax.scan(lambda c, _: (c * 2.0, c), x, length=4)[1]
    assert quax.quaxify(stack)(Zero((3,), jnp.float32)).shape == (4, 3)
    assert isinstance(assert_matches_dense(stack, Pair(X, X)), Pair)
    assert_matches_dense(stack, low_rank(3))
    assert_matches_dense(stack, low_rank(1))
    assert_matches_dense(stack, HookedScaled(M, X))
    rows = lambda x: lax.scan(lambda c, row: (c + row, row + row), X, x)
    assert isinstance(assert_matches_dense(rows, Zero((4, 3), jnp.float32))[1], Zero)


KM, METRES = Length(X, 1000.0), Length(2 * X, 1.0)


@pytest.mark.parametrize(("pick", "expected"), [(0, 1000 * X), (1, 2 * X), (2, 0 * X)])
def test_join_at_a_branch(pick, expected):
    fn = lambda a, b: lax.switch(pick, [lambda: a, lambda: b, lambda: jnp.zeros(3)])
    out = quax.quaxify(fn)(KM, METRES)
    assert out.metres == 1
    assert_close(out.array, expected)


@pytest.mark.parametrize("steps", [0, 3])
def test_join_at_a_carry(steps):
    def fn(a, b, steps):
        body = lambda _, c: (c[0] + b, c[1] + c[0])
        return lax.fori_loop(0, steps, body, (a, jnp.zeros(3)))

    out = quax.quaxify(fn)(KM, METRES, jnp.array(steps))
    assert_close([y.to(1).array for y in out], fn(1000 * X, 2 * X, steps))


def test_join_that_never_settles():
    class Growing(Length):
        def join(self, other):
            return (Growing(self.array, max(self.metres, other.metres) + 1),) * 2

    with pytest.raises(TypeError, match="still changing after 8 passes"):
        fn = lambda a, b: lax.fori_loop(0, 2, lambda _, c: b, a)
        quax.quaxify(fn)(Growing(X, 1), Growing(X, 2))


def test_join_that_leaves_two_structures():
    class Careless(Length):
        def join(self, other):
            return self, other

    with pytest.raises(TypeError, match="Careless.join must give its two results one"):
        fn = lambda a, b: lax.cond(True, lambda: a, lambda: b)
        quax.quaxify(fn)(Careless(X, 1), Careless(X, 2))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_error_if(wrap):
    check = wrap(quax.quaxify(lambda x, bad: eqx.error_if(x, bad, "it went wrong")))
    out = check(Unitful(X, meters), jnp.array(False))
    assert out.units == {meters: 1}
    assert_close(out.array, X)
    assert_close(dense(check(low_rank(), jnp.array(False))), dense(low_rank()))
    for value in (Unitful(X, meters), Zero((3,), jnp.float32)):
        with pytest.raises(Exception, match="it went wrong"):
            jax.block_until_ready(check(value, jnp.array(True)))


def test_another_callback_returns_a_plain_array():
    def fn(x):
        other = lambda: jax.pure_callback(
            lambda: X, jax.ShapeDtypeStruct((3,), X.dtype)
        )
        return lax.cond(True, other, lambda: x)

    with pytest.raises(ValueError, match="Refusing"):
        quax.quaxify(fn)(Unitful(X, meters))


@pytest.mark.parametrize("kind", ["lax", "checkpointed", "bounded"])
@pytest.mark.parametrize("value", [Sealed(X), Pair(X, X)])
@pytest.mark.unchecked_leaks  # The checker objects to these loops on plain arrays too.
def test_equinox_loops(kind, value):
    def fn(x):
        def body(c):
            return c[0] + 1, c[1] * 0.5 + x, c[2].at[c[0]].set(c[1])

        start = 0, x, jnp.zeros((4, 3))
        options = {"max_steps": 4, "kind": kind, "buffers": lambda c: c[2]}
        return eqxi.while_loop(lambda c: c[0] < 3, body, start, **options)[1:]

    assert_matches_dense(fn, value)
    if kind != "lax":
        assert_gradients_match(fn, value)


def test_refs_and_keys_beside_values():
    def fn(x, key):
        total = jax.new_ref(jnp.zeros(3))

        def body(carry, key):
            total[...] += jax.random.normal(key, (3,))
            return carry * total[...], None

        out, _ = lax.scan(body, x, jax.random.split(key, 2))
        return out, jax.freeze(total)

    out, _ = assert_matches_dense(fn, Sealed(X), jax.random.key(0))
    assert isinstance(out, Sealed)
    assert_matches_dense(lambda x: jax.new_ref(x)[1], Pair(X, X))


def test_inner_jit_keeps_its_name_and_donation():
    def my_step(x, y):
        return x + y

    fn = quax.quaxify(jax.jit(my_step, donate_argnums=0))
    (eqn,) = jax.make_jaxpr(fn)(Pair(X, X), Pair(X, X)).eqns
    assert eqn.params["name"] == "my_step"
    assert eqn.params["donated_invars"] == (True, True, False, False)
    given = Pair(X + 0, X + 1)
    assert_close(dense(fn(given, Pair(X, X))), 4 * X + 1)
    assert given.left.is_deleted() and not X.is_deleted()


@pytest.mark.unchecked_leaks
@pytest.mark.parametrize("name", ["jit", "cond", "scan", "while"])
def test_eager_calls_compile_once(name, caplog):
    bodies = {
        "jit": jax.jit(jnp.multiply),
        "cond": lambda x, y: lax.cond(True, jnp.multiply, _second, x, y),
        "scan": lambda x, y: lax.scan(_keep, x, M)[0],
        "while": lambda x, y: lax.while_loop(_small, jnp.exp, x),
    }
    fn = quax.quaxify(bodies[name])
    first = fn(Box(X), 2.5)
    with jax.log_compiles():
        fn(Box(X), 3.5)
    assert "Compiling" not in caplog.text
    assert_close(dense(first), bodies[name](X, 2.5))


def _second(x, y):
    return jnp.broadcast_to(y, x.shape).astype(x.dtype)


def _keep(c, row):
    return c + row, None


def _small(c):
    return c[0] < 5


@pytest.mark.unchecked_leaks
def test_dropped_functions_free_their_jaxprs():
    references = []
    for i in range(10):
        fn = jax.jit(lambda x, i=i: lax.fori_loop(0, 2, lambda _, c: steep(c) * i, x))
        references.append(
            weakref.ref(
                quax.quaxify(lambda x, f=fn: [f(x), f.trace(x).jaxpr])(Box(X))[1]
            )
        )
    del fn
    for _ in range(3):
        gc.collect()
    assert [r() for r in references] == [None] * 10


@pytest.mark.unchecked_leaks
def test_nested_loops_are_not_retraced_exponentially():
    calls = []

    class Counted(Bare):
        pass

    @quax.register(lax.add_p)
    def _(x: Counted | jax.Array, y: Counted):
        calls.append(None)
        return Counted(quax.materialise(x) + y.array)

    def nest(depth, carry, value):
        if not depth:
            return carry + value
        return lax.fori_loop(0, 2, lambda _, c: nest(depth - 1, c, value), carry)

    out = quax.quaxify(lambda v: nest(8, Box(X) * 1.0, v))(Counted(X))
    assert_close(dense(out), 257 * X, 1e-4)
    assert len(calls) <= 3
