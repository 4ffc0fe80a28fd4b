"""quax-sparse beside scipy and JAX's own BCOO, in float32.

    python integration/benchmarks/bench_sparse.py [--scale 10] [--chart FILE.svg]

Every contender's answer is checked against scipy's before it is timed.
"""

import argparse
import functools
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import scipy.io
import scipy.sparse
import scipy.sparse.linalg
from jax.experimental import sparse as jax_sparse
from timing import race, report

import quax
import quax.numpy as qnp
from quax_sparse import BCOO, diags, eye, read_matrix_market

MATVEC_TARGETS = {"laplacian": 0.45, "uniform": 0.8, "power-law": 0.8}
MOST_TERMS = 70_000_000


def laplacian(scale, rng):
    """Five points on a grid of 250,000."""
    n = round(500 * scale**0.5)
    line = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(n, n))
    return scipy.sparse.kronsum(line, line, format="csr").astype(np.float32)


def uniform(scale, rng):
    """100,000 rows of 16 entries in random columns."""
    n = round(100_000 * scale)
    return _random_columns(np.repeat(np.arange(n), 16), n, rng)


def power_law(scale, rng):
    """1,500,000 entries in 100,000 rows; the k-th longest goes as k^-0.8."""
    n = round(100_000 * scale)
    weights = rng.permutation(np.arange(1.0, n + 1) ** -0.8)
    lengths = rng.multinomial(15 * n, weights / weights.sum())
    return _random_columns(np.repeat(np.arange(n), lengths), n, rng)


def _random_columns(rows, n, rng):
    cols = rng.integers(n, size=len(rows), dtype=np.int32)
    values = rng.standard_normal(len(rows), np.float32)
    return scipy.sparse.csr_array((values, (rows.astype(np.int32), cols)), shape=(n, n))


MATRICES = {"laplacian": laplacian, "uniform": uniform, "power-law": power_law}


def compiled(fn, *args):
    """A call of `fn` under `jit` and `quaxify`, and the bytes of its temporaries."""
    with quax.strict():
        jitted = jax.jit(quax.quaxify(fn))
        executable = jitted.lower(*args).compile()
    return lambda: executable(*args), executable.memory_analysis().temp_size_in_bytes


def compare(contenders, rounds):
    """Each contender's time over the first's, whose answer is the standard."""
    (standard, reference), *others = contenders.items()
    expected = reference()
    for name, fn in others:
        got = fn()
        got = got.to_scipy() if isinstance(got, BCOO) else np.asarray(got)
        if scipy.sparse.issparse(got) and got.nnz != expected.nnz:
            # scipy drops the entries that cancel to exactly zero.
            assert np.count_nonzero(got.data) == expected.nnz, f"{name}: wrong entries"
        error = abs(got - expected).max() / abs(expected).max()
        assert error < 1e-3, f"{name} differs from {standard} by {error}"
    times = race(contenders, rounds=rounds)
    return {name: t / times[standard] for name, t in times.items()}, times[standard]


def milliseconds(who, seconds):
    return f"{who} {seconds * 1e3:.3g} ms"


def bench_plan(name, matrix, rng, rounds):
    x = rng.standard_normal(matrix.shape[1], np.float32)
    a, order = BCOO.from_scipy(matrix), rng.permutation(matrix.nnz)
    shuffled = BCOO((a.data[order], a.indices[order]), shape=a.shape)
    plans = {"sorted": a.plan, "shuffled": shuffled.plan}
    times = race({"scipy": lambda: matrix @ x, **plans}, rounds=min(rounds, 3))
    for kind in plans:
        ratio, note = times[kind] / times["scipy"], milliseconds("takes", times[kind])
        report(f"plan() of {kind} entries / scipy matvec", ratio, 200, note)


def bench_matvec(name, matrix, rng, rounds):
    x = rng.standard_normal(matrix.shape[1], np.float32)
    a, theirs, on_device = BCOO.from_scipy(matrix), _jax_bcoo(matrix), jnp.asarray(x)
    start = time.perf_counter()
    planned, temporaries = compiled(jnp.matmul, a.plan(), on_device)
    setup = time.perf_counter() - start
    matmul = jax.jit(lambda a, x: a @ x)
    contenders = {
        "scipy": lambda: matrix @ x,
        "planned": planned,
        "unplanned": compiled(jnp.matmul, a, on_device)[0],
        "JAX's BCOO": lambda: matmul(theirs, on_device),
    }
    ratios, seconds = compare(contenders, rounds)
    note = f"{milliseconds('scipy', seconds)}; planned and compiled in {setup:.1f} s"
    report("planned matvec / scipy", ratios["planned"], MATVEC_TARGETS[name], note)
    report(
        "unplanned matvec / JAX's BCOO", ratios["unplanned"] / ratios["JAX's BCOO"], 0.8
    )
    report("planned matvec: temporaries / values", temporaries / matrix.data.nbytes)
    report("JAX's BCOO matvec / scipy", ratios["JAX's BCOO"])
    return ratios


