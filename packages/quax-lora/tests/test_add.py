"""`add_adapters`, against NumPy's sums and decompositions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from lora_samples import best

from quax_lora import add_adapters, combine, loraify, merge, partition


@pytest.fixture
def base(normal):
    return {"fc": {"kernel": normal(8, 70), "bias": normal(70)}}


@pytest.fixture
def adapters(key, normal, trained):
    base = {"p": normal(6, 9), "q": normal(2, 5, 3, 4), "r": normal(3, 3)}
    layout = {"q": {"in_axes": 1, "batch_axes": 0}}
    options = [
        {"rank": 1, "alpha": 3, "targets": ["p", "q"]},
        {"rank": 3, "rslora": True, "targets": ["p"]},
        {"rank": 2, "init": "pissa", "targets": ["p", "q"]},
    ]
    models = [
        trained(loraify(base, key=key, layout=layout, **own), seed)
        for seed, own in enumerate(options)
    ]
    return base, [partition(model)[0] for model in models]


@pytest.mark.parametrize("rank", [None, 2, 7, 99])
def test_sum_of_adapters(rank, adapters, close):
    base, halves = adapters
    weights = [0.5, -2, 1.5]

    def updates(half):
        merged = merge(combine(half, base))
        return merged["p"] - base["p"], (merged["q"] - base["q"]).reshape(2, 5, 12)

    wanted = jax.tree.map(
        lambda *xs: best(sum(c * x for c, x in zip(weights, xs)), rank or 99),
        *map(updates, halves),
    )
    total = add_adapters(halves, weights, rank=rank)
    close(updates(total), wanted)
    assert total["p"].rank <= (rank or 8) and total["r"] is None
    traced = jax.jit(lambda c: add_adapters(halves, c, rank=rank))(jnp.array(weights))
    close(updates(traced), wanted)


def test_sum_of_fully_trained_tensors(base, key, trained, close):
    models = [trained(loraify(base, rank=1, key=key, bias="all"), i) for i in range(2)]
    halves = [partition(model)[0] for model in models]
    wanted = jax.tree.map(lambda x, y: 1.25 * x - 0.25 * y, *map(merge, models))
    close(merge(combine(add_adapters(halves, [1.25, -0.25]), base)), wanted)
    with pytest.raises(ValueError, match="add up to 2"):
        add_adapters(halves, [1, 1])


def test_sums_that_are_refused(base, key):
    half = lambda **options: partition(loraify(base, rank=1, key=key, **options))[0]
    for arguments, message in [
        (([half(), half(dora=True)], [1, 1]), "DoRA"),
        (([half(), half(layout="out_in")], [1, 1]), "share a base and a layout"),
        (([half()], [1, 1]), "1 adapters and 2 weights"),
        (([half()], [np.nan]), "one finite number"),
        (([combine(half(), base)], [1]), "got a whole model"),
    ]:
        with pytest.raises(ValueError, match=message):
            add_adapters(*arguments)
    with pytest.raises(ValueError, match="positive integer"):
        add_adapters([half()], [1], rank=0)


@pytest.mark.parametrize("weights", [(1.0, 0.0), (0.7, -0.4)])
def test_gradient_of_a_sum_that_is_cut(weights, base, key, trained, normal, close):
    models = [trained(loraify(base, rank=2, key=key), seed) for seed in (1, 2)]
    halves, probe = [partition(model)[0] for model in models], normal(8, 70)
    updates = [np.float64(w.a @ w.b) for w in (x["fc"]["kernel"] for x in halves)]

    def loss(weights):
        w = add_adapters(halves, weights, rank=2)["fc"]["kernel"]
        return jnp.sum(probe * (w.a @ w.b))

    exact = lambda c: np.sum(probe * best(c[0] * updates[0] + c[1] * updates[1], 2))
    slopes = [(exact(weights + h) - exact(weights - h)) / 0.01 for h in np.eye(2) / 200]
    close(jax.grad(loss)(jnp.array(weights)), np.float32(slopes), 2e-3)
