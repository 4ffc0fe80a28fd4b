"""Sparse arrays under derivatives, `vmap`, loops and branches."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax import lax
from numpy.testing import assert_array_equal
from tolerance import assert_near

import quax
from quax_sparse import BCOO, eye

pytestmark = pytest.mark.usefixtures("never_dense")

INDICES = np.array([[2, 0], [0, 1], [1, 1], [0, 1], [2, 2]])
DATA = np.array([0.5, -1.0, 0.0, 2.5, 1.5], np.float32)
X = np.arange(6, dtype=np.float32).reshape(3, 2) / 4


@pytest.fixture
def both(prepare, tools):
    """Compare `transform(values -> fn(matrix))` for a sparse and a dense matrix."""

    def check(fn, transform):
        sparse = lambda d, x: quax.quaxify(fn)(
            prepare(BCOO((d, INDICES), shape=(3, 3))), x
        )
        dense = lambda d, x: fn(jnp.zeros((3, 3)).at[tuple(INDICES.T)].add(d), x)
        got, want = (jax.jit(transform(f))(DATA, X) for f in (sparse, dense))
        jax.tree.map(
            lambda a, b: assert_near(a, b, rtol=1e-4, of_largest=1e-5), got, want
        )

    return check


def model(a, x):
    return jnp.sin(a.T @ jnp.tanh(jnp.tanh(a) @ x)).sum() + (a @ a).max()


BOTH = (0, 1)
DERIVATIVES = {
    "reverse": lambda f: jax.grad(f, BOTH),
    "forward": lambda f: jax.jacfwd(f, BOTH),
    "forward over reverse": lambda f: jax.hessian(f, BOTH),
    "reverse over reverse": lambda f: jax.jacrev(jax.grad(f, BOTH), BOTH),
    "reverse over vmap": lambda f: jax.grad(
        lambda d, x: jax.vmap(f)(jnp.stack([d, 2 * d]), jnp.stack([x, -x])).prod(), BOTH
    ),
}


@pytest.mark.parametrize("name", DERIVATIVES)
def test_derivatives(both, name):
    both(model, DERIVATIVES[name])


@jax.custom_vjp
def steep(a):
    return 2 * a


steep.defvjp(lambda a: (2 * a, a), lambda a, g: (7 * g * a + g.T,))


@jax.custom_jvp
def bent(a):
    return jnp.sin(a) + a.T


bent.defjvp(lambda a, t: (bent(*a), 3 * t[0] * a[0] + 2 * t[0].T))


def test_custom_vjp(both):
    symmetric = lambda a, x: (steep(a + a.T) @ x).sum()
    both(symmetric, DERIVATIVES["reverse"])


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_custom_jvp(both, mode):
    both(lambda a, x: ((bent(a) + jax.nn.relu(a)) @ x).sum(), DERIVATIVES[mode])


def test_gradient_through_a_scan_and_checkpoint(both):
    def run(a, x):
        step = jax.checkpoint(
            lambda c, _: ((0.5 * c[0] + jnp.tanh(c[0]), c[0] @ c[1]), None)
        )
        return lax.scan(step, (a, x), length=3)[0][1].sum()

    both(run, DERIVATIVES["reverse"])


def test_gradient_of_a_dense_operand_inside_quaxify(both):
    both(lambda a, x: jax.grad(lambda x: jnp.sin(a @ x).sum())(x), lambda f: f)


def test_complex_gradient(prepare):
    a, x = DATA * (1 + 2j), X * (2 - 1j)
    sparse = lambda d: abs(prepare(BCOO((d, INDICES), shape=(3, 3))) @ x).sum()
    dense = lambda d: abs(
        jnp.zeros((3, 3), d.dtype).at[tuple(INDICES.T)].add(d) @ x
    ).sum()
    assert_near(jax.jit(jax.grad(sparse))(a), jax.jit(jax.grad(dense))(a), rtol=1e-5)


def test_filtered_gradient_of_an_unplanned_array():
    a = BCOO((DATA, INDICES), shape=(3, 3))
    gradient = eqx.filter_grad(lambda a: (a @ X).sum())(a)
    assert_near(gradient.data, X.sum(1)[INDICES[:, 1]])
    assert_array_equal(eqx.apply_updates(a, gradient).indices, INDICES)
    assert "indices=None" in repr(gradient)
    with pytest.raises(TypeError, match="eqx.combine"):
        gradient @ X


def test_vmap_over_different_patterns(tools, rng):
    a, dense = tools.pair(rng, (4, 3, 3), n_batch=1)
    fn = lambda a: (abs(a) @ X, a.T * 2)
    product, doubled = jax.jit(jax.vmap(quax.quaxify(fn)))(a)
    assert_near(product, abs(dense) @ X)
    assert_array_equal(doubled.todense(), 2 * dense.mT)


def test_vmap_over_values_on_one_pattern(prepare):
    values = np.stack([DATA, -2 * DATA])
    batch = prepare(BCOO((values, INDICES[None]), shape=(2, 3, 3)))
    assert batch.n_batch == 1
    assert_near(jax.vmap(lambda a: a @ X)(batch), np.asarray(batch.todense()) @ X)


def test_vmap_over_the_entries_is_refused(prepare):
    with pytest.raises(ValueError, match="n_batch=1"):
        jax.vmap(quax.quaxify(jnp.sum))(prepare(BCOO((DATA, INDICES), shape=(3, 3))))


def test_one_compilation_serves_many_graphs(rng):
    traces = []
    degrees = jax.jit(lambda a: traces.append(a) or a.sum(1))
    for _ in range(3):
        edges = rng.integers(5, size=(7, 2))
        a = BCOO((np.ones(7), edges), shape=(5, 5))
        assert_array_equal(degrees(a), np.bincount(edges[:, 0], minlength=5))
    assert len(traces) == 1


def test_scan_slices_and_stacks_batches(prepare):
    values = np.stack([DATA, -2 * DATA])
    batch = prepare(BCOO((values, INDICES[None]), shape=(2, 3, 3)))
    run = lambda xs: lax.scan(lambda x, a: (a @ x, abs(a).T), X, xs)
    (x, ys), (want_x, want_ys) = quax.quaxify(run)(batch), run(batch.todense())
    assert_near(x, want_x)
    assert_array_equal(ys.todense(), want_ys)


@pytest.mark.parametrize(
    "step",
    [lambda c, a: c + a, lambda c, a: c @ a, lambda c, a: 0.5 * c + c.T],
    ids=["sum", "product", "transpose"],
)
def test_carry_whose_pattern_grows(prepare, tools, step):
    start, a = np.zeros((4, 4), np.float32), np.roll(np.eye(4, dtype=np.float32), 1, 1)
    start[0, 3] = 2
    run = lambda c, a: lax.fori_loop(0, 5, lambda _, c: step(c, a), c)
    out = jax.jit(quax.quaxify(run))(*(prepare(BCOO.from_dense(x)) for x in (start, a)))
    assert_near(out.todense(), run(start, a))


def test_carry_that_starts_as_zeros(prepare):
    a = prepare(BCOO((DATA, INDICES), shape=(3, 3)))
    run = lambda a: lax.fori_loop(0, 3, lambda i, c: c + i * a, jnp.zeros_like(a))
    assert_near(quax.quaxify(run)(a).todense(), 3 * a.todense())


@pytest.mark.parametrize("batch", [(), (2,)])
def test_large_unplanned_carry_keeps_its_distinct_entries(batch):
    n, places = 10**5, [[7, 0], [0, 99_999], [7, 0]]
    indices = np.broadcast_to(places, (*batch, 3, 2))
    values = np.arange(1.0, 1 + indices.size // 2).reshape(*batch, 3)

    def total(values):
        a = BCOO((values, indices), shape=(*batch, n, n))
        run = lambda a: lax.fori_loop(0, 20, lambda _, c: c + a.mT, a)
        out = quax.quaxify(run)(a)
        return out[..., 0, 7].sum(), out

    with quax.strict():
        gradient, out = jax.jit(jax.grad(total, has_aux=True))(values)
    assert out.nse == 8
    assert_array_equal(gradient, np.broadcast_to([20, 0, 20], values.shape))
    assert_array_equal(out[..., 7, 0], values[..., 0] + values[..., 2])
    assert_array_equal(out[..., n - 1, 0], 20 * values[..., 1])
    assert out.sum() == 21 * values.sum()


def test_large_unplanned_carry_that_outgrows_its_room_is_an_error():
    n, diagonal = 10**5, np.arange(12)[:, None, None].repeat(2, axis=2)
    terms = BCOO((np.ones((12, 1)), diagonal), shape=(12, n, n))
    run = quax.quaxify(lambda c, xs: lax.scan(lambda c, x: (c + x, None), c, xs)[0])
    start = lambda nse: BCOO.from_scipy(scipy.sparse.coo_array((n, n)), nse=nse)
    with pytest.raises(Exception, match=r"outgrown its room of 2 .*larger `nse`"):
        jax.block_until_ready(run(start(1), terms))
    assert_array_equal(run(start(12), terms).to_scipy().diagonal()[:13], [1] * 12 + [0])


@pytest.mark.parametrize("plans", [(0, 0), (0, 1), (1, 1)])
def test_branches_with_different_patterns(tools, rng, plans):
    pairs = tools.pair(rng, (3, 4), nse=3), tools.pair(rng, (3, 4), n_batch=1)
    a, b = (x.plan() if plan else x for (x, _), plan in zip(pairs, plans))
    branches = [lambda a, b: a, lambda a, b: b, lambda a, b: jnp.zeros_like(a)]
    choose = jax.jit(quax.quaxify(lambda i, a, b: lax.switch(i, branches, a, b)))
    for i, want in enumerate([pairs[0][1], pairs[1][1], np.zeros((3, 4))]):
        assert_array_equal(choose(i, a, b).todense(), want)


def test_array_closed_over_or_built_inside_quaxify(prepare):
    a = prepare(BCOO((DATA, INDICES), shape=(3, 3)))

    @quax.quaxify
    def fn(d, x):
        built = prepare(BCOO((d, INDICES), shape=(3, 3)))
        return lax.scan(lambda x, _: (jnp.dot(a, built @ x), None), x, length=2)[0]

    want = np.linalg.matrix_power(np.asarray(a.todense()), 4) @ X
    assert_near(jax.jit(fn)(DATA, X), want, rtol=1e-5)


@pytest.mark.parametrize("loop", ["fori", "while"])
def test_carry_added_to_itself(prepare, loop):
    def run(v):
        if loop == "fori":
            return lax.fori_loop(0, 3, lambda _, c: c + c, v)
        return lax.while_loop(lambda c: c.sum() < 8, lambda c: c + c, v)

    out = quax.quaxify(run)(prepare(BCOO.from_dense(np.array([1.0, 0]))))
    assert out.nse == 1
    assert_array_equal(out.todense(), [8, 0])


def test_jacfwd_through_the_constructor(prepare):
    f = lambda t: (prepare(BCOO((t[None], np.array([[1]])), shape=(2,))) ** 2).todense()
    assert_array_equal(jax.jacfwd(f)(2.0), [0, 4])


def test_gradient_of_a_diagonal_product(prepare):
    m = np.array([[1.0, 5], [0, 8]], np.float32)
    diagonal = lambda d: prepare(BCOO((d, [[0, 0], [1, 1]]), shape=(2, 2)))
    for right in (m, prepare(BCOO.from_dense(m))):
        gradient = jax.grad(lambda d, m=right: (diagonal(d) @ m).sum())(jnp.ones(2))
        assert_array_equal(gradient, [6, 8])


@pytest.mark.parametrize("order", ["reverse", "forward over reverse"])
def test_gradient_with_a_three_dimensional_operand_is_small(prepare, rng, order):
    n, nse = 4_000, 200_000
    a = prepare(BCOO((np.ones(nse), rng.integers(n, size=(nse, 2))), shape=(n, n)))
    x = jax.ShapeDtypeStruct((4, 16, n), np.float32)
    loss = lambda data, a, x: quax.quaxify(lambda a: ((x @ a.T) ** 2).sum())(
        a.with_data(data)
    )
    fn = grad = jax.grad(loss, (0, 2))
    if order != "reverse":
        fn = lambda data, a, x: jax.jvp(lambda d: grad(d, a, x), (data,), (data,))
    memory = jax.jit(fn).lower(a.data, a, x).compile().memory_analysis()
    # The dense matrix takes 64 MB, and a term for each entry and column 51 MB.
    assert memory.temp_size_in_bytes < 10 * (4 * nse + 4 * x.size) < 20e6


def test_patterns_of_branches():
    choose = jax.jit(
        quax.quaxify(lambda c, a, b: jax.lax.cond(c, lambda: a, lambda: b))
    )
    unplanned = BCOO.from_dense(np.eye(3)), BCOO.from_dense(np.tri(3))
    assert choose(True, eye(3), unplanned[1].plan()).nnz == 6
    assert choose(True, *unplanned).nnz == 3
