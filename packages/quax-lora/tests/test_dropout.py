"""Dropout on an adapter's input, and which examples share a mask."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from lora_samples import wide_base, wide_forward
from tolerance import assert_near

import quax
import quax_lora
from quax_lora import partition, with_dropout


@pytest.fixture(scope="module")
def base(normal):
    return wide_base(normal)


def identity_adapter(shape=(), n=50):
    """A zero base whose update is the identity, so that outputs show the mask."""
    eye = jnp.broadcast_to(jnp.eye(n), (*shape, n, n))
    return quax_lora.LoraArray(0 * eye, eye, eye, dropout=0.25)


def test_dropout_masks_the_adapters_input(key):
    w, x = identity_adapter(), jnp.ones((40, 50))
    np.testing.assert_array_equal(x @ w, x)
    with quax.strict():
        out = np.asarray(x @ with_dropout(w, key))
    assert_near(np.unique(out), [0, 4 / 3])
    assert 0.2 < np.mean(out == 0) < 0.3 and np.any(out[0] != out[1])
    np.testing.assert_array_equal(out, x @ with_dropout(w, key))
    assert np.any(out != x @ with_dropout(w, jax.random.key(1)))
    np.testing.assert_array_equal(quax_lora.merge(with_dropout(w, key)), np.eye(50))
    with pytest.raises(ValueError, match="dropout switched on"):
        partition(with_dropout(w, key))


def test_dropout_leaves_the_base_alone(base, key, normal, close):
    model = with_dropout(quax_lora.loraify(base, rank=2, key=key, dropout=0.5), key)
    close(
        quax.quaxify(wide_forward)(model, normal(200)), wide_forward(base, normal(200))
    )


def test_dropout_differs_between_weights_and_layers(key):
    model = with_dropout([identity_adapter((2,)), identity_adapter()], key)

    def outputs(model, x):
        scanned = jax.lax.scan(lambda c, w: (c, x @ w), 0, model[0])[1]
        return [*scanned, x @ model[1]], x @ model[0][1]

    with quax.strict():
        outs, indexed = quax.quaxify(outputs)(model, jnp.ones(50))
    assert len({np.asarray(out).tobytes() for out in outs}) == 3
    np.testing.assert_array_equal(indexed, outs[1])


@pytest.mark.parametrize("use", ["product", "convolution"])
def test_dropout_has_one_mask_for_a_gradient_inside_quaxify(
    use, key, normal, trained, close
):
    shape, x_shape, layout, fn = {
        "product": ((5, 4), (3, 2, 5), "in_out", jnp.matmul),
        "convolution": (
            (5, 4, 3),
            (2, 4, 6),
            "conv_out_in",
            lambda x, w: jax.lax.conv(x, w, (1,), "SAME"),
        ),
    }[use]
    model = quax_lora.loraify(
        {"w": normal(*shape)}, rank=2, key=key, dropout=0.5, layout={"w": layout}
    )
    w, x = trained(model)["w"], normal(*x_shape)
    loss = lambda x, w: jnp.sin(fn(x, w)).sum()
    inside, outside = (
        jax.jit(quax.quaxify(jax.grad(loss))),
        jax.jit(jax.grad(quax.quaxify(loss))),
    )
    close(inside(x, with_dropout(w, key)), outside(x, with_dropout(w, key)))
    assert not np.allclose(outside(x, with_dropout(w, key)), outside(x, w))


def over_shards(**options):
    def over(f):
        mesh = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,))
        specs = {"in_specs": jax.P("x"), "out_specs": jax.P("x")}
        return jax.jit(jax.shard_map(f, mesh=mesh, **specs, **options))

    return over


@pytest.mark.sweep
@pytest.mark.parametrize("inside", [False, True], ids=["outside", "inside"])
@pytest.mark.parametrize(
    "over",
    [
        jax.vmap,
        lambda f: jax.vmap(jax.jit(f)),
        lambda f: lambda x: jax.lax.map(f, x),
        lambda f: lambda x: jax.lax.map(jax.jit(f), x),
        lambda f: lambda x: jax.lax.map(f, x, batch_size=2),
        lambda f: lambda x: jax.lax.scan(lambda c, x: (c, f(x)), 0, x)[1],
        lambda f: (
            lambda x: jax.lax.fori_loop(0, 4, lambda i, x: x.at[i].set(f(x[i])), x)
        ),
        over_shards(),
        over_shards(check_vma=False),
    ],
    ids=[
        "vmap",
        "vmap-jit",
        "map",
        "map-jit",
        "batches",
        "scan",
        "fori",
        "shards",
        "unchecked",
    ],
)
def test_each_example_has_its_own_mask(over, inside, key):
    w = with_dropout(identity_adapter(), key)
    xs = 1 + jnp.arange(200.0).reshape(4, 50)
    if inside:
        run = quax.quaxify(lambda w, xs: over(lambda x: x @ w)(xs))
    else:
        run = lambda w, xs: over(lambda x: quax.quaxify(jnp.matmul)(x, w))(xs)
    out = np.asarray(run(w, xs))
    assert len(np.unique(out == 0, axis=0)) == 4
    assert_near(np.asarray(jax.grad(lambda xs: run(w, xs).sum())(xs)), out / xs)


def test_masks_in_a_scan_do_not_depend_on_earlier_calls(key):
    w, product = with_dropout(identity_adapter(), key), jax.jit(lambda x, w: x @ w)
    xs = 1 + jnp.arange(200.0).reshape(4, 50)
    quax.quaxify(product)(xs[0], w)
    out = quax.quaxify(lambda w: jax.lax.map(lambda x: product(x, w), xs))(w)
    assert len(np.unique(np.asarray(out) == 0, axis=0)) == 4


def test_one_of_stacked_layers_has_a_mask_for_each_example(key):
    w = with_dropout(identity_adapter((2,)), key)
    xs = 1 + jnp.arange(200.0).reshape(4, 50)
    out = quax.quaxify(lambda w: jax.lax.map(lambda x: x @ w[0], xs))(w)
    assert len(np.unique(np.asarray(out) == 0, axis=0)) == 4


def test_one_mask_for_the_steps_of_a_solver(key):
    w, x = identity_adapter(), jnp.ones(50)
    wanted = (x @ with_dropout(w, key)) ** 3
    step = lambda c, w: (c[0] + 1, c[1] @ w)
    loop = lambda w: jax.lax.while_loop(
        lambda c: c[0] < 3, lambda c: step(c, w), (0, x)
    )
    assert_near(quax.quaxify(loop)(with_dropout(w, key))[1], wanted)
    seeded = lambda _, c: step(c, with_dropout(w, key))
    assert_near(jax.lax.fori_loop(0, 3, seeded, (0, x))[1], wanted)


def test_scan_over_layers_keeps_a_gradient_inside_quaxify(key, close):
    w, x = with_dropout(identity_adapter((2,)), key), jnp.ones(50)
    loss = lambda x, w: jax.lax.scan(lambda x, w: (x @ w, None), x, w)[0].sum()
    close(quax.quaxify(jax.grad(loss))(x, w), x @ w[0] @ w[1])


def test_rows_of_round_numbers_get_their_own_masks(key):
    w = with_dropout(identity_adapter(), key)
    bits = np.arange(256)[:, None] >> np.arange(8) & 1
    xs = np.concatenate([np.ones((256, 42)), bits], 1, dtype=np.float32)
    out = jax.lax.map(lambda x: quax.quaxify(jnp.matmul)(x, w), xs)
    assert len(np.unique(np.asarray(out)[:, :42] == 0, axis=0)) > 250
