"""Operations that change no value, shardings, and other higher-order primitives."""

import gc

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from sample_types import (
    Bare,
    HookedScaled,
    Pair,
    Scaled,
    Sealed,
    assert_close,
    assert_gradients_match,
    assert_matches_dense,
    low_rank,
    normal,
)

import quax
from quax._dispatch.operation import HANDLERS
from quax.examples.unitful import Unitful, meters
from quax.examples.zero import Zero

X, M = normal(0, 4), normal(1, 4, 4)
MESH = jax.make_mesh((2, 2), ("x", "y"), (AxisType.Auto,) * 2)
EAGER_AND_JIT = pytest.mark.parametrize(
    "wrap", [lambda f: f, jax.jit], ids=["eager", "jit"]
)


@EAGER_AND_JIT
@pytest.mark.parametrize("value", [Bare(X), low_rank(), Zero((2,), jnp.float32)])
@pytest.mark.parametrize(
    "fn",
    [
        lax.stop_gradient,
        jnp.copy,
        jax.device_put,
        lambda x: jax.device_put(x, jax.devices()[0]),
        lambda x: lax.optimization_barrier((x, jnp.ones(2)))[0],
        lambda x: checkpoint_name(x, "saved"),
        lambda x: lax.with_sharding_constraint(x, NamedSharding(MESH, P())),
    ],
)
def test_identity_keeps_any_type(fn, value, wrap):
    assert type(assert_matches_dense(fn, value, transform=wrap)) is type(value)


def test_stop_gradient_stops_every_leaf():
    assert_gradients_match(lambda w: lax.stop_gradient(w) @ X[:3], low_rank())


def test_weak_type_follows_the_program():
    fn = lambda x: x.astype(jnp.float32) * jnp.ones((), jnp.float16)
    assert quax.quaxify(fn)(Bare(jnp.asarray(2.0))).dtype == jnp.float32
    assert (
        quax.quaxify(lambda x: x * jnp.float16(1))(Bare(jnp.asarray(2.0))).dtype
        == "float16"
    )


@EAGER_AND_JIT
@pytest.mark.parametrize("ordered", [False, True])
def test_debug_print(wrap, ordered, capsys):
    def fn(x, pair):
        jax.debug.print("{} and {pair:.1f}", x, pair=pair, ordered=ordered)

    wrap(quax.quaxify(fn))(Unitful(jnp.array([1.5, 2.5]), meters), Pair(1.0, 2.0))
    jax.effects_barrier()
    printed = capsys.readouterr().out
    assert "[1.5, 2.5]" in printed and "{m: 1}" in printed and "and 3.0" in printed


def test_callbacks_and_reducers_materialise():
    def fn(x):
        doubled = jax.pure_callback(
            lambda y: 2 * y, jax.ShapeDtypeStruct(x.shape, x.dtype), x
        )
        return doubled, lax.reduce(
            x, 0.0, lambda a, b: a + b * Bare(jnp.ones(())), (0,)
        )

    assert_close(quax.quaxify(fn)(Pair(X, X)), (4 * X, 2 * X.sum()))


@pytest.mark.parametrize(
    "place",
    [
        lambda s: lambda x: lax.with_sharding_constraint(x, s),
        lambda s: lambda x: jax.device_put(x, s),
        lambda s: jax.jit(lambda x: x, out_shardings=s),
        lambda s: jax.jit(lax.stop_gradient, in_shardings=s),
    ],
)
def test_shardings_follow_the_leaves(place):
    fn = place(NamedSharding(MESH, P("x", "y")))
    out = assert_matches_dense(fn, HookedScaled(M, X))
    assert (out.array.sharding.spec, out.scales.sharding.spec) == (P("x", "y"), P("y"))
    assert assert_matches_dense(fn, Pair(M, M)).right.sharding.spec == P("x", "y")
    assert_matches_dense(fn, Scaled(M, X))


def sharded(fn, spec_in, spec_out):
    return jax.shard_map(fn, mesh=MESH, in_specs=spec_in, out_specs=spec_out)


@EAGER_AND_JIT
@pytest.mark.parametrize(
    "value",
    [
        Sealed(M),
        Pair(M, M.T),
        HookedScaled(M, X),
        Scaled(M, X),
        Zero((4, 4), jnp.float32),
    ],
    ids=lambda value: type(value).__name__,
)
def test_shard_map_inside(value, wrap):
    def body(block, v):
        total = lax.fori_loop(0, 2, lambda _, c: c + block @ v, block @ v)
        return block, lax.psum(total, "y")

    fn = sharded(body, (P("x", "y"), P("y")), (P("x", "y"), P("x")))
    block, _ = assert_matches_dense(fn, value, X, transform=wrap)
    assert isinstance(block, jax.Array if isinstance(value, Scaled) else type(value))


