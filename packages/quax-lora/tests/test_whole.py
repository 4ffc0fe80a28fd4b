"""An adapter is the whole difference between a model and its base."""

import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import quax
import quax_lora
from quax_lora import (
    AdapterError,
    combine,
    load_adapter,
    loraify,
    merge,
    partition,
    save_adapter,
    unload,
)

X = np.linspace(-1, 1, 24, dtype=np.float32).reshape(3, 8)


def forward(p):
    return jnp.tanh(X @ p["a"]["kernel"] + p["a"]["bias"]) @ p["b"]["kernel"]


def loss(p):
    return jnp.mean(forward(p) ** 2)


def make_base(normal, seed=0):
    first = {"kernel": normal(8, 8, seed=seed), "bias": normal(8, seed=seed)}
    return {"a": first, "b": {"kernel": normal(8, 8, seed=seed + 1)}}


@pytest.fixture
def base(normal):
    return make_base(normal)


def step(optimizer, params, loss=loss):
    grads = jax.grad(quax.quaxify(loss))(params)
    updates, _ = optimizer.update(grads, optimizer.init(params), params)
    return optax.apply_updates(params, updates)


@pytest.mark.parametrize(
    ("optimizer", "moved"), [(optax.sgd(1e-3), "a.bias"), (optax.adamw(0.1), "2 more")]
)
@pytest.mark.parametrize(
    "prepare",
    [
        lambda m: m,
        lambda m: combine(*partition(m)),
        lambda m: pickle.loads(pickle.dumps(m)),
    ],
)
def test_base_that_an_optimiser_moved_is_refused(
    optimizer, moved, prepare, base, key, tmp_path
):
    model = prepare(loraify(base, rank=2, key=key))
    model = jax.jit(step, static_argnums=0)(optimizer, model)
    for given in model, {"wrapped": model}:
        with pytest.raises(ValueError, match=f"{moved}.*changed.*`freeze`"):
            save_adapter(given, tmp_path)
    for take_apart in partition, unload:
        with pytest.raises(ValueError, match=moved):
            take_apart(model)
    assert not any(tmp_path.iterdir())


def test_base_that_was_not_moved_is_accepted(base, key, close, tmp_path):
    optimizer = quax_lora.freeze(optax.adamw(0.1))
    compiled = jax.jit(lambda model: step(optimizer, model))
    # The second model gets the program that was traced for the first.
    for own in base, base | {"a": base["a"] | {"bias": jnp.zeros(8)}}:
        model = compiled(loraify(own, rank=2, key=key))
        save_adapter(model, tmp_path)
        close(merge(load_adapter(own, tmp_path)), merge(model), 1e-6)

    template = jax.eval_shape(lambda x: loraify(x, rank=2, key=key), base)
    restored = jax.tree.structure(template).unflatten(jax.tree.leaves(model))
    cast = jax.tree.map(lambda x: x.astype(jnp.bfloat16), model)
    for given in restored, cast, model["a"], jax.grad(quax.quaxify(loss))(model):
        # `combine` notes the base anew, and notes of different bases are unequal.
        close(*map(jax.tree.leaves, (combine(*partition(given)), given)), 0)


def test_base_is_checked_after_combine_under_jit(base, key, close, tmp_path):
    model = jax.jit(combine)(*partition(loraify(base, rank=2, key=key)))
    with pytest.raises(ValueError, match="'a.bias' has changed"):
        save_adapter(step(optax.sgd(0.1), model), tmp_path)
    model = step(quax_lora.freeze(optax.sgd(0.1)), model)
    save_adapter(model, tmp_path)
    close(merge(load_adapter(base, tmp_path)), merge(model), 1e-6)


