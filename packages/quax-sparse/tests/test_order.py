"""`data` is in row-major order at every size, whatever order the leaf has."""

import gc
import pickle
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal
from tolerance import assert_near

from quax_sparse import BCOO
from quax_sparse._pattern import Pattern


def band(entries):
    """Two diagonals, with so many entries between them."""
    n, k = entries // 2 + 1, 2 - entries % 2
    diagonals = np.arange(1.0, n + 1), -np.arange(1.0, n - k + 1)
    return scipy.sparse.diags_array(diagonals, offsets=[0, -k], dtype="f4").tocsr()


def scattered(entries):
    shape, density = (1024, 1024), entries / 2**20
    return scipy.sparse.random_array(shape, density=density, rng=0, dtype="f4").tocsr()


@pytest.mark.parametrize("entries", [2**14 - 1, 2**14])
@pytest.mark.parametrize("make", [band, scattered])
def test_data_is_in_scipys_order(make, entries):
    matrix = make(entries)
    a = BCOO.from_scipy(matrix).plan()
    for ours, theirs in [(a, matrix), (a.T, matrix.T.tocsr())]:
        assert ours.nse == entries
        assert_array_equal(ours.data, theirs.data)
        assert_array_equal(ours.indices.T, theirs.tocoo().coords)
        doubled = jax.jit(BCOO.with_data)(ours, 2 * theirs.data)
        assert (doubled.to_scipy() != 2 * theirs).nnz == 0


def test_an_optimiser_sees_only_the_entries():
    a, clip = BCOO.from_scipy(band(2**14)).plan(), optax.clip_by_block_rms(1.0)
    assert jax.tree.leaves(a)[0].size == a.nse
    assert_near(clip.update(a, ())[0].data, clip.update(a.data, ())[0], rtol=1e-5)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_banded_leaf_with_a_place_for_every_row(tmp_path, transposed):
    """That is how release 0.1.0 stored one."""
    matrix, n = band(2**14), 2**13 + 1
    rows = np.tile(np.arange(n), 2)
    coords = np.stack([rows, rows - np.repeat([2, 0], n)])
    coords[:, :2] = n
    leaf = jnp.asarray(np.r_[0, 0, matrix.diagonal(-2), matrix.diagonal()], "f4")
    today = BCOO.from_scipy(matrix).plan()
    if transposed:
        matrix, today, coords = matrix.T, today.T, coords[::-1]

    old = object.__new__(BCOO)
    pattern = Pattern(coords, (n, n))
    vars(old).update(_data=leaf, _indices=None, _pattern=pattern, _sparse_shape=(n, n))
    eqx.tree_serialise_leaves(tmp_path / "a.eqx", leaf)
    orbax = ocp.PyTreeCheckpointer()
    orbax.save(tmp_path / "orbax", {"_data": leaf, "_indices": None})
    how = jax.tree.map(lambda _: ocp.RestoreArgs(np.ndarray), today)
    arguments = ocp.args.PyTreeRestore(0 * today, how, partial_restore=True)
    for restored in (
        orbax.restore(tmp_path / "orbax", arguments),
        pickle.loads(pickle.dumps(old)),
        eqx.tree_deserialise_leaves(tmp_path / "a.eqx", 0 * today),
    ):
        assert jax.tree.structure(restored) == jax.tree.structure(today)
        assert (restored.to_scipy() != matrix).nnz == 0


def test_a_dropped_plan_is_freed():
    a = BCOO.from_scipy(scattered(999)).plan()
    jax.block_until_ready(a @ jnp.ones(1024))
    gone = weakref.ref(a._pattern.coords)
    del a
    gc.collect()
    gc.collect()
    assert gone() is None


def test_checkpoint_of_a_transpose():
    """Its leaf is in its parent's order, so only `data` and `indices` describe it."""
    dense = np.float32([[1, 2, 0], [3, 0, 4], [5, 6, 7]])
    a = BCOO.from_dense(dense).plan().T
    assert_array_equal(
        BCOO((a.data, a.indices), shape=a.shape).plan().toarray(), dense.T
    )
    assert_array_equal(jax.tree.leaves(a)[0], np.arange(1, 8))
