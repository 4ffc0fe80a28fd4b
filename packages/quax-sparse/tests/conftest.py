"""Random sparse arrays, each with a dense twin that is built by NumPy alone."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import quax
from quax._constants import lazy, recipes
from quax_sparse import BCOO
from quax_sparse._index import ordering
from quax_sparse._rules import marks


def random_pair(rng, shape, *, n_batch=0, n_dense=0, dtype=np.float32, nse=None):
    """Unsorted entries with duplicates, explicit zeros and padding that holds junk.

    The values are small multiples of a half, so that sums are exact in any order.
    """
    batch, dense = shape[:n_batch], shape[len(shape) - n_dense :]
    sparse = shape[n_batch : len(shape) - n_dense]
    size = int(np.prod(sparse))
    nse = (size // 2 + 2 if size else 0) if nse is None else nse
    indices = rng.integers(np.maximum(sparse, 1), size=(*batch, nse, len(sparse)))
    data = rng.integers(-4, 5, size=(*batch, nse, *dense))
    if np.issubdtype(dtype, np.complexfloating):
        data = data + 1j * rng.integers(-4, 5, size=data.shape)
    data = (data / 2 if jnp.issubdtype(dtype, jnp.inexact) else data).astype(dtype)
    if nse > 2:
        indices[..., -1, :] = indices[..., 0, :]
    array = BCOO((data, indices), shape=shape)

    expected, padded = np.zeros(shape, dtype), nse > 3 and bool(sparse)
    for *member, entry in np.ndindex(*batch, nse):
        if not (padded and entry == 1):
            expected[(*member, *indices[(*member, entry)])] += data[(*member, entry)]
    if padded:
        # The constructor would refuse these, as it should.
        indices[..., 1, rng.integers(len(sparse))] = rng.choice(
            [-1, max(sparse), 2**31 - 1]
        )
        data[(*[slice(None)] * n_batch, 1)] = np.nan if data.dtype.kind in "fc" else 1
        tree = jax.tree.structure(array)
        array = jax.tree.unflatten(
            tree, [jnp.asarray(data), jnp.asarray(indices, np.int32)]
        )
    return array, expected


def evaluate(fn, kind, *args):
    """`fn` under `quaxify` and `strict`, with the indices planned, known or traced."""
    is_sparse = lambda x: isinstance(x, BCOO)
    with quax.strict():
        if kind == "traced":
            return jax.jit(quax.quaxify(fn))(*args)
        if kind == "planned":
            args = [x.plan() if is_sparse(x) else x for x in args]
            return jax.jit(quax.quaxify(fn))(*args)
        return jax.jit(lambda: quax.quaxify(fn)(*args))()


def densify(x):
    """A result as a NumPy array, without the package's own `todense`."""
    if not isinstance(x, BCOO):
        return np.asarray(x)
    data, indices = np.asarray(x.data), np.asarray(x.indices)
    dense = np.zeros(x.shape, x.dtype)
    sparse = x.shape[x.n_batch : x.n_batch + x.n_sparse]
    for entry in np.ndindex(indices.shape[:-1]):
        if all(0 <= i < n for i, n in zip(indices[entry], sparse)):
            dense[(*entry[:-1], *indices[entry])] += data[entry]
    return dense


def to_second_order(loss, x):
    """The gradient in reverse mode, then in forward mode, and the Hessian."""

    def first(x):
        value, gradient = jax.value_and_grad(loss)(x)
        return (value, gradient), gradient

    (forward, hessian), reverse = jax.jit(jax.jacfwd(first, has_aux=True))(x)
    return reverse, forward, hessian


@pytest.fixture(scope="session")
def tools():
    """The helpers above, which `--import-mode=importlib` keeps tests from importing."""
    return types.SimpleNamespace(
        pair=random_pair,
        evaluate=evaluate,
        densify=densify,
        to_second_order=to_second_order,
    )


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=["planned", "unplanned"])
def prepare(request):
    """Turns a BCOO into each of the two kinds."""
    return BCOO.plan if request.param == "planned" else lambda a: a


@pytest.fixture
def never_dense():
    with quax.strict():
        yield


@pytest.fixture
def large_kernels(monkeypatch):
    """Gives small matrices the layouts and kernels of large ones."""
    monkeypatch.setattr(ordering, "SMALL", 1)


@pytest.fixture(scope="class")
def low_thresholds():
    """Gives small arrays lazy broadcasts, a sparse `jnp.eye` and large kernels."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lazy, "LAZY_SIZE", 1)
        patch.setattr(lazy, "EAGER_LAZY_SIZE", 1)
        patch.setattr(recipes, "HUGE", 64)
        patch.setattr(marks, "LARGE", 64)
        patch.setattr(ordering, "SMALL", 1)
        jax.clear_caches()  # The thresholds are no part of their keys.
        yield
    jax.clear_caches()
