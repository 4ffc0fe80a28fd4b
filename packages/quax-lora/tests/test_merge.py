"""Merging into half precision never loses the update in silence."""

import jax
import jax.numpy as jnp
import pytest

import quax
import quax_lora
from quax_lora import (
    loraify,
    merge,
)


@pytest.fixture
def base(normal):
    first = {"kernel": normal(8, 8), "bias": normal(8)}
    return {"a": first, "b": {"kernel": normal(8, 8, seed=1)}}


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


@pytest.fixture
def first(base, key, trained):
    quantised = quax_lora.quantise(base, "nf4")
    return trained(loraify(quantised, rank=2, key=key, bias="all"))
