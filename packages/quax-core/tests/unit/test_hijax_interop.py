"""Why Quax is not built on hijax, and how the two compose."""

import dataclasses
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental import hijax
from jax.sharding import AxisType, PartitionSpec
from sample_types import Pair, Sealed, assert_close, dense, normal

import quax
from quax.examples.hijax import LeadingAxis, Unitful, meters, seconds
from quax.experimental.hijax import HiPrimitive, HiValue, register_rules

# On JAX 0.10 the leak checker objects to any hijax value under `jit`.
pytestmark = [pytest.mark.unchecked_leaks] * (jax.__version_info__ < (0, 11))

X = normal(0, 4)
METRES, SECONDS = Unitful(X, meters), Unitful(2 + X, seconds)
EAGER_AND_JIT = pytest.mark.parametrize(
    "wrap", [lambda f: f, jax.jit], ids=["eager", "jit"]
)


def test_a_hijax_type_is_the_counterpart_of_an_aval():
    assert issubclass(hijax.HiType, jax.core.AbstractValue)
    assert isinstance(METRES.aval(), jax.core.AbstractValue)
    assert not isinstance(METRES.leaf, hijax.HiType | quax.Value)


def test_jnp_rejects_a_hijax_tracer_and_forgets_a_subclass():
    with pytest.raises(TypeError):
        jax.make_jaxpr(jnp.sin)(METRES.leaf)

    class Tagged(jax.core.ShapedArray):
        pass

    tagged = Tagged((4,), X.dtype)
    result, _ = lax.sin_p.abstract_eval(tagged, accuracy=None)
    assert type(result) is jax.core.ShapedArray


def test_a_hijax_value_cannot_be_a_pytree():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass(frozen=True)
    class Both:
        array: jax.Array

    hijax.register_hitype(Both, lambda _: jax.typeof(METRES.leaf))
    # JAX takes it apart before asking its type, so the hijax type never appears.
    assert jax.make_jaxpr(lambda x: x)(Both(X)).in_avals == [jax.typeof(X)]
    assert jax.tree.leaves(METRES) == [METRES.leaf]


def test_importing_quax_leaves_hijax_alone():
    loaded = "{'jax.experimental.hijax', 'quax.experimental.hijax'} & set(sys.modules)"
    code = f"import sys, quax; assert not {loaded}"
    subprocess.run([sys.executable, "-c", code], check=True)


class Square(HiPrimitive):
    """Squares, with derivatives that are wrong on purpose so that we can see them."""

    def __init__(self, aval):
        self.in_avals, self.out_aval, self.params = (aval,), aval, {}
        super().__init__()

    def expand(self, x):
        return x * x

    def batch(self, axis_data, args, dims):
        return type(self)(jax.typeof(args[0]))(*args), dims[0]


class Forward(Square):
    def jvp(self, primals, tangents):
        return self(*primals), 5 * tangents[0] * primals[0]


class Backward(Square):
    def vjp_fwd(self, nonzeros, x):
        return self(x), x

    def vjp_bwd_retval(self, x, g):
        return (7 * g * x,)


class Both(Forward, Backward):
    pass


def using(kind):
    return lambda x: kind(jax.typeof(x))(x)


VALUES = pytest.mark.parametrize(
    "value", [Sealed(X), Pair(X / 4, 3 * X / 4)], ids=["one", "two"]
)


@EAGER_AND_JIT
@pytest.mark.parametrize("kind", [Square, Forward, Backward, Both])
def test_primitive_is_expanded_and_keeps_the_type(kind, wrap):
    fn = using(kind)
    for ours in (
        wrap(quax.quaxify(fn)),
        quax.quaxify(wrap(fn)),
        jax.vmap(wrap(quax.quaxify(fn))),
        wrap(quax.quaxify(jax.vmap(fn))),
    ):
        assert_close(ours(Sealed(X)).array, X * X)


@VALUES
@EAGER_AND_JIT
@pytest.mark.parametrize("kind", [Backward, Both])
def test_primitive_keeps_its_vjp(kind, wrap, value):
    fn = using(kind)
    outside = jax.grad(lambda x: dense(wrap(quax.quaxify(fn))(x)).sum())(value)
    assert_close(outside, [7 * X] * len(jax.tree.leaves(value)))
    assert_close(
        dense(quax.quaxify(jax.grad(lambda x: wrap(fn)(x).sum()))(value)), 7 * X
    )
    batched = jax.vmap(jax.grad(lambda x: dense(wrap(quax.quaxify(fn))(x))))(value)
    assert_close(batched, outside)


