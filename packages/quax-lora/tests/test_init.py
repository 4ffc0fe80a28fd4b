"""PiSSA and LoftQ, against NumPy's decompositions."""

import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from lora_samples import best

import quax
import quax_lora
from quax_lora import combine, loraify, merge, partition, quantise, unload


@pytest.fixture
def base(normal):
    return {"fc": {"kernel": normal(8, 70), "bias": normal(70)}}


@pytest.mark.parametrize("options", [{"alpha": 6}, {"alpha": -1, "rslora": True}])
def test_pissa_trains_as_in_the_paper(options, base, key, normal, close):
    model = loraify(base, rank=3, key=key, init="pissa", **options)
    w, x, kernel = model["fc"]["kernel"], normal(5, 8), base["fc"]["kernel"]
    close(w.scale * w.a @ w.b, best(kernel, 3))
    close(jnp.linalg.norm(w.a, axis=0), jnp.linalg.norm(w.b, axis=1))
    close(merge(model), base)

    def trained(loss, params):
        step = lambda _, p: jax.tree.map(lambda p, g: p - g / 9, p, jax.grad(loss)(p))
        return lax.fori_loop(0, 5, step, params)

    loss = lambda kernel: jnp.mean(jnp.sin(x @ kernel))
    on_residual = lambda ab: kernel - best(kernel, 3) + w.scale * ab[0] @ ab[1]
    wanted = on_residual(trained(lambda ab: loss(on_residual(ab)), (w.a, w.b)))
    ours = lambda t: combine(t, base)["fc"]["kernel"]
    with quax.strict():
        result = trained(lambda t: quax.quaxify(loss)(ours(t)), partition(model)[0])
    close(merge(ours(result)), wanted)
    assert np.abs(wanted - kernel).max() > 1e-3


@pytest.mark.parametrize("whole", [False, True])
def test_weight_decay_leaves_pissas_start(whole, base, key, close):
    model = loraify(base, rank=2, key=key, init="pissa")
    assert quax_lora.summary(model).trainable == 2 * (8 + 70)
    params, optimizer = partition(model)[0], optax.adamw(0.5, weight_decay=1)
    if whole:
        params, optimizer = model, quax_lora.freeze(optimizer)

    @jax.jit
    def step(params):
        zeros = jax.tree.map(jnp.zeros_like, params)
        updates, _ = optimizer.update(zeros, optimizer.init(params), params)
        return optax.apply_updates(params, updates)

    result = step(params) if whole else combine(step(params), base)
    kernel = base["fc"]["kernel"]
    close(merge(result)["fc"]["kernel"], kernel - 0.75 * best(kernel, 2))


@pytest.mark.sweep
@pytest.mark.parametrize("size", [1e-4, 1, 1e3])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_pissas_leaves_mean_the_same_in_any_template(wrap, size, base, key, close):
    half = lambda base: partition(loraify(base, rank=2, key=key, init="pissa"))[0]
    # Singular values that lie apart, so that rounding cannot turn their vectors.
    spread = base["fc"]["kernel"] * np.float32(0.7 ** np.arange(8))[:, None]
    base = jax.tree.map(lambda x: size * x, {"fc": base["fc"] | {"kernel": spread}})
    decayed = [0.5 * x for x in jax.tree.leaves(wrap(half)(base))]
    restored = lambda like: jax.tree.structure(like).unflatten(decayed)
    merged = lambda like: wrap(lambda t: merge(combine(t, base)))(restored(like))
    kernel = base["fc"]["kernel"] / size
    similar = jax.tree.map(lambda x: 1.003 * x, base)
    for like in half(base), jax.eval_shape(half, base), half(similar):
        close(
            merged(like)["fc"]["kernel"] / size, kernel - 0.75 * best(kernel, 2), 1e-5
        )
    for other in jax.tree.map(jnp.flip, base), jax.tree.map(lambda x: 2 * x, base):
        with pytest.raises((ValueError, RuntimeError), match="eval_shape"):
            jax.block_until_ready(merged(half(other)))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
@pytest.mark.parametrize("name", ["start_a", "start_b"])
def test_noise_on_pissas_start_is_refused(name, wrap, base, key, normal):
    half = wrap(lambda b: partition(loraify(b, rank=2, key=key, init="pissa"))[0])(base)
    where = lambda t: getattr(t["fc"]["kernel"], name)
    noise = 0.2 * where(half).std() * normal(*where(half).shape, seed=1)
    with pytest.raises(ValueError, match="adds noise"):
        combine(eqx.tree_at(where, half, where(half) + noise), base)


def test_pissas_leaves_from_the_first_release_keep_their_decay(base, key, close):
    model = loraify(base, rank=2, key=key, init="pissa")
    w = model["fc"]["kernel"]
    decayed = [0.5 * x for x in (w.a, w.b, w.start_a, w.start_b)]
    restored = jax.tree.structure(partition(model)[0]).unflatten(decayed)
    close(merge(combine(restored, base)), base, 1e-6)


