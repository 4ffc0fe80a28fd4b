import runpy
import zlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import quax
import quax_lora
from quax_lora import LoraArray, TrainableArray


def _is_value(x):
    return isinstance(x, quax.Value)


def _normal(*shape, dtype=np.float32, seed=0, std=1.0):
    rng = np.random.default_rng([seed, zlib.crc32(repr(shape).encode())])
    return jax.device_put((std * rng.standard_normal(shape)).astype(dtype))


def _dense_weight(w):
    """A weight by the textbook formula, sharing no code with the package."""
    if isinstance(w, TrainableArray):
        return w.value.astype(w.base.dtype)
    if not isinstance(w, LoraArray):
        return quax.materialise(w)
    base = quax.materialise(w.base)
    batch, inputs = list(w.batch_axes), list(w.in_axes)
    axes = list(range(base.ndim))
    outputs = [axis for axis in axes if axis not in batch + inputs]
    r = base.ndim
    update = jnp.einsum(w.a, [*batch, *inputs, r], w.b, [*batch, r, *outputs], axes)
    total = base.astype(update.dtype) + w.scale * update
    if w.magnitude is not None:
        squares = jnp.einsum(total, axes, total, axes, batch + outputs)
        norm = jax.lax.stop_gradient(jnp.sqrt(squares))
        total = jnp.einsum(total, axes, w.magnitude / norm, batch + outputs, axes)
    return total.astype(base.dtype)


def _dense(model):
    return jax.tree.map(
        lambda x: _dense_weight(x) if _is_value(x) else x, model, is_leaf=_is_value
    )


def _close(actual, expected, tolerance=1e-4):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for x, y in zip(jax.tree.leaves(actual), jax.tree.leaves(expected)):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        x, y = np.asarray(x, np.float64), np.asarray(y, np.float64)
        size = max(1.0, np.nanmax(np.abs(y), initial=0))
        np.testing.assert_allclose(x, y, atol=tolerance * size, rtol=0)


def _trained(model, seed=1):
    """The model with every trainable value moved from its start."""
    trainable, frozen = quax_lora.partition(model)
    rng = np.random.default_rng(seed)

    def move(path, x):
        if "start_" in jax.tree_util.keystr(path[-1:]):  # PiSSA's start does not train.
            return x
        moved = np.asarray(x) + 0.2 * rng.standard_normal(x.shape)
        return jax.device_put(
            moved.astype(x.dtype), x.sharding if x.committed else None
        )

    return quax_lora.combine(jax.tree.map_with_path(move, trainable), frozen)


def _matches_dense(fn, model, *args, tolerance=1e-4):
    """Check values, and gradients in the adapter and `args`, under `strict`."""
    trainable, frozen = quax_lora.partition(model)

    def evaluate(apply):
        def loss(differentiated):
            trainable, args = differentiated
            out = apply(quax_lora.combine(trainable, frozen), *args)
            terms = [jnp.sum(jnp.sin(x.astype(float))) for x in jax.tree.leaves(out)]
            return sum(terms), out

        return jax.grad(loss, has_aux=True)((trainable, args))

    def both():
        with quax.strict():
            factored = evaluate(quax.quaxify(fn))
        return factored, evaluate(lambda model, *args: fn(_dense(model), *args))

    (grads, out), (dense_grads, dense_out) = jax.jit(both)()
    _close(out, dense_out, tolerance)
    _close(grads, dense_grads, 10 * tolerance)
    assert any(np.any(g) for g in jax.tree.leaves(grads[0]))


def _weight(shape, in_axes=0, batch_axes=(), *, dora=False, dtype=np.float32, rank=2):
    """One LoraArray, with random factors."""
    in_axes, batch_axes = (np.atleast_1d(x).tolist() for x in (in_axes, batch_axes))
    batch, inputs = ([shape[i] for i in axes] for axes in (batch_axes, in_axes))
    outputs = [n for i, n in enumerate(shape) if i not in in_axes + batch_axes]
    return LoraArray(
        _normal(*shape, dtype=dtype, std=0.5),
        _normal(*batch, *inputs, rank, seed=1, std=0.4),
        _normal(*batch, rank, *outputs, seed=2, std=0.4),
        scale=1.5,
        in_axes=in_axes,
        batch_axes=batch_axes,
        magnitude=_normal(*batch, *outputs, seed=3) if dora else None,
    )


def _helper(fn):
    return pytest.fixture(lambda: fn, scope="session", name=fn.__name__.lstrip("_"))


normal_fixture = _helper(_normal)
dense_fixture = _helper(_dense)
close_fixture = _helper(_close)
trained_fixture = _helper(_trained)
matches_dense_fixture = _helper(_matches_dense)
weight_fixture = _helper(_weight)


@pytest.fixture(scope="session")
def key():
    return jax.random.key(0)


@pytest.fixture(scope="session")
def fixtures():
    """The folder of adapters that PEFT made."""
    return Path(__file__).parent / "peft_fixtures"


@pytest.fixture(scope="session")
def gpt2_forward(repository):
    return runpy.run_path(repository / "docs/examples/gpt2.py")["forward"]
