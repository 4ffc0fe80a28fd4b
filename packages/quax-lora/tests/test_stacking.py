"""Swapping adapters, and stacking them for a mixed batch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from lora_samples import wide_base, wide_forward

import quax
import quax_lora
from quax_lora import combine, partition, with_dropout


@pytest.fixture(scope="module")
def base(normal):
    return wide_base(normal)


@pytest.fixture(scope="module")
def models(base, key, trained):
    options = [{"rank": 2}, {"rank": 1, "alpha": 5, "targets": ["out"]}]
    return [
        trained(quax_lora.loraify(base, key=key, **x), i) for i, x in enumerate(options)
    ]


def test_swapping_copies_nothing(base, models, dense, close, normal):
    for model, other in models, models[::-1]:
        for frozen in base, other:
            swapped = combine(partition(model)[0], frozen)
            assert swapped["out"]["kernel"].base is base["out"]["kernel"]
            out = quax.quaxify(wide_forward)(swapped, normal(200))
            close(out, wide_forward(dense(model), normal(200)))


@pytest.mark.parametrize("over", ["vmap", "scan"])
def test_each_example_has_its_own_adapter(over, base, models, dense, close, normal):
    stack = quax_lora.stack_adapters([partition(model)[0] for model in models])
    ids, xs = np.array([1, 0, 1]), normal(3, 200)

    def batch(stack, base):
        def one(example):
            adapter = quax_lora.select_adapter(stack, example[0])
            return quax.quaxify(wide_forward)(combine(adapter, base), example[1])

        return (
            jax.vmap(one)((ids, xs)) if over == "vmap" else jax.lax.map(one, (ids, xs))
        )

    with quax.strict():
        compiled = jax.jit(batch).lower(stack, base).compile()
    wanted = [wide_forward(dense(models[i]), x) for i, x in zip(ids, xs)]
    close(compiled(stack, base), jnp.stack(wanted))
    assert (
        compiled.memory_analysis().temp_size_in_bytes < base["in"]["kernel"].nbytes / 2
    )


def test_misuse(base, models, key, normal):
    model, (trainable, frozen) = models[0], partition(models[0])
    stack = quax_lora.stack_adapters([trainable, trainable])
    dora = partition(quax_lora.loraify(base, rank=2, key=key, dora=True))[0]
    run = lambda model: quax.quaxify(wide_forward)(model, normal(200))
    mistakes = {
        "no LoraArray": lambda: partition(base),
        "needs an adapted model": lambda: combine(frozen, trainable),
        "two results of `partition`": lambda: combine(model, frozen),
        "half of a partitioned model": lambda: run(trainable),
        "Rejoin the halves": lambda: quax_lora.merge(trainable),
        "pick one with `select_adapter`": lambda: run(combine(stack, frozen)),
        "would copy its base": lambda: quax_lora.stack_adapters(models),
        "agree on DoRA": lambda: quax_lora.stack_adapters([trainable, dora]),
        "no adapter 2 in a stack of 2": lambda: quax_lora.select_adapter(stack, 2),
        "was multiplied": lambda: partition(2 * model["in"]["kernel"]),
    }
    for message, mistake in mistakes.items():
        with pytest.raises((ValueError, IndexError), match=message):
            mistake()
    assert np.isnan(jax.jit(quax_lora.select_adapter)(stack, 2)["in"]["kernel"].a).all()


def test_stacking_keeps_each_adapters_dropout(base, key, trained, normal, close):
    adapt = lambda rate: quax_lora.loraify(base, rank=2, key=key, dropout=rate)
    halves = [partition(trained(adapt(rate)))[0] for rate in (0.0, 0.5)]
    stack = quax_lora.stack_adapters(halves)
    noisy = lambda half: with_dropout(combine(half, base), key)
    for index, half in enumerate(halves):
        close(noisy(quax_lora.select_adapter(stack, index)), noisy(half), 0)
    with pytest.raises(ValueError, match="differ in their dropout"):
        noisy(jax.jit(quax_lora.select_adapter)(stack, 1))


def test_mixed_batch_that_trains_other_modules_in_full(
    key, normal, trained, dense, close
):
    base = {
        "in": {"kernel": normal(5, 6), "bias": normal(6)},
        "out": {"kernel": normal(6, 2)},
    }
    options = [{"trainable": ["out"]}, {"trainable": ["in"]}, {"targets": ["in"]}]
    models = [trained(quax_lora.loraify(base, rank=2, key=key, **x)) for x in options]
    stack = quax_lora.stack_adapters([partition(model)[0] for model in models])
    ids, xs = np.array([2, 0, 1]), normal(3, 5)

    def one(stack, index, x):
        model = combine(quax_lora.select_adapter(stack, index), base)
        return quax.quaxify(wide_forward)(model, x)

    batch = jax.jit(jax.vmap(one, (None, 0, 0)))
    wanted = [wide_forward(dense(models[i]), x) for i, x in zip(ids, xs)]
    close(batch(stack, ids, xs), jnp.stack(wanted))
    assert np.isnan(batch(stack, ids + 3, xs)).all()

    grads = jax.grad(lambda stack: batch(stack, ids, xs).sum())(stack)
    by_kernel = jax.grad(lambda p: wide_forward(p, xs[1]).sum())(dense(models[0]))
    close(grads["out"]["kernel"].options[0].value[0], by_kernel["out"]["kernel"])
