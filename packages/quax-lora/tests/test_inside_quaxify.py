"""Each function of the package works inside `quaxify`, or raises."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from safetensors.numpy import load_file

import quax
import quax_lora
from quax_lora import combine, merge, partition, unload

X = np.linspace(-1, 1, 12, dtype=np.float32).reshape(3, 4)


def forward(p):
    return jnp.tanh(X @ p["fc"]["kernel"] + p["fc"]["bias"]) @ p["head"]["kernel"]


@pytest.fixture
def base(normal):
    return {
        "fc": {"kernel": normal(4, 6), "bias": normal(6)},
        "head": {"kernel": normal(6, 2)},
    }


@pytest.fixture
def model(base, key, trained):
    options = {"targets": ["fc"], "bias": "all", "dropout": 0.5}
    return trained(quax_lora.loraify(base, rank=2, key=key, **options))


WRAPPERS = {
    "directly": lambda f: f,
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "cond": lambda f: lambda m: lax.cond(m["fc"]["bias"][0] < 99, f, f, m),
    "scan": lambda f: lambda m: lax.scan(lambda m, _: (m, f(m)), m, length=1)[1][0],
    "nested": quax.quaxify,
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_reference_model_of_a_dpo_loss(wrap, base, model, dense, close):
    trainable, frozen = partition(model)
    margin = lambda policy, reference: jnp.sum((policy - reference) ** 2)
    ours = quax.quaxify(wrap(lambda m: margin(forward(m), forward(unload(m)))))
    wanted = lambda m: margin(forward(dense(m)), forward(base))
    with quax.strict():
        results = [
            jax.value_and_grad(lambda t, f=f: f(combine(t, frozen)))(trainable)
            for f in (ours, wanted)
        ]
    close(*results)
    assert all(np.any(x) for x in jax.tree.leaves(results[0]))


def test_unload_under_vmap(base, model, close):
    stack = jax.tree.map(lambda x: jnp.stack([x, x]), model)
    out = quax.quaxify(jax.vmap(lambda m: forward(unload(m))))(stack)
    close(out[1], forward(base))


def test_unload_after_a_cast(base, model, close):
    cast = lambda m: jax.tree.map(lambda x: x.astype(jnp.bfloat16), m)
    close(quax.quaxify(lambda m: unload(cast(m)))(model), cast(base), 0)
    assert isinstance(quax.quaxify(cast)(model)["fc"]["bias"], jax.Array)


@pytest.mark.parametrize(
    "change",
    [
        lambda x, i: x[1],
        lambda x, i: x[i],
        lambda x, i: x[i[None]],
        lambda x, i: list(x)[1],
        lambda x, i: jnp.split(x, 2)[1],
        lambda x, i: x[None, ::-1],
        lambda x, i: x.T,
        lambda x, i: x.reshape(1, *x.shape),
        lambda x, i: lax.stop_gradient(x),
    ],
)
def test_unload_after_rearranging(change, key, normal, trained, close):
    base = {"kernel": normal(2, 4, 3), "bias": normal(2, 3)}
    layout = {"kernel": {"in_axes": 1, "batch_axes": 0}}
    model = trained(quax_lora.loraify(base, rank=1, key=key, bias="all", layout=layout))
    changed = lambda m, i: jax.tree.map(lambda x: change(x, i), m)
    i = jnp.array(1)
    close(quax.quaxify(lambda m, i: unload(changed(m, i)))(model, i), changed(base, i))
    close(merge(quax.quaxify(changed)(model, i)), changed(merge(model), i))


@pytest.mark.parametrize("name", ["kernel", "bias"])
@pytest.mark.parametrize(
    "change", [lambda x: 2 * x, lambda x: (1 + x).T, lambda x: x * x, jnp.tanh]
)
def test_unload_after_arithmetic_is_refused(change, name, model):
    with pytest.raises(ValueError, match="`unload` got"):
        quax.quaxify(lambda m: unload(change(m["fc"][name])))(model)


def test_unload_after_a_mask_is_refused(model):
    masked = lambda m: unload(m["fc"]["kernel"] * np.eye(4, 6, dtype=np.float32))
    with pytest.raises(ValueError, match="Call `unload` first"):
        quax.quaxify(masked)(model)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_merge(wrap, model, key, dense, close):
    model = quax_lora.quantise(model, "int8")
    with quax.strict():
        merged = quax.quaxify(wrap(merge))(quax_lora.with_dropout(model, key))
    close(merged, dense(model))


def test_combine_swaps_the_adapter(base, model, key, trained, dense, close):
    other = trained(quax_lora.loraify(base, rank=1, key=key), seed=5)
    swapped = lambda m: forward(combine(partition(other)[0], m))
    close(quax.quaxify(swapped)(model), forward(dense(other)))


def test_plain_arrays_pass_through(base, close):
    loss = lambda p: forward(p).sum()
    through = jax.grad(lambda p: loss(merge(unload(p))))
    close(quax.quaxify(through)(base), jax.grad(loss)(base))


def test_gradient_inside_is_refused(model):
    loss = lambda m: (forward(m) - forward(unload(m))).sum()
    with pytest.raises(ValueError, match="Put `grad` outside"):
        quax.quaxify(jax.grad(loss))(model)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_gradient_from_outside_is_not_applied_inside(wrap, model, dense, close):
    step = lambda m, g: jax.tree.map(lambda x, y: x - 0.1 * y, m, g)
    run = wrap(quax.quaxify(step))
    grads = jax.grad(quax.quaxify(lambda m: forward(m).sum()))(model)
    with pytest.raises((ValueError, RuntimeError), match="Apply it outside"):
        jax.block_until_ready(run(model, grads))
    for other in model, jax.tree.map(jnp.zeros_like, model):
        close(run(model, other), step(dense(model), dense(other)))


@pytest.mark.parametrize("optimizer", [optax.adam(0.1), optax.clip_by_global_norm(1)])
def test_gradient_from_outside_is_not_transformed_inside(optimizer, model):
    grads = jax.grad(quax.quaxify(lambda m: forward(m).sum()))(model)
    update = quax.quaxify(lambda m, g: optimizer.update(g, optimizer.init(m))[0])
    with pytest.raises(ValueError, match="Apply it outside"):
        update(model, grads)


def test_an_update_with_weight_decay_is_not_applied_inside(model):
    grads = jax.grad(quax.quaxify(lambda m: forward(m).sum()))(model)
    optimizer = optax.adamw(0.1, weight_decay=0.01)
    updates, _ = optimizer.update(grads, optimizer.init(model), model)
    transposed = lambda m, u: m["fc"]["kernel"].T + u["fc"]["kernel"].T
    for step in (optax.apply_updates, transposed):
        with pytest.raises(ValueError, match="Apply it outside"):
            quax.quaxify(step)(model, updates)


def test_save_merged(model, dense, close, tmp_path):
    save = quax.quaxify(quax_lora.save_merged)
    save(model, file := tmp_path / "model.safetensors")
    close(load_file(file)["fc.kernel"], dense(model)["fc"]["kernel"])
    with pytest.raises(ValueError, match="outside `quaxify`"):
        save(model, file, dtype="float32")


def test_freeze_refuses_a_dense_gradient(model):
    optimizer = quax_lora.freeze(optax.sgd(1))
    grads = quax.quaxify(jax.grad(lambda m: forward(m).sum()))(model)
    with pytest.raises(ValueError, match="outside `quaxify`"):
        optimizer.update(grads, optimizer.init(model), model)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
@pytest.mark.parametrize(
    "call",
    [
        lambda m, _: partition(m),
        lambda m, _: quax_lora.summary(m),
        lambda m, _: quax_lora.quantise(m, "nf4"),
        lambda m, _: quax_lora.loraify(m, rank=1, key=jax.random.key(0)),
        lambda m, _: quax_lora.with_dropout(m, jax.random.key(0)),
        lambda m, _: quax_lora.stack_adapters([m]),
        lambda m, _: quax_lora.add_adapters([m], [1]),
        lambda m, _: quax_lora.select_adapter(m, 0),
        lambda m, folder: quax_lora.save_adapter(m, folder),
        lambda m, folder: quax_lora.load_adapter(m, folder),
        lambda m, _: quax_lora.freeze(optax.sgd(1)).init(m),
        lambda m, _: quax_lora.freeze(optax.sgd(1)).update(m, optax.sgd(1).init(()), m),
    ],
)
def test_the_others_raise(call, wrap, model, tmp_path):
    quax_lora.save_adapter(model, tmp_path)
    with pytest.raises(ValueError, match="outside `quaxify`"):
        quax.quaxify(wrap(lambda m: [call(m, tmp_path), None][1]))(model)