@VALUES
@EAGER_AND_JIT
@pytest.mark.parametrize("kind", [Forward, Both])
def test_primitive_keeps_its_jvp(kind, wrap, value):
    fn = using(kind)
    outside = jax.jvp(wrap(quax.quaxify(fn)), (value,), (value,))[1]
    inside = quax.quaxify(lambda x: jax.jvp(wrap(fn), (x,), (x,))[1])(value)
    assert_close(dense([outside, inside]), [5 * X * X] * 2)


def test_primitive_with_effects_and_a_derivative_materialises():
    class Noisy(Forward):
        effects = jax.make_jaxpr(lambda: jax.debug.print(""))().effects

    (entry,) = quax.explain(using(Noisy))(Pair(X, X))
    assert entry.type is Pair and entry.primitive == "call_hi_primitive"


@EAGER_AND_JIT
def test_arithmetic_on_a_hijax_leaf(wrap):
    out = wrap(quax.quaxify(lambda x, t: jnp.sum(x / t + 2 * x / t)))(METRES, SECONDS)
    assert out.units == {meters: 1, seconds: -1}
    assert_close(out.array, jnp.sum(3 * X / (2 + X)))
    with pytest.raises(ValueError, match="Cannot combine units"):
        wrap(quax.quaxify(jnp.add))(METRES, SECONDS)
    with pytest.raises(ValueError, match="Refusing to materialise Unitful array"):
        wrap(quax.quaxify(jnp.sin))(METRES)


@jax.custom_vjp
def square(x):
    return x * x


square.defvjp(lambda x: (x * x, x), lambda x, g: (2 * g * x,))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x * x,
        jax.jit(lambda x: x * x),
        lambda x: x * lax.stop_gradient(x) + x * x / 2,
        lambda x: lax.map(lambda y: y * y, x),
        lambda x: lax.cond(True, lambda: x * x, lambda: -x * x),
        square,
    ],
)
def test_gradient_has_inverted_units(fn):
    gradient = jax.grad(lambda x: quax.quaxify(fn)(x).array.sum())(METRES)
    assert gradient.units == {meters: -1}
    assert_close(gradient.array, 2 * X)


def test_gradient_through_checkpoint():
    fn = quax.quaxify(jax.checkpoint(lambda x: x * x))
    gradient = jax.grad(lambda x: fn(x).array.sum())
    if jax.__version_info__ < (0, 12):
        with pytest.raises(ValueError, match="Expected cotangent type"):
            gradient(METRES)
    else:
        assert gradient(METRES).units == {meters: -1}


def test_jaxpr_shows_the_units():
    text = str(jax.make_jaxpr(quax.quaxify(jnp.divide))(METRES, SECONDS))
    assert "f32[4]{m}" in text and "f32[4]{m s^-1}" in text


def test_type_carries_a_sharding():
    with jax.set_mesh(jax.make_mesh((4,), ("x",), (AxisType.Explicit,))):
        x = Unitful(jax.device_put(X, PartitionSpec("x")), meters)
        out = jax.jit(quax.quaxify(lambda x: x * x))(x)
        assert jax.typeof(out.leaf).sharding.spec == PartitionSpec("x")
        assert "4@x" in jax.typeof(out.leaf).str_short()
        assert_close(out.array, X * X)


def test_loops_and_branches_check_units():
    total = quax.quaxify(lambda x: lax.fori_loop(0, 3, lambda _, c: c + x, x))(METRES)
    assert_close(total.array, 4 * X)
    with pytest.raises(TypeError, match="`lax.scan` carry changed structure"):
        quax.quaxify(lambda x: lax.fori_loop(0, 3, lambda _, c: c * c, x))(METRES)
    with pytest.raises(ValueError, match="Refusing"):
        quax.quaxify(lambda x: lax.cond(True, lambda: x, lambda: x * x))(METRES)


def test_vmap_on_either_side():
    fn = lambda x: x * x
    outside = jax.vmap(quax.quaxify(fn), LeadingAxis(), LeadingAxis(), axis_size=4)
    for out in (quax.quaxify(jax.vmap(fn))(METRES), outside(METRES)):
        assert out.units == {meters: 2}
        assert_close(out.array, X * X)


def test_register_rules_passes_only_the_named_parameters():
    class Mine(HiValue):
        pass

    def power(leaf, y):
        return Unitful(Unitful.from_leaf(leaf).array ** y, {meters: y}).leaf

    register_rules(Mine, {lax.integer_pow_p: power, lax.sin_p: lambda leaf: leaf})
    out = quax.quaxify(lambda x: jnp.sin(x) ** 3)(Mine(METRES.leaf))
    assert isinstance(out, Mine)
    assert_close(Unitful.from_leaf(out.leaf).array, X**3)
