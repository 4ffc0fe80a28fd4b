"""`quaxify(f)` does what `f` does: to its containers, and under JAX's settings."""

import collections
import dataclasses
import functools
import gc
import pickle
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax
from sample_types import Bare, Box, Pair, Sealed, assert_close, dense, low_rank, normal

import quax
from quax._dispatch.trace import QuaxTrace

X, M = normal(0, 3), normal(1, 3, 3)
EACH_KIND = pytest.mark.parametrize(
    "kind", [jnp.asarray, Sealed], ids=["array", "Value"]
)
DICTS = [dict, collections.OrderedDict, functools.partial(collections.defaultdict, int)]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(slots=True)
class State:
    weights: dict
    steps: int = 0


@EACH_KIND
@pytest.mark.parametrize("container", DICTS)
def test_dicts_and_keywords_keep_their_order(container, kind):
    def net(state, **more):
        h, outs = X, {}
        for name, w in [*state.weights.items(), *more.items()]:
            h = outs[name] = w @ h
        return outs

    def run(fn, kind):
        layers = container({"in": kind(M), 2: kind(M.T + 1), "a": M})
        return fn(State(layers), z=kind(2 * M), b=M.T)

    ours, theirs = run(quax.quaxify(net), kind), run(net, jnp.asarray)
    assert list(ours) == list(theirs)
    assert_close(dense(list(ours.values())), list(theirs.values()), 1e-4)


def test_container_without_values_is_passed_as_it_is():
    given = {"cycle": [X]}
    given["cycle"].append(given)
    assert quax.quaxify(lambda x, d: (d is given, d))(Box(X), given) == (True, given)


@EACH_KIND
def test_changes_reach_the_caller(kind):
    def step(state, same, log, x):
        state.weights["w"] = state.weights.pop("w") - x
        state.steps += 1
        log.append(2 * same["w"])

    state, log = State({"w": kind(X), "b": kind(X)}), []
    weights, b = state.weights, state.weights["b"]
    quax.quaxify(step)(state, weights, log, kind(M[0]))
    assert (state.steps, list(weights)) == (1, ["b", "w"])
    assert state.weights is weights and weights["b"] is b
    assert type(log[0]) is type(weights["w"]) is type(kind(X))
    assert_close(dense([weights["w"], *log]), [X - M[0], 2 * (X - M[0])])


@jax.tree_util.register_pytree_node_class
class Stack:
    def __init__(self, items):
        self.items = list(items)

    def tree_flatten(self):
        return tuple(self.items), None

    @classmethod
    def tree_unflatten(cls, _, items):
        return cls(items)


@EACH_KIND
def test_only_the_changes_are_written_back_even_after_an_error(kind):
    def push(stack, counts, x):
        stack.items.append(2 * x)
        stack.height = 2
        counts["given"] += 1
        totals["closed over"] = 5
        raise KeyError

    stack, totals = Stack([kind(X)]), {"given": 0, "x": kind(X)}
    stack.note = "no part of the pytree"
    with pytest.raises(KeyError):
        quax.quaxify(push)(stack, totals, Box(X))
    assert_close(dense(stack.items), [X, 2 * X])
    assert type(stack.items[1]) is Box
    assert (stack.height, stack.note) == (2, "no part of the pytree")
    assert (totals["given"], totals["closed over"]) == (1, 5)


def test_what_a_copy_cannot_repeat_is_refused():
    given = {"x": Box(X), "n": 0}
    with pytest.raises(TypeError, match="by another route"):
        quax.quaxify(lambda d: (d.update(n=1), given.update(n=2)))(given)
    given["itself"] = given
    with pytest.raises(TypeError, match="both a Value and itself"):
        quax.quaxify(len)(given)


def test_returned_partial_is_still_one():
    out = quax.quaxify(lambda x: jax.tree_util.Partial(lax.mul, 2 * x))(Sealed(X))
    assert_close([out.args[0].array, out(X).array], [2 * X, 2 * X * X])


def test_filter_spec_may_take_one_use_of_a_value():
    x, seen = Box(X), []
    record = lambda d: seen.extend(map(quax.is_value, d.values()))
    quax.quaxify(record, (False, ({"z": True, "a": False},), False))({"z": x, "a": x})
    assert seen == [False, True]


@dataclasses.dataclass
class Result:
    value: object


@pytest.mark.parametrize(
    "hide",
    [
        Result,
        lambda y: Result({"a": [y]}),
        lambda y: lambda: y,
        lambda y: collections.deque([y]),
        lambda y: Result(y).__repr__,
    ],
)
def test_tracer_in_a_result_that_is_no_pytree(hide):
    with pytest.raises(TypeError, match="holds a tracer of a Box.*register_dataclass"):
        quax.quaxify(lambda x: hide(2 * x))(Box(X))
    assert_close(quax.quaxify(lambda x: Result(jnp.sin(x)))(Bare(X)).value, jnp.sin(X))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
@pytest.mark.parametrize("derive", [jax.vjp, jax.linearize])
def test_closure_of_jaxs_that_leaves(derive, wrap):
    fn, w = lambda w: derive(lambda z: z @ z, w)[1], low_rank()
    assert_close(dense(wrap(quax.quaxify(fn))(w)(M)), fn(dense(w))(M), 1e-4)


