"""Construction, conversion and storage."""

import copy
import operator
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax.experimental import sparse as jax_sparse
from numpy.testing import assert_array_equal

import quax
import quax.numpy as qnp
from quax_sparse import BCOO, dense_limit, diags

DENSE = np.array([[0, 1.5, 0, 0], [0, 0, 0, 0], [-2, 0, 0, 3]], np.float32)
LAYOUTS = [(0, 0), (1, 1), (2, 1)]


@pytest.mark.parametrize("kind", ["array", "matrix"])
@pytest.mark.parametrize("form", ["bsr", "coo", "csc", "csr", "dia", "dok", "lil"])
def test_scipy_both_ways(form, kind, prepare):
    a = prepare(BCOO.from_scipy(getattr(scipy.sparse, f"{form}_{kind}")(DENSE)))
    assert_array_equal(a.todense(), DENSE)
    assert isinstance(a.to_scipy(), scipy.sparse.csr_array)
    assert_array_equal(a.to_scipy().toarray(), DENSE)


def test_scipy_duplicates_and_explicit_zeros():
    coo = scipy.sparse.coo_array(
        ([1.0, 0.0, 2.0], ([1, 0, 1], [1, 0, 1])), shape=(2, 2)
    )
    a = BCOO.from_scipy(coo)
    assert_array_equal(a.data, [0, 3])
    assert coo.nnz == 3
    assert a.plan().to_scipy().nnz == 2


def test_scipy_by_rows_and_in_three_dimensions():
    a = BCOO.from_scipy(scipy.sparse.csr_array(DENSE), n_batch=1, nse=3)
    assert a.data.shape == (3, 3)
    assert_array_equal(a.todense(), DENSE)
    cube = DENSE.reshape(3, 2, 2)
    assert_array_equal(
        BCOO.from_scipy(scipy.sparse.coo_array(cube)).to_scipy().toarray(), cube
    )


@pytest.mark.parametrize("value", [2**40, 1e300, 1e-60])
def test_values_that_do_not_fit_are_refused(value):
    matrix = scipy.sparse.csr_array(np.array([[value]]))
    with pytest.raises(ValueError, match="does not fit.*jax_enable_x64"):
        BCOO.from_scipy(matrix)
    with jax.enable_x64():
        assert (BCOO.from_scipy(matrix).plan() @ np.ones(1, matrix.dtype))[0] == value


def test_only_a_negligible_value_rounds_to_zero():
    for values in ([1e-60, 0], [1e-40, 1e-42], [np.inf, 1e-60j]):
        with pytest.raises(ValueError, match="does not fit"):
            BCOO.from_dense(np.diag(values))
    with pytest.raises(ValueError, match="1e-60 does not fit"):
        diags([1e-60], [0], shape=(2, 2))
    bell = np.exp(-(np.arange(13.0) ** 2))
    assert_array_equal(BCOO.from_dense(bell).todense()[:9], np.float32(bell[:9]))
    band = diags(bell[::12].tolist(), [0, 1], shape=(2, 2))
    assert_array_equal(band.todense(), np.eye(2))
    band = jax.jit(lambda x: diags([x, 1e-60], [0, 1], shape=(2, 2)))(1.0)
    assert_array_equal(band.todense(), np.eye(2))


@pytest.mark.sweep
@pytest.mark.parametrize(("n_batch", "n_dense"), LAYOUTS)
def test_layouts_match_jax(n_batch, n_dense, rng, tools):
    dense = (rng.integers(1, 5, (2, 3, 4)) * (rng.random((2, 3, 4)) < 0.3)).astype("f4")
    layout = {"n_batch": n_batch, "n_dense": n_dense}
    ours, theirs = (
        BCOO.from_dense(dense, **layout),
        jax_sparse.BCOO.fromdense(dense, **layout),
    )
    traced = jax.jit(lambda x: BCOO.from_dense(x, nse=ours.nse + 1, **layout))(dense)
    for name in ("nse", "n_batch", "n_sparse", "n_dense"):
        assert getattr(ours, name) == getattr(theirs, name)
    rebuilt = BCOO((traced.data, traced.indices), shape=traced.shape)
    for a in (ours, ours.plan(), rebuilt, BCOO.from_jax(theirs)):
        assert_array_equal(tools.densify(a), dense)
    assert_array_equal(ours.todense(), dense)
    assert_array_equal(ours.to_jax().todense(), dense)


def test_jax_padding_negative_indices_and_bcsr(tools, rng):
    theirs = jax_sparse.BCOO(
        (jnp.array([1.0, 2, 4]), jnp.array([[-1], [3], [0]])), shape=(3,)
    )
    assert_array_equal(jax.jit(BCOO.from_jax)(theirs).todense(), theirs.todense())
    assert_array_equal(BCOO.from_jax(jax_sparse.BCSR.fromdense(DENSE)).todense(), DENSE)
    messy, dense = tools.pair(rng, (3, 4))
    assert_array_equal(messy.to_jax().todense(), dense)
    assert_array_equal(messy.plan().to_jax().todense(), dense)


