"""`quaxify`, `register`, the order of dispatch, and errors for bad types and rules."""

import threading
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import plum
import pytest
from jax import lax
from jax.typing import ArrayLike
from sample_types import Bare, Box, Pair, Sealed, assert_close, dense, normal

import quax
from quax._dispatch.operation import HANDLERS, Handler

X = normal(0, 3)


def fresh(base=Bare):
    """A new class, so that the rules of one test cannot reach another."""
    return type("Fresh", (base,), {})


def test_no_rule_materialises():
    out = quax.quaxify(jnp.sin)(Bare(X))
    assert isinstance(out, jax.Array)
    assert_close(out, np.sin(X))


def test_values_in_function_arguments_and_keywords():
    class Model(eqx.Module):
        weight: Sealed

        def __call__(self, x, *, bias):
            return {"y": self.weight * x["x"] + bias, "name": x["name"]}

    out = quax.quaxify(Model(Sealed(X)))({"x": Sealed(X), "name": "a"}, bias=Sealed(X))
    assert out["name"] == "a"
    assert_close(out["y"].array, X * X + X)


def test_result_is_a_named_pytree_and_a_method_decorator():
    class Model(eqx.Module):
        weight: Sealed

        @quax.quaxify
        def apply(self, x):
            """Multiply."""
            return self.weight * x

    assert (Model.apply.__name__, Model.apply.__doc__) == ("apply", "Multiply.")
    assert_close(Model(Sealed(X)).apply(2.0).array, 2 * X)
    wrapped = quax.quaxify(eqx.Partial(jnp.multiply, Sealed(X)))
    doubled = jax.tree.map(lambda x: 2 * x if eqx.is_array(x) else x, wrapped)
    assert_close(doubled(1.0).array, 2 * X)


def test_filter_spec_passes_values_to_a_nested_call():
    def outer(a, b):
        assert isinstance(a, jax.Array) and isinstance(b, Pair)
        return quax.quaxify(jnp.multiply)(b, a)

    spec = (False, (True, False), False)
    out = quax.quaxify(outer, spec)(Sealed(X), Pair(X, 2 * X))
    assert isinstance(out, Pair) and isinstance(out.left, Sealed)
    assert_close(out.left.array + out.right.array, 3 * X * X)


def test_filter_spec_may_be_a_function():
    seen = quax.quaxify(
        lambda a, b: (isinstance(a, Bare), isinstance(b, Pair)),
        lambda x: isinstance(x, Bare),
    )
    assert seen(Bare(X), Pair(X, X)) == (False, True)


def test_filter_spec_of_the_wrong_structure():
    with pytest.raises(ValueError, match=r"prefix of `\(fn, args, kwargs\)`"):
        quax.quaxify(jnp.add, (True, False))(Bare(X), X)


def test_rules_by_subclass_union_varargs_and_precedence():
    Parent = fresh()
    Child = fresh(Parent)

    @quax.register(lax.sin_p)
    def _(x: Parent, **params):
        return x.array + 1

    @quax.register(lax.sin_p)
    def _(x: Child, **params):
        return x.array + 2

    @quax.register(lax.concatenate_p)
    def _(*xs: Parent | ArrayLike, dimension):
        return Parent(lax.concatenate(dense(xs), dimension))

    @quax.register(lax.max_p)
    def _(x: Child, y: Parent):
        return x.array

    @quax.register(lax.max_p, precedence=1)
    def _(x: Parent, y: Child):
        return y.array

    assert_close(quax.quaxify(jnp.sin)(Parent(X)), X + 1)
    assert_close(quax.quaxify(jnp.sin)(Child(X)), X + 2)
    join = quax.quaxify(lambda *xs: jnp.concatenate(xs))
    assert isinstance(join(X, Child(X), X), Parent)
    assert isinstance(join(X, X), jax.Array)
    assert_close(quax.quaxify(jnp.maximum)(Child(X), Child(-X)), -X)


def test_rule_on_plain_arrays_alone():
    primitive = jax.extend.core.Primitive("double")
    primitive.def_abstract_eval(lambda x: x)
    quax.register(primitive)(lambda x: 2 * x)
    assert_close(quax.quaxify(jax.jit(primitive.bind))(X), 2 * X)