def test_eager_code_reads_a_value():
    x = Pair(jnp.array([3.0, 1.0, 3.0]), jnp.ones(3))
    assert_close(dense(quax.quaxify(lambda x: x[x > 2])(x)), [jnp.array([4.0, 4.0])])
    assert_close(dense(quax.quaxify(jnp.unique)(x)), [jnp.array([2.0, 4.0])])
    stored = pickle.loads(quax.quaxify(lambda x: pickle.dumps({"x": x + x}))(x))
    assert type(stored["x"]) is Pair
    assert_close(dense(stored), [jnp.array([8.0, 4.0, 8.0])])


@EACH_KIND
def test_set_mesh(kind):
    mesh = jax.make_mesh((1,), ("d",))

    def main(x):
        with jax.set_mesh(mesh):
            assert jax.sharding.get_mesh() == mesh
            return x * 2

    assert_close(dense(quax.quaxify(main)(kind(X))), 2 * X)
    with pytest.raises(ValueError, match="outside of `jax.jit`"):
        jax.jit(quax.quaxify(main))(kind(X))


@EACH_KIND
def test_disable_jit_lets_code_branch_on_numbers(kind):
    class Unruled(Sealed):
        pass

    @jax.jit
    def magnitude(x):
        return lax.fori_loop(0, 2, lambda i, y: -y if y[0] < 0 else y * [2, 3][i], x)

    x = -abs(X) if kind is jnp.asarray else Unruled(-abs(X))
    with jax.disable_jit():
        assert_close(dense(quax.quaxify(magnitude)(x)), 3 * abs(X))


@EACH_KIND
def test_export_with_a_symbolic_batch(kind):
    def fn(x):
        padded = jnp.concatenate([x, jnp.zeros_like(x)]).at[0].set(0)
        return lax.map(jnp.cumsum, padded * jnp.arange(3.0)).mean(0) + jnp.ones(x.shape)

    struct = jax.ShapeDtypeStruct(export.symbolic_shape("b, 3"), jnp.float32)
    template = jax.tree.map(lambda _: struct, kind(M))
    exported = export.export(jax.jit(quax.quaxify(fn)))(template)
    loaded = export.deserialize(exported.serialize())
    assert_close(dense(loaded.call(kind(M[:2]))), fn(M[:2]))


@pytest.mark.unchecked_leaks
def test_wrapping_a_function_again_traces_nothing():
    traces = []

    def fn(x):
        traces.append(None)
        return x + 1

    for _ in range(3):
        assert_close(dense(jax.jit(quax.quaxify(fn))(Box(X))), X + 1)
    assert len(traces) == 1
    other = functools.wraps(fn)(lambda x: x - 1)
    assert_close(dense(jax.jit(quax.quaxify(other))(Box(X))), X - 1)
    gone = weakref.ref(fn)
    del fn, other
    gc.collect()
    assert gone() is None


@pytest.mark.unchecked_leaks
def test_warm_call_on_plain_arrays_is_not_dispatched(monkeypatch):
    step = jax.jit(lambda xs, rate: [x * rate + 1 for x in xs])

    def train(xs):
        xs = step(xs, 0.5)
        monkeypatch.setattr(QuaxTrace, "_apply", None)
        return step(step(xs, 0.25), 2.0)

    assert_close(quax.quaxify(train)([X, M]), [X / 4 + 3.5, M / 4 + 3.5])


def test_warm_call_still_passes_on_what_is_known():
    class Asking(Bare):
        pass

    @quax.register(lax.add_p)
    def _(x: Asking, y: jax.Array):
        zeros = quax.known_zeros(y)
        seen.append((quax.known_fill(y), zeros is not None and zeros.tolist()))
        return x.array + y

    def fn(x, y):
        for _ in range(2):
            x + scale(jnp.zeros(3), y), x + scale(y, y), x + pad(y), x + blank(y)
        return lifting(y)

    scale, blank = jax.jit(lambda a, b: a * b), jax.jit(lambda a: jnp.zeros_like(a))
    pad = jax.jit(lambda a: jnp.pad(a[1:], (0, 1)))
    lifting, seen = jax.jit(lambda a: a * Sealed(X)), []
    assert_close(quax.quaxify(fn)(Asking(X), X).array, X * X)
    assert [fill is not None for fill, _ in seen] == [True, False, False, True] * 2
    assert seen[2][1] == seen[6][1] == [False, False, True]


def test_optimize_remat_is_kept():
    @functools.partial(jax.custom_vjp)
    def fn(x):
        return jnp.sin(x)

    forward = lambda x: (jnp.expm1(x) * 0 + jnp.sin(x), jnp.cos(x))
    fn.defvjp(forward, lambda c, g: (c * g,), optimize_remat=True)

    def primal(wrap, x):
        value = lambda x: jax.vjp(lambda x: dense(wrap(fn)(x)), x)[0]
        return jax.jit(value).lower(x).as_text()

    # With `JAX_CUSTOM_VJP3`, JAX itself runs the forward rule here.
    is_upgraded = getattr(jax.config, "jax_custom_vjp3", False)
    assert ("exponential" in primal(lambda f: f, X)) == is_upgraded
    assert is_upgraded or "exponential" not in primal(quax.quaxify, Sealed(X))
    gradient = jax.grad(lambda x: quax.quaxify(fn)(x).array.sum())(Sealed(X))
    assert_close(gradient.array, np.cos(X))
