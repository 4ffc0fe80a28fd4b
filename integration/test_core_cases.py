"""Core's shortcuts, at the places where a guess would be wrong for a real type."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
import numpy as np
import pint
import pytest
from jax import lax
from jax.scipy.sparse.linalg import cg
from sample_types import normal
from tolerance import assert_near

import quax
from quax_sparse import BCOO
from quax_units import Quantity as Q
from quax_units import magnitude

DENSE = jnp.array([1.0, -2.0, 0.0, 4.0])
A = BCOO.from_dense(DENSE)
M = np.array([[4.0, 1.0], [2.0, 3.0]], np.float32)
EAGER_AND_JIT = pytest.mark.parametrize(
    "wrap", [lambda f: f, jax.jit], ids=["eager", "jit"]
)


def run(fn, *args):
    return quax.quaxify(fn)(*args)


def test_wrappers_of_a_function_do_not_take_its_rule():
    clipped = run(jax.jit(partial(jnp.clip, max=1.0)), A)
    assert_near(clipped.todense(), [1, -2, 0, 1])
    leaky = jax.jit(partial(jax.nn.leaky_relu, negative_slope=0.2))
    assert_near(run(leaky, A).todense()[1], -0.4)
    static = jax.jit(jax.nn.leaky_relu, static_argnums=1)
    assert_near(run(lambda a: static(a, 0.2), A).todense()[1], -0.4)
    slope = jax.jit(jax.vmap(jax.grad(jax.nn.silu)))
    assert_near(quax.materialise(run(slope, A)), slope(DENSE))
    assert_near(run(jax.jit(jax.grad(jnp.hypot)), Q(3, "km"), Q(4, "km")), 0.6)
    with pytest.raises(pint.DimensionalityError):
        run(jax.jit(partial(jnp.isclose, atol=10.0)), Q(1, "m"), Q(2, "m"))
    with pytest.raises(pint.DimensionalityError):
        run(jax.jit(partial(jnp.nan_to_num, nan=5.0)), Q(np.nan, "m"))


@EAGER_AND_JIT
@pytest.mark.parametrize(
    "fn, power",
    [
        (jax.grad(jnp.hypot), 0),
        (jax.grad(jax.grad(jnp.hypot)), -1),
        (jax.grad(jnp.arctan2), -1),
        (jax.grad(lambda x, y: abs(x + 1j * y)), 0),
        (jax.grad(lambda x, y: jnp.hypot(x, 0.0) * y), 1),
        (
            lambda x, y: jax.vmap(jax.grad(jnp.hypot), (0, None))(jnp.stack([x, y]), y),
            0,
        ),
    ],
)
def test_derivatives_that_call_hypot(fn, power, wrap):
    def ours(x):
        out = wrap(quax.quaxify(wrap(fn)))(Q(x, "km"), Q(4000, "m"))
        return magnitude(out, f"km**{power}" if power else "").sum()

    theirs = lambda x: fn(x, 4.0).sum()
    assert_near(ours(3.0), theirs(3.0), rtol=1e-5)
    assert_near(jax.grad(ours)(3.0), jax.grad(theirs)(3.0), rtol=1e-4)


def test_a_wrapper_that_is_the_same_program_takes_the_rule():
    assert_near(run(jax.jit(jnp.deg2rad), Q(90, "deg")).m_as("rad"), np.pi / 2)


@EAGER_AND_JIT
def test_call_with_unused_results(wrap):
    def slope(fn):
        total = jax.jit(lambda w, m: jnp.sum(w * fn(m)))
        return wrap(quax.quaxify(jax.grad(total)))(1.0, Q(M, "km"))

    lower = slope(lambda m: jsl.lu(m)[1])
    assert not isinstance(lower, Q)
    assert_near(lower, 2.5)
    assert_near(slope(lambda m: jsl.lu(m, permute_l=True)[1]).m_as("km"), 7.5)
    assert_near(slope(lambda m: jsl.lu(m)[2]).m_as("km"), 7.5)


@pytest.mark.xfail(
    jax.__version_info__ >= (0, 12, 2),
    reason="`lstsq` now has a custom JVP, so a part of it cannot be recognised",
    raises=pint.DimensionalityError,
)
@EAGER_AND_JIT
def test_least_squares_with_unused_results(wrap):
    total = jax.jit(lambda w, m: jnp.sum(w * jnp.linalg.lstsq(m, m[:, 0])[0]))
    assert_near(wrap(quax.quaxify(jax.grad(total)))(1.0, Q(M, "km")), 1, rtol=1e-5)


def test_batched_call_with_unused_results():
    total = jax.jit(lambda w, m: jnp.sum(w * jax.vmap(jsl.lu)(m)[2]))
    slope = run(jax.grad(total), 1.0, Q(np.stack([M, M.T]), "km"))
    assert_near(slope.m_as("km"), 7.5 + 8.5)


def test_applying_a_function_to_zeros_gives_no_zeros():
    fn = lambda x: x + jnp.zeros(4).at[0].apply(jnp.exp)
    assert_near(quax.materialise(run(fn, A)), [2, -2, 0, 4])
    with pytest.raises(pint.DimensionalityError):
        run(fn, Q(DENSE, "m"))


@jax.custom_jvp
def tap(x):
    return 0 * x


tap.defjvp(lambda xs, ts: (tap(*xs), ts[0]))


@jax.custom_vjp
def tap_backwards(x):
    return 0 * x


tap_backwards.defvjp(lambda x: (0 * x, None), lambda _, g: (g,))


@EAGER_AND_JIT
@pytest.mark.parametrize("tap", [tap, tap_backwards])
def test_zeros_with_a_derivative_keep_their_unit(tap, wrap):
    def total(x, unit):
        add = wrap(quax.quaxify(lambda x, y: y + tap(x)))
        return add(Q(x, unit), Q(1, "m")).m_as("m")

    assert_near(jax.grad(total)(2.0, "km"), 1000)
    with pytest.raises(pint.DimensionalityError):
        jax.grad(total)(2.0, "s")


def test_zeros_with_no_derivative_stay_zeros():
    clip = jax.custom_vjp(lambda limit, x: x)
    clip.defvjp(lambda limit, x: (x, limit), lambda c, g: (None, jnp.clip(g, -c, c)))
    fn = lambda x, k: x + clip(2.0, jax.nn.relu(k * jnp.zeros_like(x)))
    out = jax.jit(quax.quaxify(fn))(Q(DENSE, "km"), 2.0)
    assert_near(out.m_as("km"), DENSE)


@EAGER_AND_JIT
def test_huge_broadcasts_have_the_derivatives_of_arrays(wrap):
    def stopped(y):
        return jnp.mean(lax.stop_gradient(jnp.full(2**20, tap(y)))) + y

    through_rule = lambda y: jnp.mean(tap_backwards(jnp.full(2**20, 0 * y))) + y
    for fn in (stopped, through_rule):
        assert_near(jax.grad(wrap(quax.quaxify(fn)))(2.0), jax.grad(fn)(2.0))


@EAGER_AND_JIT
@pytest.mark.parametrize(
    "use",
    [
        lambda c, s: jnp.exp(-c / s),
        lambda c, s: jnp.exp(-c / s / 2) * jnp.exp(-c / s / 2),
        jax.jit(lambda c, s: jnp.exp(-c / s)),
        lambda c, s: lax.fori_loop(0, 2, lambda _, y: y * jnp.exp(-c / s / 2), 1.0),
    ],
)
def test_gradient_of_a_closed_over_quantity(use, wrap):
    c = Q(1, "km")

    def slope(s, lift):
        return jax.grad(lambda c: use(c, s))(lift(c))

    for lift in (quax.lift, lambda x: x):
        right = wrap(quax.quaxify(partial(slope, lift=lift)))(Q(2, "km"))
        assert_near(right.m_as("1/km"), -np.exp(-0.5) / 2)
    by_number = lambda s: jax.grad(lambda n: use(Q(n, "km"), s))(1.0)
    assert_near(wrap(quax.quaxify(by_number))(Q(2, "km")), -np.exp(-0.5) / 2)


@pytest.mark.parametrize("size", [4, 4000])
@EAGER_AND_JIT
def test_dense_cotangent_of_a_backward_rule_is_reported(size, wrap):
    def loss(finish):
        product = jax.custom_vjp(lambda a, x: a @ x)
        product.defvjp(
            lambda a, x: (a @ x, x), lambda x, g: (finish(g[:, None] @ x[None]), None)
        )
        return wrap(jax.grad(lambda a: run(product, a, jnp.ones(size)).sum()))

    a = BCOO((np.ones(2, "f4"), [[0, 1], [2, 3]]), shape=(size, size)).plan()
    (entry,) = quax.explain(loss(partial(jnp.cumsum, axis=1)))(a)
    assert (entry.type, entry.bytes, entry.gradient) == (BCOO, 4 * size**2, True)
    with quax.strict():
        assert_near(loss(lambda g: 2 * g)(a).data, [2, 2])
        with pytest.raises(quax.MaterialisationError, match="dense gradient"):
            loss(partial(jnp.cumsum, axis=1))(a)


@pytest.mark.parametrize(
    "differentiate",
    [eqx.filter_grad, lambda f: eqx.filter_jit(eqx.filter_grad(f)),
     lambda f: eqx.filter_grad(eqx.filter_jit(f))],
    ids=["grad", "jit of grad", "grad of jit"],
)  # fmt: skip
@pytest.mark.parametrize("sparse", [0, 1])
def test_dense_layer_beside_a_sparse_one(sparse, differentiate):
    mlp, x = eqx.nn.MLP(4, 4, 4, 1, jnp.tanh, key=jax.random.key(0)), normal(0, 4)
    weight = lambda i: lambda model: model.layers[i].weight
    mixed = eqx.tree_at(weight(sparse), mlp, replace_fn=BCOO.from_dense)

    def gradient(model, i):
        loss = lambda w, model: eqx.tree_at(weight(i), model, w)(x).sum()
        return differentiate(loss)(weight(i)(model), model)

    with quax.strict():
        assert_near(run(gradient, mixed, 1 - sparse), gradient(mlp, 1 - sparse))
        with pytest.raises(quax.MaterialisationError, match="dense gradient"):
            run(gradient, mixed, sparse)


S = np.array([[4.0, 1, 0], [1, 3, 1], [0, 1, 5]], np.float32)
BODIES = {
    "solve": lambda c, _: jnp.linalg.solve(S, c),
    "cg": lambda c, _: cg(lambda v: S @ v, c)[0],
    "convolve": lambda c, _: jnp.convolve(c, S[0], "same"),
    "fft": lambda c, _: jnp.fft.ifft(2 * jnp.fft.fft(c)).real,
    "sort": lambda c, _: jnp.sort(c),
    "lstsq": lambda c, _: jnp.linalg.lstsq(S, c)[0],
    "cummax": lambda c, _: lax.cummax(c),
    "norm": lambda c, _: jnp.linalg.norm(c) * S[0],
    "ratio": lambda c, x: jnp.tanh(jnp.sort(c) / x) * x + jnp.sort(c) ** 2 / x,
    "inner loop": lambda c, _: lax.fori_loop(0, 2, lambda _, d: d + jnp.sort(c), 0 * c),
    "branch": lambda c, x: lax.cond(x[0] > x[1], jnp.sort, jnp.cumsum, c),
    "custom rule": lambda c, x: eqx.error_if((jnp.sort(c), x), x[0] > x[1], "")[0],
}


@EAGER_AND_JIT
@pytest.mark.parametrize("name", BODIES)
def test_loop_from_zeros(name, wrap):
    def loop(x):
        step = lambda _, c: BODIES[name](c, x) + x
        return lax.fori_loop(0, 2, step, jnp.zeros_like(x))

    x = jnp.array([1.0, 3.0, 2.0])
    out = wrap(quax.quaxify(loop))(Q(x, "km"))
    assert out.units == Q(1, "km").units
    with jax.disable_jit():
        assert_near(out.magnitude, loop(x), rtol=1e-4)


def test_loop_whose_carries_get_their_units_in_turn():
    def loop(x, t):
        step = lambda c: (c[0] + 1, jnp.sort(c[2]) / t, jnp.sort(c[1]) * t + x)
        return lax.while_loop(lambda c: c[0] < 3, step, (0, *jnp.zeros((2, 3))))[1]

    out = run(loop, Q(S[0], "km"), Q(2, "s"))
    assert_near(out.m_as("km/s"), loop(S[0], 2.0))


@pytest.mark.parametrize(
    "body", [lambda c: jnp.exp(jnp.sort(c)), lambda c: jnp.sort(c) * c, jnp.cos]
)
def test_loop_from_zeros_is_still_checked(body):
    loop = lambda x: lax.fori_loop(0, 2, lambda _, c: body(c) + x, jnp.zeros_like(x))
    with pytest.raises(pint.DimensionalityError):
        run(loop, Q(S[0], "km"))


@EAGER_AND_JIT
@pytest.mark.parametrize("on_error", ["raise", "nan", "breakpoint"])
def test_error_if_keeps_types(on_error, wrap):
    check = lambda xs, bad: eqx.error_if(xs, bad, "bad", on_error=on_error)
    fn = wrap(quax.quaxify(check))
    jax.clear_caches()  # A breakpoint leaves the stack's tracers in them.
    with quax.strict():
        q, a, plain = fn((Q(DENSE, "km"), A, DENSE), jnp.array(False))
    for array in (q.m_as("km"), a.todense(), plain):
        assert_near(array, DENSE)
    if on_error == "nan":
        q, plain = fn((Q(DENSE, "km"), DENSE), jnp.array(True))
        assert np.isnan([*q.m_as("km"), *plain]).all()


def test_error_if_opens_the_debugger(monkeypatch, capsys):
    stacks = []
    debugger = lambda frames, *_, **__: stacks.append(frames)
    monkeypatch.setattr("jax._src.debugger.core.get_debugger", lambda **_: debugger)
    monkeypatch.setattr("equinox._errors.EQX_ON_ERROR_BREAKPOINT_FRAMES", 1)
    check = lambda q, bad: eqx.error_if(q, bad, "too far", on_error="breakpoint")
    jax.clear_caches()
    assert np.isnan(run(check, Q(1, "km"), jnp.array(True)).m_as("km"))
    assert "too far" in capsys.readouterr().out
    ((frame,),) = stacks
    assert frame.locals["q"].m_as("km") == 1


def test_a_branch_of_nans_is_not_error_if():
    nans = np.full(4, np.nan, "f4")
    out = run(lambda a: lax.cond(True, lambda a: nans, lambda a: a, a), A)
    assert np.isnan(quax.materialise(out)).all()


FLAGS = ["jax_scan3", "jax_custom_jvp3", "jax_custom_vjp3", "jax_remat3"]


@pytest.fixture
def upgraded():
    before = {
        name: getattr(jax.config, name) for name in FLAGS if hasattr(jax.config, name)
    }
    for name in before:
        jax.config.update(name, True)
    yield
    for name, value in before.items():
        assert getattr(jax.config, name)
        jax.config.update(name, value)


@EAGER_AND_JIT
def test_upgrade_flags(upgraded, wrap):
    total = lambda a: run(lambda a: jax.checkpoint(jax.nn.relu)(a), a).sum()
    with quax.strict():
        assert_near(wrap(jax.grad(total))(A.plan()).todense(), [1, 0, 0, 1])
    walk = lambda x: lax.scan(lambda c, y: (c + y, c), jnp.zeros(()), x)
    end, history = wrap(quax.quaxify(walk))(Q(DENSE, "km"))
    assert_near([magnitude(end, "km"), *history.m_as("km")], [3, 0, 1, -1, -1])
