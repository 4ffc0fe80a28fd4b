"""A matrix split by rows over four devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax.sharding import AxisType, NamedSharding
from tolerance import assert_near

import quax
from quax_sparse import BCOO

N = 64
MATRIX = scipy.sparse.random_array((N, N), density=0.1, rng=0, dtype=np.float32)
X = np.random.default_rng(0).standard_normal((N, 3), np.float32)
ROWS = jax.P("rows")


@pytest.fixture(autouse=True)
def never_dense():
    with quax.strict():
        yield


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def mesh(request):
    mesh = jax.make_mesh((4,), ("rows",), axis_types=(request.param,))
    with jax.set_mesh(mesh):
        yield mesh


def by_rows(mesh, matrix=MATRIX):
    return jax.device_put(BCOO.from_scipy(matrix, n_batch=1), NamedSharding(mesh, ROWS))


def assert_split(x):
    assert [len(shard.data) for shard in x.addressable_shards] == [len(x) // 4] * 4


def assert_no_communication(fn, *args):
    program = fn.lower(*args).compile().as_text()
    for collective in ("all-gather", "all-reduce", "all-to-all", "collective-permute"):
        assert collective not in program


@pytest.mark.parametrize("x", [X[:, 0], X], ids=["vector", "columns"])
def test_product_under_jit(mesh, x):
    a, product = by_rows(mesh), jax.jit(quax.quaxify(lambda a, x: (2 * a) @ x))
    y = product(a, x)
    for array in (a.data, a.indices, y):
        assert_split(array)
    assert_no_communication(product, a, x)
    assert_near(y, 2 * MATRIX @ x, of_largest=1e-5)


def test_gradient_is_split_like_the_values(mesh):
    a = by_rows(mesh)
    loss = lambda data, a, x: ((a.with_data(data) @ x) ** 2).sum() / 2
    to_data, to_x = jax.jit(jax.grad(loss, (0, 2)))(a.data, a, X[:, 0])
    y = MATRIX @ X[:, 0]
    assert_split(to_data)
    assert_near(to_x, MATRIX.T @ y, of_largest=1e-5)
    want = np.outer(y, X[:, 0]) * (MATRIX.toarray() != 0)
    assert_near(a.with_data(to_data).to_scipy().toarray(), want, of_largest=1e-5)


@pytest.mark.parametrize("inside", [True, False], ids=["inside", "outside"])
def test_blocks_of_rows_under_shard_map(mesh, inside):
    blocks = by_rows(mesh, MATRIX.reshape(4, N // 4, N))
    split = jax.shard_map(in_specs=(ROWS, jax.P()), out_specs=ROWS)
    local = lambda a, x: abs(a[0]) @ x
    product = jax.jit(
        quax.quaxify(split(local)) if inside else split(quax.quaxify(local))
    )
    assert_split(y := product(blocks, X))
    assert_no_communication(product, blocks, X)
    assert_near(y, MATRIX @ X, of_largest=1e-5)
    gradient = jax.grad(lambda x: product(blocks, x).sum())(jnp.asarray(X))
    assert_near(gradient, MATRIX.T @ np.ones_like(X), of_largest=1e-5)


@pytest.mark.parametrize("planned", [False, True])
def test_whole_matrix_with_a_split_batch(mesh, planned):
    a, x = BCOO.from_scipy(MATRIX), np.tile(X.T, (4, 1))
    a = a.plan() if planned else a
    product = jax.jit(quax.quaxify(lambda a, x: x @ a.T))
    assert_near(product(a, jax.device_put(x, ROWS)), x @ MATRIX.T, of_largest=1e-5)


def test_cg_on_a_split_matrix():
    mesh = jax.make_mesh((4,), ("rows",), axis_types=(AxisType.Auto,))
    matrix = MATRIX + MATRIX.T + 20 * scipy.sparse.eye_array(N)
    solve = jax.jit(quax.quaxify(lambda a, b: jax.scipy.sparse.linalg.cg(a, b)[0]))
    x = solve(by_rows(mesh, matrix), X[:, 0])
    assert_near(x, np.linalg.solve(matrix.toarray(), X[:, 0]), of_largest=1e-5)