def bench_transpose(name, matrix, rng, rounds):
    y = rng.standard_normal(matrix.shape[0], np.float32)
    a, on_device, transposed = BCOO.from_scipy(matrix).plan(), jnp.asarray(y), matrix.T
    backward = jax.jit(
        lambda a, y: jax.vjp(lambda x: quax.quaxify(jnp.matmul)(a, x), y)[1](y)[0]
    )
    planned, temporaries = compiled(lambda a, y: a.T @ y, a, on_device)
    contenders = {
        "scipy": lambda: transposed @ y,
        "planned A.T @ x": planned,
        "backward pass to x": lambda: backward(a, on_device),
        "A.T.plan() @ x": compiled(jnp.matmul, a.T.plan(), on_device)[0],
    }
    ratios, seconds = compare(contenders, rounds)
    for label in list(contenders)[1:]:
        report(f"{label} / scipy", ratios[label], 1.0, milliseconds("scipy", seconds))
    report("planned A.T @ x: temporaries / values", temporaries / matrix.data.nbytes)

    gradient = jax.jit(jax.grad(quax.quaxify(lambda a, y: y @ (a @ y))))
    rows, cols = np.asarray(a.indices).T
    assert np.allclose(gradient(a, on_device).data, y[rows] * y[cols])
    # A large result is fresh memory on every call, unless it can take an older one's.
    last = [gradient(a, on_device)]
    over = jax.jit(lambda _, *args: gradient(*args), donate_argnums=0, keep_unused=True)

    def donated():
        last[0] = over(last[0], a, on_device)
        return last[0]

    negate = jax.jit(lambda a: jax.tree.map(jnp.negative, a))
    contenders = {
        "scipy": lambda: transposed @ y,
        "backward pass to the values": lambda: gradient(a, on_device),
        "the same, into a donated buffer": donated,
        "plain JAX negating as many values": lambda: negate(a),
    }
    times = race(contenders, rounds=rounds)
    for label, target in zip(list(contenders)[1:], (1.0, 1.0, None)):
        report(f"{label} / scipy", times[label] / times["scipy"], target)


def bench_columns(name, matrix, rng, rounds):
    x = jnp.asarray(rng.standard_normal((matrix.shape[1], 64), np.float32))
    a, theirs, matmul = (
        BCOO.from_scipy(matrix),
        _jax_bcoo(matrix),
        jax.jit(lambda a, x: a @ x),
    )
    ours = {
        "planned": compiled(jnp.matmul, a.plan(), x),
        "unplanned": compiled(jnp.matmul, a, x),
    }
    on_host = np.asarray(x)
    contenders = {"scipy": lambda: matrix @ on_host}
    contenders |= {kind: call for kind, (call, _) in ours.items()}
    # JAX's own holds a term for every entry and column, which outgrows most machines.
    if fits := matrix.nnz * x[0].nbytes < 2**30:
        contenders["jax"] = lambda: matmul(theirs, x)
    ratios, seconds = compare(contenders, min(rounds, 9))
    for kind, (_, temporaries) in ours.items():
        if fits:
            report(
                f"64 columns, {kind} / JAX's BCOO", ratios[kind] / ratios["jax"], 0.25
            )
        note = milliseconds("scipy", seconds)
        report(f"64 columns, {kind} / scipy", ratios[kind], None, note)
        report(
            f"64 columns, {kind}: temporaries / dense operand",
            temporaries / x.nbytes,
            2,
        )


def bench_cg(name, matrix, rng, rounds):
    if name != "laplacian":  # The others are not positive definite.
        return
    b = rng.standard_normal(matrix.shape[0], np.float32)
    cg = lambda a, b: jax.scipy.sparse.linalg.cg(a, b, tol=0.0, maxiter=100)[0]
    contenders = {
        "scipy": lambda: scipy.sparse.linalg.cg(matrix, b, rtol=0.0, maxiter=100)[0],
        "planned": compiled(cg, BCOO.from_scipy(matrix).plan(), jnp.asarray(b))[0],
    }
    ratios, seconds = compare(contenders, min(rounds, 3))
    note = milliseconds("scipy", seconds)
    report("100 CG iterations, planned / scipy", ratios["planned"], 0.6, note)


def bench_sum(name, matrix, rng, rounds):
    other = matrix[:, np.roll(np.arange(matrix.shape[1]), 1)].sorted_indices()
    _bench_pair("A + B", lambda a, b: a + b, matrix, other, rounds)