def test_no_value_is_dropped_for_its_traced_index():
    build = jax.jit(lambda v, i: BCOO((v, i), shape=(3,)).todense())
    v, nan = np.float32([1, 2, 4]), np.nan
    assert_array_equal(build(v, np.array([[-1], [1], [3]])), [nan, 2, nan])
    assert_array_equal(build(v, np.uint32([[2**32 - 1], [1], [0]])), [4, 2, nan])
    with jax.enable_x64():
        assert_array_equal(build(v, np.array([[2**32], [1], [0]])), [4, 2, nan])
    with pytest.raises(Exception, match="out of range"):
        jax.block_until_ready(build(np.int32(v), np.array([[0], [1], [3]])))
    # With the value zero, such an entry is padding.
    assert_array_equal(build(v * [0, 1, 0], np.array([[-1], [1], [3]])), [0, 2, 0])


ROWS_AND_COLUMNS = np.array([0, 1]), np.array([1, 1])


@pytest.mark.parametrize(
    ("args", "shape", "message"),
    [
        (([1.0, 2.0], [[0, 0]]), (2, 2), r"shape \(2,\) and indices of shape \(1, 2\)"),
        (([1.0], [[0, 0, 0]]), (2, 2), "do not make an array"),
        (([1.0], [[0]]), (2, 2), "do not make an array"),
        (([1.0], [[0.0, 1.0]]), (2, 2), "must be integers"),
        (([1.0], [0]), (2,), r"indices\[:, None\]"),
        (([1.0, 2.0], ROWS_AND_COLUMNS), (2, 2), "np.stack"),
        (([1.0, 2.0], ([0, 1], [1, 1])), (2, 2), "np.stack"),
        ((["a"], [[0, 0]]), (2, 2), "numbers or booleans"),
        (([1.0], [[0, 0]]), (2.0, 2), "tuple of integers"),
        (([1.0], [[0, 0]]), (-2, 2), "negative"),
        (([1.0], [[0, 0]]), (2**31, 2), "int32"),
        (DENSE, (3, 4), "from_dense"),
    ],
)
def test_bad_arguments(args, shape, message):
    with pytest.raises((TypeError, ValueError), match=message):
        BCOO(args, shape=shape)