@pytest.mark.parametrize("how", ["jit", "shapes", "skeleton"])
def test_base_that_was_never_seen_is_not_trusted(
    how, base, key, normal, close, tmp_path
):
    adapt = lambda x: loraify(x, rank=2, key=key)
    like = {
        "jit": jax.jit(adapt)(base),
        "shapes": jax.eval_shape(adapt, base),
        "skeleton": adapt(make_base(normal, 5)),
    }[how]
    model = jax.tree.structure(like).unflatten(jax.tree.leaves(adapt(base)))
    with pytest.raises(ValueError, match="eval_shape"):
        save_adapter(step(optax.sgd(0.1), model), tmp_path)
    assert not any(tmp_path.iterdir())
    if how != "skeleton":
        model = step(quax_lora.freeze(optax.sgd(0.1)), model)
        save_adapter(combine(partition(model)[0], base), tmp_path)
        close(merge(load_adapter(base, tmp_path)), merge(model), 1e-6)


def test_head_that_was_added_later_is_saved(base, key, close, tmp_path):
    model = loraify({"a": base["a"]}, rank=2, key=key) | {"b": base["b"]}
    labels = jax.tree.map(lambda _: "frozen", model) | {"b": "head"}
    sgd = {"frozen": optax.set_to_zero(), "head": optax.sgd(0.1)}
    model = step(optax.multi_transform(sgd, labels), model)
    assert np.abs(model["b"]["kernel"] - base["b"]["kernel"]).max() > 1e-3
    save_adapter(model, tmp_path)
    close(merge(load_adapter(base, tmp_path)), merge(model), 1e-6)


def test_each_base_is_checked_in_a_step_that_they_share(base, key, close, tmp_path):
    bases = [jax.tree.map(lambda x, i=i: x + i / 100, base) for i in range(20)]
    models = [loraify(x, rank=2, key=key) for x in bases]
    right = jax.jit(lambda model: step(quax_lora.freeze(optax.adamw(0.1)), model))
    wrong = jax.jit(lambda model: step(optax.adamw(0.1), model))
    for model, own in zip(models[:2], bases):
        close(unload(right(model)), own, 0)
    for model in models[0], loraify(jax.tree.map(jnp.sin, base), rank=2, key=key):
        moved = wrong(model)
        combine(partition(model)[0], merge(moved))
        with pytest.raises(ValueError, match="changed"):
            save_adapter(moved, tmp_path)


@pytest.mark.parametrize("over", [jax.vmap, lambda f: lambda x: jax.lax.map(f, x)])
def test_base_is_checked_if_only_the_key_was_traced(over, base, key, close):
    def first(optimizer):
        run = over(lambda key: step(optimizer, loraify(base, rank=2, key=key)))
        return jax.tree.map(lambda x: x[0], run(jax.random.split(key)))

    close(unload(first(quax_lora.freeze(optax.adam(0.1)))), base, 0)
    with pytest.raises(ValueError, match="changed"):
        partition(first(optax.adam(0.1)))


def test_average_of_whole_models_is_saved(base, key, trained, close, tmp_path):
    average = model = loraify(base, rank=2, key=key)
    for seed in range(5):
        model = trained(model, seed)
        average = optax.incremental_update(model, average, 0.01)
    assert (average["a"]["kernel"].base != base["a"]["kernel"]).any()
    save_adapter(average, tmp_path)
    close(merge(load_adapter(base, tmp_path)), merge(average), 1e-6)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_adapter_of_a_quantised_base_needs_one(wrap, base, key, trained, close):
    quantised = quax_lora.quantise(base, "nf4")
    model = trained(loraify(quantised, rank=2, key=key, targets=["a"]))
    half = partition(model)[0]
    close(merge(wrap(combine)(half, quantised)), merge(model), 0)
    partly = quax_lora.quantise(base, "nf4", targets=["a"])
    for other in base, partly, quax_lora.quantise(base, "int8"):
        with pytest.raises(ValueError, match="quantised to nf4"):
            wrap(combine)(half, other)
    stack = quax_lora.stack_adapters(
        [partition(loraify(base, rank=2, key=key))[0], half]
    )
    close(
        merge(combine(quax_lora.select_adapter(stack, 1), quantised)), merge(model), 0
    )
    with pytest.raises(ValueError, match="quantised to nf4"):
        combine(quax_lora.select_adapter(stack, 1), base)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_quantisation_is_checked_inside_quaxify(wrap, base, key, trained, close):
    quantised = quax_lora.quantise(base, "nf4")
    model = trained(loraify(quantised, rank=2, key=key))
    half = partition(model)[0]
    run = quax.quaxify(wrap(lambda frozen: forward(combine(half, frozen))))
    close(run(quantised), forward(merge(model)))
    for other in base, quax_lora.quantise(base, "int8"):
        with pytest.raises(ValueError, match="quantised to nf4"):
            run(other)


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


