"""Derivatives of quantities and sparse arrays through core's handlers."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from sample_types import normal
from tolerance import assert_near

import quax
from quax_sparse import BCOO
from quax_units import Quantity as Q

EAGER_AND_JIT = pytest.mark.parametrize(
    "wrap", [lambda f: f, jax.jit], ids=["eager", "jit"]
)


def run(fn, *args):
    return quax.quaxify(fn)(*args)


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


def test_a_tangent_in_another_unit_is_rescaled():
    @jax.custom_jvp
    def identity(x, _):
        return x

    identity.defjvp(lambda xs, ts: (xs[0], ts[1]))
    primals = Q(1.0, "km"), Q(1.0, "m")
    _, tangent = jax.jvp(quax.quaxify(identity), primals, primals)
    assert float(tangent.m_as("m")) == pytest.approx(1)


def test_a_backward_rule_under_an_inner_vmap_has_a_dense_gradient():
    product = jax.custom_vjp(jnp.matmul)
    product.defvjp(lambda a, x: (a @ x, (a, x)), lambda s, g: (g @ s[1].T, s[0].T @ g))
    each = quax.quaxify(jax.vmap(product, (None, 0)))
    gradient = jax.grad(lambda a: each(a, jnp.ones((4, 3, 2))).sum())
    report = quax.explain(gradient)(BCOO.from_dense(jnp.eye(3)).plan())
    assert any(entry.gradient for entry in report)