def test_other_misuse():
    a = BCOO.from_dense(DENSE)
    for call, message in [
        (lambda: BCOO.from_dense(scipy.sparse.csr_array(DENSE)), "from_scipy"),
        (lambda: BCOO.from_scipy(DENSE), "from_dense"),
        (lambda: BCOO.from_jax(DENSE), "from_dense"),
        (lambda: BCOO.from_dense(DENSE, n_batch=2, n_dense=1), "2 axes"),
        (lambda: jax.jit(BCOO.from_dense)(DENSE), "Give it `nse`"),
        (lambda: jax.jit(BCOO.plan)(a), "outside `jit`"),
        (lambda: jax.jit(BCOO.to_scipy)(a), "traced"),
        (lambda: a.with_data(np.ones(2)), r"shape \(3,\)"),
        (lambda: jax.tree.map(lambda x: x * 0.5, a).todense(), r"a.plan\(\)"),
        (
            lambda: quax.quaxify(lambda v: 2 * BCOO((v, [[0]] * 4), shape=(4,)))(a[0]),
            "plain",
        ),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_no_entries():
    a = BCOO(([], []), shape=(2, 3))
    assert_array_equal(a.plan() @ np.ones(3), [0, 0])
    assert BCOO.from_scipy(scipy.sparse.csr_array((0, 3))).to_scipy().shape == (0, 3)


def test_sum_duplicates(tools, rng):
    a, dense = tools.pair(rng, (3, 4))
    merged = jax.jit(BCOO.sum_duplicates)(a)
    assert_array_equal(merged.with_data(merged.data**2).todense(), dense**2)


def test_equal_patterns_have_equal_structure():
    a = BCOO.from_dense(DENSE)
    shuffled = BCOO((a.data[::-1], a.indices[::-1]), shape=a.shape)
    assert jax.tree.structure(a.plan()) == jax.tree.structure(shuffled.plan())
    assert jax.tree.structure(a.plan()) != jax.tree.structure(a[::-1].plan())
    assert len(jax.tree.leaves(a.plan())) == 1
    assert repr(a.plan()) == "BCOO(float32[3, 4], nse=3, planned)"


def test_pickle_copy_and_serialise(prepare, tmp_path):
    a = prepare(BCOO.from_dense(DENSE))
    eqx.tree_serialise_leaves(tmp_path / "a.eqx", a)
    loaded = eqx.tree_deserialise_leaves(tmp_path / "a.eqx", a * 0)
    for other in (
        pickle.loads(pickle.dumps(a)),
        copy.deepcopy(a),
        loaded,
        jax.device_get(a),
    ):
        assert jax.tree.structure(other) == jax.tree.structure(a)
        assert_array_equal(other @ np.eye(4, dtype="f4"), DENSE)


@pytest.mark.usefixtures("never_dense")
def test_duplicates_are_summed_before_squaring(prepare):
    a = prepare(BCOO(([1.0, 2.0, 5.0], [[0], [1], [1]]), shape=(2,)))
    assert_array_equal((a**2).todense(), [1, 49])
    assert_array_equal(jax.jit(lambda a: a * a)(a).todense(), [1, 49])


@pytest.mark.usefixtures("never_dense")
def test_nse_too_small():
    with pytest.raises(ValueError, match="nse=2 is too small: 3 entries"):
        BCOO.from_dense(np.eye(3), nse=2)
    convert = jax.jit(lambda x: BCOO.from_dense(x, nse=2).todense())
    assert_array_equal(convert(np.diag([1.0, 0, 2])), np.diag([1, 0, 2]))
    with pytest.raises(Exception, match="nse=2 is too small"):
        convert(np.eye(3)).block_until_ready()


@pytest.mark.usefixtures("never_dense")
@pytest.mark.parametrize("index", [[0, 3], [-1, 0], [3, 3], [2**32, 0]])
def test_index_out_of_range(index):
    with pytest.raises(ValueError, match=r"Entry 1 has the index .* out of range"):
        BCOO(([1.0, 2.0], [[0, 0], index]), shape=(3, 3))


@pytest.mark.parametrize("kind", [scipy.sparse.csr_array, scipy.sparse.coo_matrix])
def test_scipy_operands_are_right_or_refused(kind):
    x, y = np.float32([[1, 2], [0, 3]]), np.float32([[0, 5], [7, 1]])
    a, matrix = BCOO.from_dense(x), kind(y)
    assert_array_equal(a @ matrix, x @ y)
    assert_array_equal(matrix @ a, y @ x)
    assert_array_equal(kind(matrix * a).toarray(), kind(matrix * x).toarray())
    for operation in (operator.mul, operator.eq, operator.ne):
        with pytest.raises(TypeError, match="BCOO.from_scipy"):
            operation(a, matrix)
    assert_array_equal(quax.quaxify(lambda a: a @ matrix)(a), x @ y)
    with dense_limit(15), pytest.raises(ValueError, match="Refusing"):
        matrix @ a
    assert_array_equal(kind(np.asarray(a)).toarray(), x)


@pytest.mark.parametrize("n_batch", [0, 1])
def test_eliminate_zeros(tools, rng, prepare, n_batch):
    a, dense = tools.pair(rng, (4, 5), n_batch=n_batch, nse=30 - 24 * n_batch)
    a = prepare(a)
    assert a.nnz == a.to_scipy().nnz > np.count_nonzero(dense)
    for got in (a.eliminate_zeros(), jax.jit(lambda a: a.eliminate_zeros())(a)):
        assert got.nnz == np.count_nonzero(dense)
        assert_array_equal(tools.densify(got), dense)
    assert a.eliminate_zeros().is_planned == a.is_planned
    assert (a - a).eliminate_zeros().nse == 0


def test_eliminate_zeros_under_eager_grad(prepare):
    a = prepare(BCOO(([2.0, 0.0, 3.0], [[0, 0], [0, 1], [1, 1]]), shape=(2, 2)))
    loss = lambda data: (a.with_data(data).eliminate_zeros() @ jnp.ones(2)).sum()
    assert_array_equal(jax.grad(loss)(a.data), [1, 0, 1])


def test_names_from_scipy():
    matrix = scipy.sparse.csr_array(np.float32([[2, 1, 0], [0, 3, 0], [-1, 0, 4]]))
    a, zero = BCOO.from_scipy(matrix).plan(), BCOO.from_dense(np.zeros((3, 3)))
    with_diagonal = matrix.copy()
    with_diagonal.setdiag([7, 8, 9])
    for got, want in [
        (qnp.block([[a, zero], [zero, a]]), scipy.sparse.block_diag([matrix] * 2)),
        (a.at[np.diag_indices(3)].set(np.float32([7, 8, 9])), with_diagonal),
        (qnp.triu(a), scipy.sparse.triu(matrix)),
    ]:
        assert got.nnz == want.nnz
        assert_array_equal(got.toarray(), want.toarray())