def test_loaded_head_belongs_to_the_adapter(key, normal, trained, close, tmp_path):
    base = {"q.weight": normal(6, 8), "classifier.weight": normal(3, 6)}
    other = base | {"classifier.weight": normal(3, 6, seed=1)}
    model = trained(loraify(other, rank=2, key=key, targets=["q"]))
    save_adapter(model, tmp_path, task_type="SEQ_CLS")
    half, frozen = partition(load_adapter(base, tmp_path))
    close(frozen, base, 0)
    close(merge(combine(half, base)), merge(model), 0)
    decayed = combine(jax.tree.map(lambda x: x / 2, half), base)
    close(merge(decayed)["classifier.weight"], other["classifier.weight"], 0)
    save_adapter(decayed, tmp_path)
    close(merge(load_adapter(base, tmp_path)), merge(decayed), 0)


def test_statistics_that_training_moved_are_saved(key, normal, close, tmp_path):
    statistics = lambda mean: {
        "batch_stats": {"bn": {"mean": mean, "var": jnp.ones(8)}}
    }
    base = {"params": make_base(normal)} | statistics(jnp.zeros(8))
    half, frozen = partition(loraify(base, rank=2, key=key))
    model = combine(half, frozen | statistics(normal(8)))
    save_adapter(model, tmp_path)
    loaded = load_adapter(base, tmp_path)
    close(merge(loaded), merge(model), 0)
    close(unload(loaded), base, 0)

    close(combine(*partition(model)), model, 0)
    with pytest.raises(ValueError, match="updated its batch statistics"):
        combine(partition(model)[0], base)
    jitted = lambda frozen: jax.jit(lambda t, f: combine(t, f))(
        partition(model)[0], frozen
    )
    close(merge(jitted(partition(model)[1])), merge(model), 0)
    with pytest.raises(RuntimeError, match="updated its batch statistics"):
        jax.block_until_ready(jitted(base))
    with pytest.raises(ValueError, match="'bn.mean' has changed"):
        unload(model)
    cast = lambda tree: jax.tree.map(lambda x: x.astype(jnp.bfloat16), tree)
    unmoved = frozen | statistics(normal(8))
    close(unload(cast(loraify(unmoved, rank=2, key=key))), cast(unmoved), 0)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, quax.quaxify])
def test_merge_refuses_to_round_the_update_away(wrap):
    ones = jnp.ones((2, 2), jnp.bfloat16)
    adapted = lambda scale: {
        "w": quax_lora.LoraArray(ones, ones[:, :1], ones[:1], scale=scale),
        "bias": ones[0],
    }
    with pytest.raises((ValueError, RuntimeError), match="loses .* dtype="):
        jax.block_until_ready(wrap(merge)(adapted(2**-10)))
    assert (wrap(merge)(adapted(0.25))["w"] == 1.25).all()
    for dtype, wanted in (jnp.float32, 1 + 2**-10), (jnp.bfloat16, 1):
        merged = wrap(lambda m, dtype=dtype: merge(m, dtype=dtype))(adapted(2**-10))
        assert merged["w"].dtype == merged["bias"].dtype == dtype
        assert (merged["w"] == wanted).all()


