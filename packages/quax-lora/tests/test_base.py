"""An adapter is the whole difference between a model and its base."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from lora_samples import forward, loss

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
