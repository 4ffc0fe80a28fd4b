"""A Value that quaxified code closes over, or builds, acts as an argument does."""

import copy
import functools
import gc
import pickle
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from sample_types import Bare, Pair, assert_close, dense, low_rank, normal
from whole_programs import PROGRAMS

import quax

M = normal(0, 3, 3)


class WithOwnOperators(quax.ArrayValue):
    log: jax.Array

    def aval(self):
        return jax.typeof(self.log)

    def materialise(self):
        return jnp.exp(self.log)

    def __mul__(self, other):
        return quax.quaxify(jnp.multiply)(self, other)


VALUES = {"bare": Bare(M), "factors": low_rank(3), "operators": WithOwnOperators(M)}


@pytest.mark.parametrize("kind", VALUES)
@pytest.mark.parametrize("name", PROGRAMS)
def test_closed_over(name, kind):
    fn, value = PROGRAMS[name], VALUES[kind]
    out = quax.quaxify(functools.partial(fn, value))()
    assert_close(dense(out), fn(dense(value)), 1e-4)


@pytest.mark.parametrize("name", PROGRAMS)
def test_built_under_jit_and_grad(name):
    def loss(build):
        fn = lambda m: jax.tree.leaves(PROGRAMS[name](build(m)))
        return jax.grad(lambda m: sum(jnp.sum(jnp.sin(y)) for y in fn(m)))

    ours = jax.jit(quax.quaxify(loss(WithOwnOperators)))(M / 2)
    assert_close(ours, loss(jnp.exp)(M / 2), 1e-3)


def test_paths_end_at_the_value():
    def names(tree):
        found = jax.tree.map_with_path(lambda path, _: path[-1].key, tree)
        return found, [path for path, _ in jax.tree.leaves_with_path(tree)]

    closed_over = functools.partial(names, {"kernel": Pair(M, M)})
    assert quax.quaxify(closed_over)() == names({"kernel": M})


def test_a_types_own_code_sees_its_leaves():
    class Halving(Pair):
        def __init__(self, pair):
            self.left, self.right = jax.tree.leaves(pair)

        @property
        def stored(self):
            return sum(leaf.size for leaf in jax.tree.leaves(self))

        def without_right(self):
            return eqx.tree_at(lambda x: x.right, self, 0 * self.right)

    def fn():
        x = Halving(Pair(M, M.T))
        return x.stored, x.without_right() + 0

    assert_close(dense(quax.quaxify(fn)()), (18, M))


def test_methods_of_every_kind_see_leaves():
    class Mixin:
        def inherited(self):
            return len(jax.tree.leaves(self))

    class Counting(Mixin, Pair):
        static = staticmethod(lambda x: len(jax.tree.leaves(x)))
        of_class = classmethod(lambda _, x: len(jax.tree.leaves(x)))
        jitted = jax.jit(lambda self: len(jax.tree.leaves(self)))

    x = Counting(M, M)
    counts = lambda: [x.inherited(), Counting.static(x), x.of_class(x), x.jitted()]
    assert quax.quaxify(counts)() == [2] * 4


def test_derivative_of_a_built_result():
    for jacobian in jax.jacfwd, jax.jacrev:
        out = quax.quaxify(jacobian(WithOwnOperators))(M[0])
        assert_close(out, jnp.diag(jnp.exp(M[0])))


def test_mask_made_outside():
    tree = {"w": Pair(M, M), "b": M}
    mask = jax.tree.map(lambda _: True, tree)
    out = quax.quaxify(lambda: eqx.combine(*eqx.partition(tree, mask))["w"] * 2)()
    assert_close(dense(out), 4 * M)


def test_halves_that_could_pass_for_whole():
    class Optional(Bare):
        factor: jax.Array | None

        def materialise(self):
            return self.array * (1 if self.factor is None else self.factor)

    halves = eqx.partition(Optional(M, jnp.array(3)), eqx.is_inexact_array)
    assert_close(quax.quaxify(lambda: jnp.sum(eqx.combine(*halves)))(), 3 * M.sum())
    through_jit = jax.jit(lambda half: jnp.sum(eqx.combine(half, halves[1])))
    with pytest.raises(TypeError, match="part of a.*Optional"):
        quax.quaxify(lambda: through_jit(halves[0]))()


def test_sees_leaves():
    x = low_rank()
    gradient = lambda: jax.grad(lambda x: jnp.sum(jnp.sin(x)))(x)
    wanted = jax.grad(lambda x: jnp.sum(jnp.sin(dense(x))))(x)
    assert_close(quax.quaxify(quax.sees_leaves(gradient))(), wanted)


def test_templates_and_halves_stay_containers():
    x = low_rank()
    template, halves = jax.eval_shape(lambda: x), eqx.partition(x, lambda y: y is x.a)

    def fn():
        assert len(jax.tree.leaves(template)) == 3
        return jax.jit(lambda *halves: jnp.sin(eqx.combine(*halves)))(*halves)

    assert_close(quax.quaxify(fn)(), jnp.sin(dense(x)))


def test_other_modules_are_flattened_by_equinox():
    class Layer(eqx.Module):
        weight: jax.Array

    assert quax.quaxify(lambda: len(jax.tree.leaves(Layer(Pair(M, M)))))() == 1
    assert len(jax.tree.leaves(Layer(Pair(M, M)))) == 2


def failed_construction(x):
    class Failing(Bare):
        def __init__(self, array):
            made.append(weakref.ref(self))
            raise ValueError

    made = []
    with pytest.raises(ValueError):
        Failing(x)
    return made[0]


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_copies_are_freed(duplicate):
    made = duplicate(Pair(M, M))
    assert_close(dense(made), 2 * M)
    gone = weakref.ref(made), failed_construction(M)
    del made
    gc.collect()
    assert [reference() for reference in gone] == [None, None]


def test_values_are_frozen():
    with pytest.raises(AttributeError, match="cannot assign"):
        Pair(M, M).left = M
