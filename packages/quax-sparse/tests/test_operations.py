"""A seeded property test: every operation, on messy input, against its dense result.

Each case runs planned or traced, in a layout that its seed picks. QUAX_SPARSE_SEEDS=N
runs every case every way, and its gradient, with N more seeds.
"""

# The table reads best with one case a line.
# ruff: noqa: E501

import itertools
import os
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from tolerance import assert_near

import quax
import quax.testing
from quax_sparse import BCOO

MORE_SEEDS = int(os.environ.get("QUAX_SPARSE_SEEDS", "0"))
CASES = {}


def case(name, operands, fn, *, sparse=True, dtype=np.float32):
    """`operands` has a word each: S, D or M (sparse, dense, mask), then its shape.

    E is a sparse array with no entries, L one with two long rows, and I an index.
    """
    CASES[name] = operands.split(), fn, sparse, dtype


def each(*functions):
    return lambda x: [f(x) for f in functions]


# fmt: off
case("odd functions", "S34", each(jnp.sin, jnp.tan, jnp.sinh, jnp.tanh, jnp.arctan, jnp.arcsinh, jnp.expm1, jax.scipy.special.erf, jnp.negative, jnp.deg2rad))
case("small domains", "S34", lambda a: [jnp.arcsin(a / 16), jnp.arctanh(a / 16), jnp.log1p(a / 16)])
case("roots", "S34", lambda a: [jnp.sqrt(abs(a)), jnp.cbrt(a), abs(a) ** 1.5])
case("powers", "S34", lambda a: [a**2, a**3, jnp.square(a), a * a, abs(a)])
case("rounding", "S34", each(jnp.floor, jnp.ceil, jnp.round, jnp.trunc, jnp.rint, jnp.sign))
case("activations", "S34", each(jax.nn.relu, jax.nn.elu, jax.nn.hard_tanh))
case("relu6", "S34", jax.nn.relu6)
case("smooth activations", "S33", each(jax.nn.leaky_relu, jax.nn.silu, jax.nn.soft_sign, jax.nn.mish, jax.nn.hard_silu))
case("activations, batched", "S33", jax.vmap(each(jax.nn.leaky_relu, jax.nn.silu, lambda a: a.clip(-0.7, 1.2))))
case("literals", "S34", lambda a: [a * 3, 3 * a, a / 4, a + 0, 0 - a, jnp.maximum(a, -0.7), jnp.minimum(0.7, a), jnp.clip(a, -0.7, 1.2), jnp.clip(a, max=0.7), jnp.fmod(a, 1.5)])
case("composites", "S34", lambda a: [1 - jnp.cos(a), jax.nn.gelu(a), jax.nn.relu(a - 1), jnp.log(jnp.cosh(a)), a * jax.nn.sigmoid(a), ~(a <= 0), jax.scipy.special.i1(a)])
case("composites of two", "S34 S34 D", lambda a, b, t: [jnp.exp(a) - jnp.exp(b), (a + 1) * (b + 1) - 1, a * jnp.cos(b), a / (1 + b * b), jnp.where(a >= b, a, b), jnp.where(abs(b) > t, a, 0)])
case("masks that hold at zero", "S34 D34", lambda a, d: [jnp.where(a == 0, 0, d), jnp.where(a >= 0, a, d)])
case("comparisons", "S34", lambda a: [a > 0, a != 0, a < -0.7, abs(a) >= 1, a == 1, jnp.isnan(a), jnp.isinf(a), jnp.nan_to_num(a)])
case("casts", "S34", lambda a: [a.astype(t) for t in (int, bool, jnp.bfloat16, jnp.complex64)])
case("integers", "S34 S34", lambda a, b: [a * b, a - b, a // 2, a % 3, a / 2, a & b, a | b, a ^ b, a & 6, a << 1, a**2], dtype=np.int32)
case("booleans", "S34 S34 M34", lambda a, b, m: [a & b, a | b, a ^ b, a & m, a + b, a * b, a.astype(int), a @ b.T], dtype=bool)
case("complex", "S34 S34", lambda a, b: [a.real, a.imag, a.conj(), abs(a), a * b, a * 2j, lax.complex(a.real, b.imag), a.conj().T @ b], dtype=np.complex64)
case("scaling", "S34 D31 D4 D34 D", lambda a, r, c, d, s: [r * a * c, a * d, a / d, s * a, a / r])
case("scaling that broadcasts", "S14 D34 S4 D234", lambda a, d, v, e: [a * d, v * e, a / d])
case("sums", "S34 S34", lambda a, b: [a + b, a - b, a + a, a - a, a + b + a + b, a + jnp.zeros((3, 4)), jnp.zeros_like(a) - a])
case("sums that broadcast", "S34 S14 S31", lambda a, r, c: [a + r, c - r, jnp.maximum(a, c)])
case("products", "S34 S34 S14 S31", lambda a, b, r, c: [a * b, a * r, c * a, c * r, (a + b) * a])
case("pairs", "S34 S34", lambda a, b: [jnp.maximum(a, b), jnp.minimum(a, b), a != b, a > b, jnp.arctan2(a, abs(b))])
case("dense masks", "S34 S34 M34 M4", lambda a, b, m, n: [jnp.where(m, a, 0), jnp.where(m, 0, a), jnp.where(n, a, b), a * m])
case("sparse masks", "S34 S34 D34", lambda a, b, d: [jnp.where(a > 0, a, 0), jnp.where(a > 0, d, 0), jnp.where(a > 0, 7.0, b), jnp.where(a > 0, b, a), jnp.where(a > 0, 0, b)])
case("normalised degrees", "S44", lambda a: (d := lax.rsqrt(1 + abs(a).sum(1)))[:, None] * a * d)

case("sum", "S34", lambda a: [a.sum(), a.sum(0), a.sum(1), a.mean(), a.mean(1), a.sum(0, keepdims=True)], sparse=False)
case("extremes", "S34", lambda a: [a.max(), a.min(0), a.max(1), (-abs(a)).max(0), abs(a).min(1)], sparse=False)
case("extremes of full rows", "S22 S22 S22", lambda a, b, c: [(-abs(a) - abs(b) - abs(c)).max(1), (abs(a) + abs(b) + abs(c)).min(0)], sparse=False)
case("integer extremes", "S34", lambda a: [a.max(0), a.min(), a.sum(1), a.mean()], sparse=False, dtype=np.int8)
case("truth", "S32", lambda a: [a.any(), a.any(1), a.all(1), a.all(), jnp.count_nonzero(a, axis=0), (a > 0).max(1), jnp.logical_xor.reduce(a != 0)], sparse=False)
case("tensor reductions", "S342", lambda a: [a.sum(2), a.sum((0, 2)), a.max(2), a.min((0, 1)), a.any(0), a.mean(1)], sparse=None)
case("norms", "S34", lambda a: [jnp.linalg.norm(a), jnp.linalg.norm(a, 1), jnp.linalg.norm(a, axis=1), jnp.vdot(a, a)], sparse=False)
case("places of extremes", "S45 S232", lambda a, t: [a.argmax(), a.argmax(0), a.argmin(1), (-abs(a)).argmax(1), abs(a).argmin(0), (a > 0).argmin(1), t.argmax(1)], sparse=False)
case("variance", "S44", lambda a: [a.var(), a.var(0), a.var(1, ddof=1, keepdims=True), jax.vmap(jnp.var)(a), (a * 1j).var(0)], sparse=False)
case("reductions of dense steps", "S34 S34", lambda a, b: [jnp.allclose(a, b), jnp.allclose(a, a), jnp.isfinite(a).all(), (a == 0).sum(1), (a == 0).all(0), (a >= 0).any(1), jnp.exp(a).mean(0), jnp.exp(a).max(1), (a + 1).min(0), jnp.array_equal(a, b)], sparse=False)

case("transposes", "S234", lambda a: [a.T, a.mT, a.transpose(1, 0, 2), jnp.moveaxis(a, 0, 2), jnp.flip(a), a[:, ::-1]])
case("reshapes", "S234", lambda a: [a.reshape(6, 4), a.reshape(4, 6), a.ravel(), a.reshape(2, 1, 12, 1), a.reshape(8, 3, order="F"), a[:1].squeeze(0), a[:, None]])
case("broadcasts", "S31", lambda a: [jnp.broadcast_to(a, (3, 4)), jnp.broadcast_to(a, (2, 3, 1)), jnp.tile(a, (2, 3)), jnp.repeat(a, 2, axis=0)])
case("slices", "S45", lambda a: [a[1:3], a[:, 1::2], a[::-2, 1:], a[2], a[:, -1], a[2:2], *jnp.split(a, [1, 4], axis=1), *jnp.unstack(a[:2])])
case("dynamic slices", "S45 I", lambda a, i: [a[i], a[:, i], lax.dynamic_slice(a, (i, i + 3), (2, 3)), lax.dynamic_slice_in_dim(a, i, 2)])
case("rows and columns", "S45 I3 I22", lambda a, i, j: [a[i], a[:, i], a[j], a[np.array([3, -1, 0])], a[i, 1:3], jnp.take(a, i, axis=1), a.at[i + 3].get(mode="fill", fill_value=0), a[np.array([True, False, True, True])]])
case("windows", "S45 I3", lambda a, i: jax.vmap(lambda k: lax.dynamic_slice(a, (k, k + 1), (2, 2)))(i))
case("elements", "S45 I4 I42", lambda a, i, j: [a[1, 2], a[i, i[::-1]], a[i[:, None], i], a.at[i + 3, i].get(mode="fill", fill_value=9), jnp.take_along_axis(a, j, 1)], sparse=False)
case("batched rows", "S243 I2", jax.vmap(lambda a, i: a[i]))
case("diagonals", "S45", lambda a: [jnp.diagonal(a), jnp.diag(a, 1), a.diagonal(-2), jnp.trace(a), a.trace(1), jnp.einsum("ii", a[:, :4])], sparse=None)
case("triangles", "S45", lambda a: [jnp.triu(a), jnp.tril(a), jnp.triu(a, 1), jnp.tril(a, -2)])
case("diagonal matrix", "S4", lambda v: [jnp.diag(v), jnp.diag(v, -1)])
case("concatenation", "S23 S23 D23", lambda a, b, d: [jnp.concatenate([a, b]), jnp.hstack([a, d, b]), jnp.block([[a, jnp.zeros((2, 3))], [b, a]]), jnp.roll(a, 1, 1)])
case("stacks", "S23 S23 D23", lambda a, b, d: [jnp.stack([a, a]), jnp.stack([a, b], 1), jnp.stack([a, d, jnp.zeros((2, 3))], -1)])
case("padding", "S34", lambda a: [jnp.pad(a, 1), jnp.pad(a, ((0, 2), (1, 0))), lax.pad(a, 0.0, [(-1, 1, 1), (2, -2, 2)])])
case("updates", "S44 I3 D3", lambda a, i, d: [a.at[i, i[::-1]].add(d), a.at[1, 2].set(5.0), a.at[jnp.diag_indices(4)].add(2.0), a.at[i, 0].set(2.0), a.at[i + 2, i].subtract(d), a.at[1].set(0), a.at[:, i].set(0.0), a.at[1:3, 1:].set(d), a.at[i].add(d[:, None])])
case("block updates", "S45 S22 D22 I", lambda a, b, d, i: [lax.dynamic_update_slice(a, b, (i, 1)), lax.dynamic_update_slice(a, d, (3, i)), a.at[1:3, :2].add(b), a.at[:2, 3:].set(b)])
case("scaled rows", "S45 I3 D5 D3 D22", lambda a, i, r, d, e: [a.at[0].multiply(2.0), a.at[1].multiply(r), a.at[i].multiply(3.0), a.at[:, np.array([4, 0, 2])].multiply(d, unique_indices=True), a.at[1:3, 2:4].multiply(e), a.at[i, i].multiply(0.5)])
case("zeros written to", "S34", lambda a: [jnp.zeros((2, 3, 4)).at[1].set(a), jnp.zeros((5, 5)).at[1:4, :4].add(a), jax.ops.segment_sum(a, np.array([1, 0, 1]), 2)])
case("dense arrays added to", "S34 I3 D34", lambda a, i, d: [jax.ops.segment_sum(a, i, 2), jnp.asarray(d).at[i].subtract(a)], sparse=False)

case("half precision", "S34 S34 D4", lambda a, b, x: [a + b, a * x, abs(a), a.sum(0), a.max(1), a @ x, a @ b.T, (a + 1).sum(), a.argmax(1)], sparse=None, dtype=jnp.bfloat16)
case("long rows", "L D2", lambda a, y: [a.sum(1), a.mean(), (a * y[:, None]).sum(1), a @ jnp.ones(a.shape[1], a.dtype)], sparse=False, dtype=jnp.bfloat16)

case("matvec", "S34 D4 D3", lambda a, x, y: [a @ x, y @ a, a.T @ y, x @ a.T], sparse=False)
case("matmul", "S34 D42 D23 D524", lambda a, x, y, z: [a @ x, y @ a, z @ a.T], sparse=False)
case("vectors", "S4 D4 D34 S4", lambda v, x, m, w: [v @ x, m @ v, v @ w], sparse=False)
case("batched matmul", "S234 D242 D4 D24", lambda a, x, v, w: [a @ x, a @ v, jnp.einsum("bij,bj->bi", a, w), jnp.einsum("bij,bj->i", a, w), jnp.einsum("bij,bjk->ik", a, x)], sparse=None)
case("einsum", "S342 D42 D3 D342", lambda a, m, v, d: [jnp.einsum("ijk,jk->i", a, m), jnp.einsum("ijk,i->kj", a, v), jnp.einsum("ijk,ijk->i", d, a), jnp.einsum("ijk,ijk", a, d), jnp.tensordot(m, a, ([1], [2]))], sparse=None)
case("outer products", "S3 D4 S4 S23", lambda v, x, w, a: [jnp.outer(v, x), jnp.einsum("i,j", x, v), jnp.einsum("i,j", v, w), jnp.kron(a, a)])
case("sparse matmul", "S34 S43 S4", lambda a, b, v: [a @ b, a.T @ a, a @ v, v @ b])
case("batched sparse matmul", "S234 S242 S42", lambda a, b, c: [a @ b, a @ c])
case("integer matmul", "S34 D42", lambda a, x: [a @ x, jnp.matmul(a, x, preferred_element_type=jnp.int32), a @ (x / 2)], sparse=False, dtype=np.int8)
case("inner vmap", "S234 D24", lambda a, x: [jax.vmap(jnp.matmul)(a, x), jax.vmap(lambda m: abs(m).sum(0), 1)(a)], sparse=None)

case("no rows", "S04 D4 D0", lambda a, x, y: [a @ x, y @ a, a.sum(0), a.max(1), a.any(), a.all(0), abs(a), a + a.T.T, a.T @ a, a.reshape(2, 0), jnp.pad(a, 1)], sparse=None)
case("no entries", "E34 S34 D4 I2", lambda e, a, x, i: [e @ x, e.T @ a, e + a, e * a, a * e, e * x, jnp.sin(e), e.max(1), e.sum(0), e[i], e[i, i], e[1:], jnp.vstack([e, a]), e.ravel()], sparse=None)
# fmt: on


def operands(tools, rng, words, dtype):
    """The operands of a case and their dense twins."""
    for kind, *digits in words:
        shape = tuple(map(int, digits))
        if kind == "L":
            ones = np.ones((2, 2048), dtype)
            yield BCOO.from_dense(ones), ones
        elif kind in "SE":
            n_batch = int(rng.choice(len(shape) + 1, p=_mostly_zero(len(shape) + 1)))
            left = len(shape) - n_batch + 1
            layout = {
                "n_batch": n_batch,
                "n_dense": int(rng.choice(left, p=_mostly_zero(left))),
            }
            nse = 0 if kind == "E" else None
            yield tools.pair(rng, shape, dtype=dtype, nse=nse, **layout)
        else:
            options = {"M": [True, False], "I": [0, 1, 2], "D": [-2, -1, 1, 2, 4]}[kind]
            array = np.asarray(rng.choice(options, shape))
            array = array.astype({"M": bool, "I": np.int32, "D": dtype}[kind])
            yield array, array


def _mostly_zero(n):
    weights = 0.3 ** np.arange(n)
    return weights / weights.sum()


def draw(tools, name, kind, seed):
    words, _, _, dtype = CASES[name]
    rng = np.random.default_rng([zlib.crc32(f"{name} {kind}".encode()), seed])
    return zip(*operands(tools, rng, words, dtype))


RUNS = zip(CASES, itertools.cycle(["traced", "planned"]))
if MORE_SEEDS:
    RUNS = itertools.product(CASES, ["planned", "traced", "known"])


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(1 + MORE_SEEDS))
@pytest.mark.parametrize(("name", "kind"), list(RUNS))
def test_matches_dense(name, kind, seed, tools, request):
    if seed % 2:
        request.getfixturevalue("large_kernels")
    _, fn, sparse, _ = CASES[name]
    args, dense = draw(tools, name, kind, seed)
    results = jax.tree.leaves(
        tools.evaluate(fn, kind, *args), is_leaf=lambda x: isinstance(x, BCOO)
    )
    for i, (got, want) in enumerate(
        zip(results, jax.tree.leaves(jax.jit(fn)(*dense)), strict=True)
    ):
        assert (got.shape, got.dtype) == (want.shape, want.dtype), i
        assert sparse is None or isinstance(got, BCOO) == sparse, i
        got, want = (np.asarray(x).astype(complex) for x in (tools.densify(got), want))
        assert_near(got, want, rtol=1e-5, of_largest=1e-6, err_msg=f"result {i}")


# At a stored zero these have no derivative, and dense arrays have many more zeros.
SINGULAR = {"roots", "pairs", "norms"}
QUICK = ["powers", "scaling", "extremes"]
REAL = [name for name, (*_, dtype) in CASES.items() if dtype == np.float32]


@pytest.mark.parametrize("seed", range(1 + MORE_SEEDS // 3))
@pytest.mark.parametrize("kind", ["planned", "traced"])
@pytest.mark.parametrize("name", sorted(set(REAL) - SINGULAR) if MORE_SEEDS else QUICK)
def test_gradient_matches_dense(name, kind, seed, tools):
    """The gradient of a stored value is the dense gradient at its position."""
    fn = CASES[name][1]
    args, dense = draw(tools, name, kind, seed)
    if kind == "planned":
        args = [x.plan() if isinstance(x, BCOO) else x for x in args]

    def loss(*args):
        outs = [x for x in jax.tree.leaves(fn(*args)) if x.dtype == np.float32]
        weights = lambda x: np.cos(np.arange(x.size, dtype=np.float32)).reshape(x.shape)
        return sum(((x * weights(x)).sum() for x in outs), 0.0)

    grad = lambda f: jax.jit(jax.grad(f, tuple(range(len(args))), allow_int=True))
    with quax.strict():
        grads = grad(quax.quaxify(loss))(*args)
    for arg, got, want in zip(args, grads, grad(loss)(*dense)):
        if isinstance(arg, BCOO):
            got, want = got.data, _at_entries(np.asarray(want), arg)
        if want.dtype == np.float32:
            assert_near(got, want, rtol=1e-4, of_largest=1e-4)


def _at_entries(dense, a):
    indices, values = np.asarray(a.indices), np.zeros(a.data.shape, dense.dtype)
    for entry in np.ndindex(indices.shape[:-1]):
        if all(0 <= i < n for i, n in zip(indices[entry], a.shape[a.n_batch :])):
            values[entry] = dense[(*entry[:-1], *indices[entry])]
    return values


@pytest.mark.sweep
def test_hooks_pass_the_core_checks(prepare):
    a = BCOO(([0.5, -1.0, 2.5, 1.5], [[2, 0], [0, 1], [0, 1], [2, 2]]), shape=(3, 3))
    quax.testing.check_value(prepare(a), None if MORE_SEEDS else [])