def bench_product(name, matrix, rng, rounds):
    terms = int(np.diff(matrix.indptr)[matrix.indices].sum(dtype=np.int64))
    left = matrix
    if terms > MOST_TERMS:  # The dense limit would refuse the whole product.
        left = matrix[: matrix.shape[0] * MOST_TERMS // terms]
        print(f"  A @ B has {terms:,} terms, so A is cut to {left.shape[0]:,} rows")
    _bench_pair("A @ B", lambda a, b: a @ b, left, matrix, min(rounds, 2))


def _bench_pair(label, fn, left, right, rounds):
    a, b = BCOO.from_scipy(left).plan(), BCOO.from_scipy(right).plan()
    start = time.perf_counter()
    call, temporaries = compiled(fn, a, b)
    setup = time.perf_counter() - start
    ratios, seconds = compare(
        {"scipy": lambda: fn(left, right), "planned": call}, rounds
    )
    note = f"{milliseconds('scipy', seconds)}; planned and compiled in {setup:.1f} s"
    report(f"planned {label} / scipy", ratios["planned"], 1.0, note)
    result = call().data.nbytes
    report(f"planned {label}: temporaries / the result's values", temporaries / result)


def bench_minibatch(name, matrix, rng, rounds):
    """The gradient of least squares on 256 rows, with respect to the weights."""
    a, w = BCOO.from_scipy(matrix).plan(), np.ones(matrix.shape[1], np.float32)
    w[::2], rows = -1, rng.integers(matrix.shape[0], size=256, dtype=np.int32)
    nse = 2 * matrix[rows].nnz

    def theirs():
        batch = matrix[rows]
        return batch.T @ (batch @ w - 1)

    loss = lambda w, a, rows: ((a.take_rows(rows, nse=nse) @ w - 1) ** 2).sum() / 2
    gradient, args = jax.jit(jax.grad(loss)), (jnp.asarray(w), a, jnp.asarray(rows))
    contenders = {"scipy": theirs, "ours": lambda: gradient(*args)}
    ratios, seconds = compare(contenders, rounds)
    note = milliseconds("scipy", seconds)
    report("gradient on 256 rows / scipy", ratios["ours"], 3, note)


def bench_gcn(rounds):
    """A step of training two graph convolutions, on 100,000 nodes with 16 features."""
    rng = np.random.default_rng(0)
    graph = BCOO.from_scipy(abs(uniform(1, rng))).plan()
    n = graph.shape[0]
    features, labels = rng.standard_normal((2, n, 16), np.float32)
    weights = list(rng.standard_normal((2, 16, 16), np.float32) / 4)

    def training_step(identity, diagonal):
        @quax.quaxify
        def loss(weights, graph, h, labels):
            loops = graph + identity(n)
            scale = diagonal(loops.sum(axis=1) ** -0.5)
            a = scale @ loops @ scale
            out = a @ (jax.nn.relu(a @ (h @ weights[0])) @ weights[1])
            return jnp.mean((out - labels) ** 2)

        @jax.jit
        def step(weights, *data):
            return jnp.stack(weights) - 0.1 * jnp.stack(jax.grad(loss)(weights, *data))

        args = jax.device_put((weights, graph, features, labels))
        return lambda: step(*args)

    contenders = {
        "ours": training_step(eye, diags),
        "jnp": training_step(jnp.eye, jnp.diag),
    }
    ratios, seconds = compare(contenders, rounds)
    note = milliseconds("eye and diags", seconds)
    report("with jnp.eye and jnp.diag / with ours", ratios["jnp"], 1.1, note)


def bench_hamiltonian(rounds):
    """A Heisenberg chain of twelve spins, term by term and without `jit`."""
    spins = np.complex64([[[0, 1], [1, 0]], [[0, -1j], [1j, 0]], [[1, 0], [0, -1]]])

    def build(convert, kron):
        identity = convert(np.eye(2, dtype=np.complex64))
        terms = [
            functools.reduce(kron, [identity] * i + [s, s] + [identity] * (10 - i))
            for s in map(convert, spins)
            for i in range(11)
        ]
        return functools.reduce(lambda x, y: x + y, terms)

    csr_kron = functools.partial(scipy.sparse.kron, format="csr")
    contenders = {
        "scipy": lambda: build(scipy.sparse.csr_array, csr_kron),
        "planned": lambda: build(lambda x: BCOO.from_dense(x).plan(), qnp.kron),
        "unplanned": lambda: build(BCOO.from_dense, qnp.kron),
    }
    # People build a matrix once, so the first call counts, with all that it compiles.
    standard = race({"scipy": contenders["scipy"]}, rounds=min(rounds, 5))["scipy"]
    for kind in ("planned", "unplanned"):
        jax.clear_caches()
        start = time.perf_counter()
        got = jax.block_until_ready(contenders[kind]())
        ratio = (time.perf_counter() - start) / standard
        assert abs(got.to_scipy() - contenders["scipy"]()).max() == 0
        note = milliseconds("scipy", standard)
        report(f"twelve spins, {kind}, first call / scipy", ratio, 20, note)


PEAK = """
import sys, jax, scipy.io, quax_sparse
def peak():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if "VmHWM" in line)
jax.numpy.zeros(1)
before = peak()
jax.block_until_ready({}(sys.argv[1]))
print(peak() - before)
"""


def bench_read(rounds):
    """Five million entries in no order, with 16 digits each."""
    rng, n = np.random.default_rng(0), 500_000
    coords = rng.integers(n, size=(2, 10 * n), dtype=np.int32)
    matrix = scipy.sparse.coo_array((rng.standard_normal(10 * n), coords), (n, n))
    with tempfile.TemporaryDirectory() as folder:
        scipy.io.mmwrite(path := Path(folder, "a.mtx"), matrix)
        contenders = {
            "scipy": lambda: scipy.io.mmread(path, spmatrix=False),
            "ours": lambda: read_matrix_market(path),
        }
        assert abs(contenders["ours"]().to_scipy() - matrix).max() < 1e-6
        times = race(contenders, rounds=min(rounds, 3))
        note = milliseconds("scipy", times["scipy"])
        report("reading / scipy", times["ours"] / times["scipy"], None, note)
        if sys.platform == "linux":
            theirs, ours = (
                int(
                    subprocess.check_output(
                        [sys.executable, "-Wignore", "-c", PEAK.format(f), path]
                    )
                )
                for f in ("scipy.io.mmread", "quax_sparse.read_matrix_market")
            )
            note = f"scipy {theirs / 1024:.0f} MiB"
            report("reading: peak memory / scipy", ours / theirs, 2, note)


def _jax_bcoo(matrix):
    return jax_sparse.BCOO.from_scipy_sparse(matrix)


BENCHMARKS = {
    "plan": bench_plan,
    "matvec": bench_matvec,
    "transpose": bench_transpose,
    "columns": bench_columns,
    "cg": bench_cg,
    "sum": bench_sum,
    "product": bench_product,
    "minibatch": bench_minibatch,
}
OWN_INPUT = {"gcn": bench_gcn, "hamiltonian": bench_hamiltonian, "read": bench_read}


def draw(path, matvecs):
    """A bar for each contender's matvec on each matrix."""
    import matplotlib
    from matplotlib.figure import Figure

    colours = {
        "planned": "#0b5cad",
        "scipy": "#555555",
        "unplanned": "#7fb2e5",
        "JAX's BCOO": "#bbbbbb",
    }
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes, places = figure.subplots(), np.arange(len(matvecs))
    for i, (label, colour) in enumerate(colours.items()):
        lengths = [ratios[label] for ratios in matvecs.values()]
        bars = axes.barh(
            places + 0.2 * (i - 1.5), lengths, 0.18, label=label, color=colour
        )
        axes.bar_label(bars, fmt="%.2f", padding=3, fontsize=8)
    axes.set_yticks(places, list(matvecs))
    axes.invert_yaxis()
    axes.set_xlabel("time of one matvec ÷ scipy's (lower is better)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "quax"}):
        figure.savefig(path, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--scale", type=float, default=1, help="multiplies the sizes")
    parser.add_argument("--matrices", nargs="+", choices=MATRICES, default=[*MATRICES])
    kinds = [*BENCHMARKS, *OWN_INPUT]
    parser.add_argument("--only", nargs="+", choices=kinds, default=kinds)
    parser.add_argument(
        "--rounds", type=int, default=15, help="turns for each contender"
    )
    parser.add_argument("--chart", metavar="FILE.svg", help="draw the matvec times")
    args = parser.parse_args()
    if args.chart and "matvec" not in args.only:
        parser.error("--chart draws the matvec benchmark, so --only must include it")

    print(
        f"jax {jax.__version__} on {jax.default_backend()}, scipy {scipy.__version__}"
    )
    matvecs, on_each = {}, [kind for kind in args.only if kind in BENCHMARKS]
    for name in args.matrices if on_each else ():
        rng = np.random.default_rng(0)
        matrix = MATRICES[name](args.scale, rng)
        print(f"{name}: {matrix.shape[0]:,} rows, {matrix.nnz:,} entries")
        for kind in on_each:
            ratios = BENCHMARKS[kind](name, matrix, rng, args.rounds)
            if kind == "matvec":
                matvecs[name] = ratios
    for kind in filter(OWN_INPUT.get, args.only):
        print(f"{kind}:")
        OWN_INPUT[kind](args.rounds)
    if args.chart:
        draw(args.chart, matvecs)


if __name__ == "__main__":
    main()
