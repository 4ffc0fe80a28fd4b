"""One array at several paths gets one adapter."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from lora_samples import X, loss

import quax
import quax_lora
from quax_lora import (
    combine,
    load_adapter,
    loraify,
    merge,
    partition,
    save_adapter,
    unload,
)


@pytest.fixture
def base(normal):
    first = {"kernel": normal(8, 8), "bias": normal(8)}
    return {"a": first, "b": {"kernel": normal(8, 8, seed=1)}}


def step(optimizer, params, loss=loss):
    grads = jax.grad(quax.quaxify(loss))(params)
    updates, _ = optimizer.update(grads, optimizer.init(params), params)
    return optax.apply_updates(params, updates)


def test_shared_norm_stays_tied_after_a_rebuild(base, key, normal, close):
    norm = {"scale": normal(8)}
    first = loraify(base | {"early": norm, "late": norm}, rank=2, key=key)
    first = jax.jit(lambda m: jax.tree.map(lambda x: x + 0, m))(first)
    second = loraify(first, rank=1, key=key, trainable=["early", "late"])
    half, frozen = partition(second)
    total = quax.quaxify(
        lambda m: jnp.sum(m["early"]["scale"] + 2 * m["late"]["scale"])
    )
    grads = jax.grad(lambda t: total(combine(t, frozen)))(half)
    close(grads["early"]["scale"].value, jnp.full(8, 3.0))


@pytest.mark.parametrize("targets", [None, ["q"]])
@pytest.mark.parametrize("via", [lambda m: m, lambda m: combine(*partition(m))])
def test_ties_outlast_jit(targets, via, key, normal, trained, close):
    table = normal(6, 4)
    base = {
        "embed_tokens.weight": table,
        "q.weight": normal(4, 4),
        "lm_head.weight": table,
    }
    first = trained(loraify(base, rank=2, key=key, targets=targets))
    first = via(jax.jit(lambda m: jax.tree.map(lambda x: x + 0, m))(first))
    for plain in merge(first), unload(first):
        assert plain["lm_head.weight"] is plain["embed_tokens.weight"]

    second = loraify(first, rank=1, key=key, targets=["q"], trainable_token_indices=[5])
    half, frozen = partition(second)
    of_head = quax.quaxify(lambda m: jnp.sum(X[:, :4] @ m["lm_head.weight"].T))
    grads = jax.grad(lambda t: of_head(combine(t, frozen)))(half)
    close(grads["embed_tokens.weight"].value, X[:, :4].sum(0, keepdims=True))


@pytest.mark.parametrize("flat", [False, True])
def test_biases_that_start_as_one_array_train_apart(flat, key, normal, close):
    zeros = jnp.zeros(8)
    base = {x: {"kernel": normal(8, 8, seed=ord(x)), "bias": zeros} for x in "ab"}
    at = lambda p, x, name: p[f"{x}.{name}"] if flat else p[x][name]
    if flat:
        base = {f"{x}.{name}": w for x in base for name, w in base[x].items()}
    layer = lambda p, x, h: jnp.tanh(h @ at(p, x, "kernel") + at(p, x, "bias"))
    total = lambda p: layer(p, "b", layer(p, "a", X)).sum()
    half, frozen = partition(loraify(base, rank=2, key=key, bias="all"))
    grads = jax.grad(lambda t: quax.quaxify(total)(combine(t, frozen)))(half)
    for x in "ab":
        close(at(grads, x, "bias").value, at(jax.grad(total)(base), x, "bias"))


def test_bias_of_a_layer_that_is_used_twice_stays_tied(base, key):
    model = loraify({"a": base["a"], "b": dict(base["a"])}, rank=2, key=key, bias="all")
    assert quax_lora.summary(model).trainable == 32 + 8


@pytest.mark.parametrize("whole", [False, True])
def test_array_at_two_paths_stays_tied(whole, base, key, trained, close, tmp_path):
    base["b"]["kernel"] = base["a"]["kernel"]
    model = trained(loraify(base, rank=2, key=key))
    assert quax_lora.summary(model).trainable == 32
    save_adapter(model, tmp_path)
    half, frozen = partition(model := load_adapter(base, tmp_path))
    sgd = optax.sgd(0.1)
    if whole:
        result = step(quax_lora.freeze(sgd), model)
    else:
        grads = jax.grad(lambda t: quax.quaxify(loss)(combine(t, frozen)))(half)
        result = combine(
            optax.apply_updates(half, sgd.update(grads, sgd.init(half))[0]), frozen
        )

    def tied_loss(ab):
        w = base["a"]["kernel"] + ab[0] @ ab[1]
        return loss({"a": base["a"] | {"kernel": w}, "b": {"kernel": w}})

    wanted = step(sgd, (half["a"]["kernel"].a, half["a"]["kernel"].b), tied_loss)
    for name in "ab":
        close((result[name]["kernel"].a, result[name]["kernel"].b), wanted)
    with pytest.raises(ValueError, match="one array"):
        partition(
            step(
                sgd,
                loraify(
                    {**base, "a": {"kernel": base["a"]["kernel"]}}, rank=2, key=key
                ),
                lambda p: p["b"]["kernel"].sum(),
            )
        )


def test_embedding_that_is_a_head_is_never_untied(
    key, normal, trained, close, tmp_path
):
    table = normal(6, 4)
    embed, head = eqx.nn.Embedding(weight=table), eqx.nn.Linear(4, 6, key=key)
    base = {"embed": embed, "head": eqx.tree_at(lambda m: m.weight, head, table)}
    with pytest.raises(ValueError, match="one array.*copy"):
        loraify(base, rank=2, key=key, targets=["embed"])
    model = trained(loraify(base, rank=2, key=key))
    merged = merge(model)
    assert merged["embed"].weight is merged["head"].weight
    save_adapter(model, tmp_path)
    close(load_adapter(base, tmp_path), model, 0)


def test_copies_restore_leaves_from_when_ties_were_undone(base, key, close):
    """The first release gave each path factors of its own, in this order."""
    kernel = base["a"]["kernel"]
    leaves = [jnp.full(shape, i) for i in (1.0, 2.0) for shape in [(8, 1), (1, 8)]]
    base = {"a": {"kernel": kernel}, "b": {"kernel": kernel.copy()}}
    template = partition(loraify(base, rank=1, key=key))[0]
    merged = merge(combine(jax.tree.structure(template).unflatten(leaves), base))
    close([merged[name]["kernel"] for name in "ab"], [kernel + 1, kernel + 4])