@pytest.mark.parametrize("options", [{}, {"dora": True}, {"init": "pissa"}])
def test_untrained_adapter_merges_into_half_precision(options, base, key, close):
    half = jax.tree.map(lambda x: x.astype(jnp.bfloat16), base)
    close(merge(loraify(half, rank=2, key=key, **options)), half, 1e-6)


def test_merge_measures_the_loss_of_each_adapter(base, key):
    ones = jnp.ones((2, 2), jnp.bfloat16)
    on = lambda w, scale: quax_lora.LoraArray(w, ones[:, :1], ones[:1], scale=scale)
    assert (merge(on(on(ones, 0.25), 0.5)) == 1.75).all()
    for w in on(on(ones, 0.25), 2**-10), on(on(ones, 2**-10), 0.25):
        with pytest.raises(ValueError, match="loses 100%"):
            merge(w)
        assert (merge(w, dtype=jnp.float32) == 1.25 + 2**-10).all()
    narrow = jax.tree.map(lambda x: x.astype(jnp.bfloat16), base)
    with pytest.raises(ValueError, match="LoftQ.*dtype="):
        merge(loraify(narrow, rank=2, key=key, init="loftq"))


def test_sum_of_two_adapters_that_train_one_head(base, key, trained, close):
    first = trained(loraify(base, rank=2, key=key, trainable=["b"]))
    second = trained(loraify(first, rank=2, key=key, trainable=["b"]), 2)
    halves = [partition(x)[0] for x in (first, second)]
    for c in 1, 0.25:
        both = combine(quax_lora.add_adapters(halves, [1, c]), base)
        between = lambda x, y, c=c: x + c * (y - x)
        close(merge(both), jax.tree.map(between, merge(first), merge(second)), 1e-6)
    with pytest.raises(ValueError, match="add up to 0.5"):
        quax_lora.add_adapters(halves, [0.5, 0.5])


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


@pytest.fixture
def first(base, key, trained):
    quantised = quax_lora.quantise(base, "nf4")
    return trained(loraify(quantised, rank=2, key=key, bias="all"))


@pytest.mark.parametrize(
    "options", [{"targets": ["b"]}, {"dora": True}, {"trainable": ["a"]}]
)
def test_second_adapter_on_a_frozen_first(options, first, key, trained, close):
    reference = merge(first)
    second, alone = (
        trained(loraify(x, rank=1, key=key, **options), 2) for x in (first, reference)
    )
    half, frozen = partition(second)
    close(frozen, first, 0)
    margin = quax.quaxify(lambda m: jnp.sum((forward(m) - forward(unload(m))) ** 2))
    results = [
        jax.jit(jax.value_and_grad(lambda t, f: margin(combine(t, f))))(*partition(x))
        for x in (second, alone)
    ]
    close(*map(jax.tree.leaves, results))
    close(combine(half, second), second, 0)
    close(combine(partition(first)[0], second), first, 0)
    with pytest.raises(ValueError, match="on top of another"):
        combine(half, unload(first))


def test_second_adapter_is_saved_for_the_first(
    base, first, key, trained, close, tmp_path
):
    second = trained(loraify(first, rank=1, key=key, targets=["b"]), 2)
    save_adapter(first, tmp_path / "first")
    save_adapter(second, tmp_path)
    close(load_adapter(load_adapter(base, tmp_path / "first"), tmp_path), second, 0)
    with pytest.raises(AdapterError, match="on top of another adapter"):
        load_adapter(unload(first), tmp_path)
    with pytest.raises(ValueError, match="add_adapters"):
        save_adapter(second, tmp_path, task_type="FEATURE_EXTRACTION")
    both = quax_lora.add_adapters([partition(x)[0] for x in (first, second)], [1, 1])
    close(merge(combine(both, unload(first))), merge(second), 1e-6)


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