@pytest.mark.parametrize("value", [Sealed(M), HookedScaled(M, X), low_rank(size=4)])
@pytest.mark.unchecked_leaks  # The checker objects to this on plain arrays too.
def test_gradient_through_shard_map(value):
    body = lambda block, v: lax.psum(jax.nn.relu(block) @ v, "y")
    fn = sharded(body, (P("x", "y"), P("y")), P("x"))
    assert_gradients_match(fn, value, X, transform=jax.jit)


def test_shard_map_closes_over_a_value_and_keeps_a_whole_one():
    def fn(w, x):
        return sharded(
            lambda whole, rows: (w @ rows.T + whole @ rows.T).T, (P(), P("x")), P("x")
        )(w, x)

    with quax.strict():
        assert_matches_dense(fn, low_rank(size=4), M, transform=jax.jit)


@pytest.mark.unchecked_leaks
@pytest.mark.parametrize(
    "fn",
    [
        lambda m: lax.fori_loop(0, 2, lambda _, c: c + m, jnp.zeros_like(m)),
        lambda m: jax.reshard(m, P(None, "y")),
        lambda m: jax.shard_map(lambda rows: rows * rows, out_specs=P("x"))(m),
    ],
)
def test_shardings_in_types(fn):
    with jax.set_mesh(jax.make_mesh((2, 2), ("x", "y"), (AxisType.Explicit,) * 2)):
        value = Sealed(jax.device_put(M, P("x")))
        assert_matches_dense(lambda m: fn(m).sum(), value)
        assert_matches_dense(jax.grad(lambda m: fn(m).sum()), value)


@EAGER_AND_JIT
def test_shard_map_outside(wrap):
    body = lambda x: lax.psum(lax.fori_loop(0, 2, lambda _, c: c * x, x), "x")
    out = wrap(sharded(quax.quaxify(body), P("x"), P()))(Sealed(X))
    assert_close(out.array, X[:2] ** 3 + X[2:] ** 3)


# Their operands are materialised: the body is a scalar combiner or a kernel, works on
# mutable references, or is JAX's own staging of a derivative or another compiler's.
FALL_BACK = {
    "call_exported", "call_hi_primitive_linearized", "core_map", "cudnn_fusion",
    "custom_lin", "custom_partitioning", "fused", "mpmd_map", "pallas_call",
    "program_order", "reduce", "reduce_window", "run_scoped", "run_state", "scatter",
    "scatter-add", "scatter-max", "scatter-min", "scatter-mul", "scatter-sub",
    "select_and_scatter", "compute_on", "xla_metadata_call",
}  # fmt: skip
INLINED = {"call", "closed_call"}


def takes_a_jaxpr(primitive):
    """Whether any of JAX's rules for a primitive names a sub-program parameter."""
    pending, names = [primitive.impl, primitive.abstract_eval], set()
    while pending:
        fn = pending.pop()
        pending += [fn.func, *fn.args] if hasattr(fn, "func") else []
        pending += [fn.__wrapped__] if hasattr(fn, "__wrapped__") else []
        if code := getattr(fn, "__code__", None):
            names.update(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
            cells = [
                cell.cell_contents for cell in getattr(fn, "__closure__", None) or ()
            ]
            pending += [c for c in cells if callable(c) and c is not fn][:4]
    bodies = {"branches", "call", "callee"}
    custom = type(primitive).__name__ != "Primitive" and not primitive.name.startswith(
        ("box", "log", "new")
    )
    return custom or any("jaxpr" in name or name in bodies for name in names)


def test_every_higher_order_primitive_is_classified():
    gc.unfreeze()  # `conftest.py` hides the libraries' objects from the collector.
    ours = [
        p for p in gc.get_objects() if issubclass(type(p), jax.extend.core.Primitive)
    ]
    gc.freeze()
    found = {p.name for p in ours if quax.primitive(p.name) is p and takes_a_jaxpr(p)}
    assert {
        "cond",
        "scan",
        "jit",
        "custom_linear_solve",
        "linear_call",
        "reduce",
    } <= found
    handled = {p.name for p in HANDLERS}
    assert found - handled - FALL_BACK - INLINED == set()