def test_rule_may_decline():
    Kind = fresh(Box)

    @quax.register(lax.neg_p)
    def _(x: Kind):
        return NotImplemented

    assert_close(quax.quaxify(jnp.negative)(Kind(X)).array, -X)


@pytest.mark.parametrize(
    ("name", "fn"),
    [
        ("scan", lambda x: lax.scan(lambda c, _: (c * 2, None), x, length=2)[0]),
        ("cond", lambda x: lax.cond(True, jnp.sin, jnp.cos, x)),
        ("stop_gradient", lax.stop_gradient),
    ],
)
def test_rule_beats_core(name, fn):
    Kind, primitive = fresh(), quax.primitive(name)

    @quax.register(primitive)
    def _(*xs: Kind | ArrayLike, **params):
        return [X + 7] if primitive.multiple_results else X + 7

    assert_close(quax.quaxify(fn)(Kind(X)), X + 7)


@pytest.mark.unchecked_leaks
@pytest.mark.parametrize(
    "fn",
    [
        jax.jit(jnp.sin),
        lambda x: lax.scan(lambda c, y: (c, jnp.sin(y)), 0, x)[1],
        lambda x: lax.cond(True, jnp.sin, jnp.sin, x),
    ],
)
def test_rule_registered_after_a_first_call(fn):
    Kind = fresh()
    assert_close(quax.quaxify(fn)(Kind(X)), np.sin(X))

    @quax.register(lax.sin_p)
    def _(x: Kind, **params):
        return x.array

    assert_close(quax.quaxify(fn)(Kind(X)), X)


def test_order_of_dispatch(monkeypatch):
    """The six steps of `docs/writing-a-type.md`. Each declines, so that all run."""
    steps = []

    def declining(name):
        return lambda *args: steps.append(name) or NotImplemented

    class Label(Bare):
        is_dense = True
        defer_elementwise = staticmethod(declining("defer"))
        default = staticmethod(declining("the default of an is_dense type"))

        def materialise(self):
            steps.append("is_dense")
            return self.array

    class Mine(Bare):
        defer_elementwise = staticmethod(Label.defer_elementwise)
        default = staticmethod(declining("default"))

        def materialise(self):
            steps.append("materialise")
            return self.array

    @quax.register(lax.atan2_p)
    def _(x: Mine, y: Label):
        return declining("specific rule")()

    @quax.register(lax.atan2_p)
    def _(x: Mine, y: Label | ArrayLike):
        return declining("general rule")()

    monkeypatch.setitem(HANDLERS, lax.atan2_p, Handler(declining("handler"), False))
    out = quax.quaxify(lax.atan2)(Mine(X), Label(X + 1))
    assert steps == [
        *("specific rule", "handler", "defer", "is_dense"),
        *("general rule", "handler", "defer", "default", "materialise"),
    ]
    assert_close(out, np.arctan2(X, X + 1))


def test_substitute_is_named_in_the_error():
    class Mine(Bare):
        substitutes: ClassVar = {"halved": "`x / 2`"}

    with pytest.raises(AttributeError) as caught:
        quax.quaxify(lambda x: x.halved())(Mine(X))
    assert "use `x / 2`" in "".join(caught.value.__notes__)


def test_two_defaults_conflict():
    class Other(Bare):
        @staticmethod
        def default(primitive, values, params):
            return X

    with pytest.raises(TypeError, match="Both Box and Other override `default`"):
        quax.quaxify(jnp.add)(Box(X), Other(X))
    assert_close(quax.quaxify(jnp.add)(Box(X), Sealed(X)).array, 2 * X)


def test_dense_label_gives_way_to_other_types():
    class Label(Bare):
        is_dense = True

    with quax.strict():
        out = quax.quaxify(jnp.multiply)(Pair(X, X), Label(X))
    assert isinstance(out, Pair)
    assert_close(dense(out), 2 * X * X)


def test_array_attributes():
    value = Bare(jnp.ones((2, 3), jnp.float16))
    assert (value.shape, value.dtype, value.ndim, value.size) == (
        (2, 3),
        "float16",
        2,
        6,
    )


def test_eager_code_branches_on_plain_results():
    def fn(value, plain):
        assert float(jnp.sum(plain)) == 3.0
        assert np.asarray(jnp.zeros(2)).tolist() == [0, 0]
        if jnp.sum(plain) > 0 and jnp.max(value) > -10:
            return jnp.compress(jnp.array([True, False, True]), value)[plain[:2] > 0]

    assert_close(quax.quaxify(fn)(Sealed(X), jnp.ones(3)).array, X[::2])