@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.parametrize("init", ["pissa", "loftq"])
def test_what_is_saved_fits_the_base(init, dora, base, key, trained, close, tmp_path):
    model = trained(loraify(base, rank=2, alpha=5, key=key, init=init, dora=dora))
    held = base if init == "pissa" else quantise(base, "nf4")
    close(unload(model), held, 0)
    quax_lora.save_adapter(model, tmp_path)
    loaded = quax_lora.load_adapter(held, tmp_path)
    assert type(loaded["fc"]["kernel"]) is quax_lora.LoraArray
    close(merge(loaded), merge(model), 1e-5)
    close(pickle.loads(pickle.dumps(model)), model, 0)


def test_pissa_in_stacked_layers_of_many_axes(key, normal, trained, close):
    layout = {"kernel": {"in_axes": (1, 3), "batch_axes": 0}}
    base, x = normal(2, 3, 5, 4), normal(7, 12)
    w = loraify({"kernel": base}, rank=2, key=key, layout=layout, init="pissa")[
        "kernel"
    ]
    matrices = lambda w: w.swapaxes(2, 3).reshape(2, 12, 5)
    update = lambda w: w.a.reshape(2, 12, 2) @ w.b
    close(update(w), best(matrices(base), 2))

    def uses(w):
        w = matrices(w)
        return lax.map(lambda layer: x @ layer, w), w[1][np.arange(3)], x @ w[0, :, 1:]

    w = trained(w)
    dense = matrices(base) + update(w) - w.start_a.reshape(2, 12, 2) @ w.start_b
    with quax.strict():
        close(quax.quaxify(uses)(w), uses(dense.reshape(2, 3, 4, 5).swapaxes(2, 3)))


@pytest.mark.parametrize("init", ["pissa", "loftq"])
@pytest.mark.parametrize("kernel", [np.zeros((4, 3)), np.ones((4, 2))])
def test_directions_beyond_the_weights_rank_still_train(init, kernel, key, close):
    base = {"kernel": jnp.asarray(kernel)}
    w = loraify(base, rank=3, key=key, init=init)["kernel"]
    close(merge(w), base["kernel"])
    assert np.linalg.norm(w.a, axis=0).min() > 0.1


@pytest.mark.parametrize("dora", [False, True])
def test_loftq_corrects_the_rounding(dora, base, key, close):
    model = loraify(base, rank=3, alpha=7, key=key, init="loftq", dora=dora)
    rounded = merge(quantise(base, "nf4"))["fc"]["kernel"]
    wanted = rounded + best(base["fc"]["kernel"] - rounded, 3)
    close(merge(model)["fc"]["kernel"], wanted, 1e-5)
    close(quantise(model, "nf4"), model, 0)


def test_loftq_needs_its_quantised_base(base, key, close, tmp_path):
    model = loraify(base, rank=3, key=key, init="loftq")
    quax_lora.save_adapter(model, tmp_path)
    close(quax_lora.load_adapter(base, tmp_path), model, 0)
    half, frozen = partition(model)
    for wrap in jax.jit, lambda f: f:
        with pytest.raises(ValueError, match="quantised to nf4"):
            wrap(combine)(half, base)
    inside = quax.quaxify(
        lambda frozen: jnp.eye(8) @ combine(half, frozen)["fc"]["kernel"]
    )
    close(inside(frozen), merge(model)["fc"]["kernel"])


def test_pissa_of_an_abstract_model(base, key):
    make = lambda: partition(loraify(base, rank=2, key=key, init="pissa"))[0]
    assert jax.tree.structure(jax.eval_shape(make)) == jax.tree.structure(make())
    tied = base | {"again": base["fc"]}
    adapt = lambda: loraify(tied, rank=2, key=key, init="pissa")
    shapes = lambda model: [x.shape for x in jax.tree.leaves(partition(model)[0])]
    assert shapes(jax.eval_shape(adapt)) == shapes(adapt()) == [(8, 2), (2, 70)] * 2


def test_starts_that_are_refused(base, key):
    with pytest.raises(TypeError, match="needs the original weights"):
        loraify(quantise(base, "nf4"), rank=1, key=key, init="loftq")
    with pytest.raises(ValueError, match="`init` must be"):
        loraify(base, rank=1, key=key, init="PiSSA")
    with pytest.raises(ValueError, match="'w' holds an infinity"):
        loraify({"w": jnp.full((2, 2), jnp.inf)}, rank=1, key=key, init="pissa")


def test_dropout_masks_pissas_whole_update(base, key, normal, trained, close):
    model, x = loraify(base, rank=2, key=key, init="pissa", dropout=0.5), normal(5, 8)
    run = lambda m: x @ m["fc"]["kernel"]
    close(run(quax_lora.with_dropout(model, key)), run(base), 1e-5)
    model = trained(model)
    assert np.abs(run(quax_lora.with_dropout(model, key)) - run(model)).max() > 1e-2