def test_eager_code_converts_a_value_that_is_willing():
    convert = lambda x: (
        float(x[0]),
        bool(x[1]),
        x[2].item(),
        np.asarray(x),
        x.tolist(),
    )
    assert_close(quax.quaxify(convert)(Box(X)), convert(X))
    with pytest.raises(RuntimeError, match="Sealed was materialised"):
        quax.quaxify(convert)(Sealed(X))
    for attempt in (float, bool, lambda x: x.item()):
        with pytest.raises(jax.errors.ConcretizationTypeError):
            jax.jit(quax.quaxify(attempt))(Box(X[0]))


def test_own_attributes_are_hidden_inside():
    with pytest.raises(AttributeError, match="a Pair looks like an array.*`.left`"):
        quax.quaxify(lambda x: x.left)(Pair(X, X))


def test_threads_are_independent():
    barrier, results = threading.Barrier(2, timeout=60), {}

    def inside():
        def fn(x):
            barrier.wait()
            barrier.wait()
            return x * Sealed(X)

        with quax.strict():
            results["inside"] = quax.quaxify(fn)(Sealed(X))

    thread = threading.Thread(target=inside)
    thread.start()
    barrier.wait()
    results["outside"] = Pair(X, X) * Pair(X, X), Sealed(X) + 1
    barrier.wait()
    thread.join()
    assert isinstance(results["outside"][1], Sealed)
    assert_close(dense(results), {"inside": X * X, "outside": (4 * X * X, X + 1)})


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (
            lambda x: x.array[:1],
            r"wrong shape: expected shape \(3,\).*got shape \(1,\)",
        ),
        (lambda x: Bare(x.array.astype(jnp.float16)), "wrong dtype.*float32.*float16"),
        (lambda x: None, "returned NoneType"),
        (lambda x: [x], "returned list"),
    ],
)
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_rule_with_a_wrong_result(result, message, wrap):
    Kind = fresh()

    @quax.register(lax.neg_p)
    def my_rule(x: Kind):
        return result(x)

    with pytest.raises(TypeError, match=f"my_rule` for `neg` .*{message}"):
        quax.quaxify(wrap(lambda x: -x))(Kind(X))


def test_rule_with_too_few_results():
    Kind = fresh()

    @quax.register(lax.top_k_p)
    def _(x: Kind, **params):
        return [x]

    with pytest.raises(TypeError, match="list of 2 results, but returned 1"):
        quax.quaxify(lambda x: lax.top_k(x, 3))(Kind(X))


def test_aval_that_is_no_abstract_value():
    class Wrong(Bare):
        def aval(self):
            return jax.ShapeDtypeStruct((3,), jnp.float32)

    with pytest.raises(TypeError, match=r"Wrong.aval\(\) returned ShapeDtypeStruct"):
        quax.quaxify(jnp.sin)(Wrong(X))


def test_materialise_that_disagrees_with_aval():
    class Wrong(Bare):
        def materialise(self):
            return self.array[:1]

    with pytest.raises(TypeError, match="must agree in shape and dtype"):
        quax.quaxify(lambda x: x + X)(Wrong(X))


def test_ambiguous_rules():
    Kind = fresh()

    @quax.register(lax.sub_p)
    def _(x: Kind, y: Bare):
        return x

    @quax.register(lax.sub_p)
    def _(x: Bare, y: Kind):
        return y

    with pytest.raises(plum.AmbiguousLookupError, match="higher `precedence`"):
        quax.quaxify(jnp.subtract)(Kind(X), Kind(X))


def test_operands_that_are_not_arrays():
    with pytest.raises(TypeError, match="'Box' and 'str'"):
        Box(X) - "metres"
    with pytest.raises(TypeError, match="str"):
        quax.quaxify(lax.add)(Box(X), "metres")
    with pytest.raises(TypeError, match="not str"):
        quax.lift("metres")
    with pytest.raises(TypeError, match="takes a function"):
        quax.quaxify(Box(X))
    with pytest.raises(TypeError, match="takes a JAX primitive"):
        quax.register(jnp.add)
