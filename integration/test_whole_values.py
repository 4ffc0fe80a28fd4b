"""Each package's type stays whole: closed over, exported, copied, and in long loops."""

import functools
import gc
import subprocess
import sys
import weakref

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pint
import pytest
from jax import export, lax
from sample_types import assert_close, normal
from whole_programs import PROGRAMS

import quax
import quax_lora
import quax_units
from quax._dispatch.trace import QuaxTrace
from quax._subprograms.specs import OperandSpec
from quax.examples.interval import Interval
from quax_lora import LoraArray
from quax_sparse import BCOO
from quax_units import Quantity as Q

M, KEY = normal(0, 3, 3), jax.random.key(0)
UNITS = ["m", "m/s", "kg"]
VALUES = {
    "listed": BCOO.from_dense(jnp.triu(M)),
    "planned": BCOO.from_dense(jnp.triu(M)).plan(),
    "lora": LoraArray(M, normal(1, 3, 2), normal(2, 2, 3), scale=0.5),
}


@pytest.mark.parametrize("kind", VALUES)
@pytest.mark.parametrize("name", PROGRAMS)
def test_closed_over(name, kind):
    fn, value = PROGRAMS[name], VALUES[kind]
    out = jax.jit(quax.quaxify(functools.partial(fn, value)))()
    assert_close(quax.materialise(out), fn(quax.materialise(value)), 1e-4)


@pytest.mark.parametrize("name", PROGRAMS)
def test_closed_over_quantity(name):
    fn, value = PROGRAMS[name], Q(M, "km")
    out = quax.quaxify(functools.partial(fn, value))()
    as_argument = quax.quaxify(fn)(value)
    assert jax.tree.structure(out) == jax.tree.structure(as_argument)
    assert_close(out, fn(M), 1e-4)  # The numbers are those of a program in kilometres.


def test_the_packages_functions_see_leaves():
    base, x = {"kernel": M, "sparse": VALUES["planned"]}, normal(3, 3)
    model = quax_lora.loraify(base, rank=2, key=KEY, targets=["kernel"])
    trainable, frozen = quax_lora.partition(model)

    def loss(trainable):
        model = quax_lora.with_dropout(quax_lora.combine(trainable, frozen), KEY)
        return jnp.sum(jnp.sin(model["sparse"] @ (x @ model["kernel"])))

    def train():
        optimiser, adapter = optax.sgd(0.1), quax_lora.partition(model)[0]
        steps, _ = optimiser.update(jax.grad(loss)(adapter), optimiser.init(adapter))
        stepped = quax_lora.combine(optax.apply_updates(adapter, steps), frozen)
        return quax_lora.merge(stepped)["kernel"], Q(frozen["sparse"], "km").m_as("m")

    gradient = jax.grad(loss)(trainable)["kernel"]
    merged, metres = quax.quaxify(train)()
    assert_close(
        merged, M - 0.1 * model["kernel"].scale * model["kernel"].a @ gradient.b
    )
    assert_close(metres.todense(), 1000 * jnp.triu(M))


def test_training_loop_frees_each_adapter():
    model = quax_lora.loraify({"kernel": M}, rank=2, key=KEY)
    adapter, frozen = quax_lora.partition(model)
    adapter = jax.tree.map(lambda x: x + 1, adapter)
    gone = weakref.ref(adapter["kernel"].a)
    jnp.ones(3) @ quax_lora.combine(adapter, frozen)["kernel"]
    del adapter
    gc.collect()
    assert gone() is None


def exported(fn, *args):
    """`fn` for any length of its last argument, stored and loaded again."""
    rows = lambda x: jax.ShapeDtypeStruct(export.symbolic_shape("b, 3"), x.dtype)
    made = export.export(jax.jit(fn))(*args[:-1], jax.tree.map(rows, args[-1]))
    return export.deserialize(made.serialize()).call(*args)


@pytest.mark.parametrize("kind", VALUES)
def test_export(kind):
    fn, w, x = lambda w, x: (jnp.tanh(x @ w), w), VALUES[kind], normal(4, 5, 3)
    out, same = exported(quax.quaxify(fn), w, x)
    assert_close(out, jnp.tanh(x @ quax.materialise(w)), 1e-4)
    assert jax.tree.structure(same) == jax.tree.structure(w)


@pytest.mark.parametrize("units", ["km", UNITS], ids=["one", "several"])
def test_export_of_quantities(units):
    x, fn = normal(4, 5, 3), lambda s, x: (x * s).mean(0) + jnp.zeros_like(x)
    wanted = jnp.broadcast_to(2 * x.mean(0), x.shape)
    passed = exported(quax.quaxify(fn), Q(2, "s"), Q(x, units))
    built = exported(lambda x: quax.quaxify(fn)(Q(2, "s"), Q(x, units)), x)
    for out in passed, built:
        assert_close((out / Q(1, "s")).m_as(units), wanted)


def test_disable_jit_keeps_function_rules():
    with jax.disable_jit():
        slope = quax_units.grad(lambda x: jnp.hypot(x, Q(400.0, "m")))(Q(0.3, "km"))
        mean = quax.quaxify(jnp.mean)(Q([10.0, 20.0], "degC"))
        assert jax.config.jax_disable_jit
    assert_close([quax_units.magnitude(slope, ""), mean.m_as("degC")], [0.6, 15.0])


@pytest.mark.sweep
def test_checking_leaks():
    fn = lambda w: lax.fori_loop(0, 2, lambda _, c: jax.nn.relu(w @ c), jnp.ones(3))
    with jax.checking_leaks():
        for w in VALUES.values():
            assert_close(jax.jit(quax.quaxify(fn))(w), fn(quax.materialise(w)), 1e-4)
        total = lambda x: lax.scan(lambda c, r: (c + r, None), jnp.zeros(3), x)[0]
        out = jax.jit(quax.quaxify(total))(Q(M, UNITS))
    assert_close(out.m_as(UNITS), M.sum(0))


@pytest.mark.sweep
def test_astropy_may_be_imported_inside_the_function():
    program = """if True:
        import quax, quax_units
        def fn(x):
            import astropy.units as u
            return x * (2 * u.km)
        assert quax.quaxify(fn)(quax_units.Quantity(3, "m")).m_as("km*m") == 6
    """
    subprocess.run([sys.executable, "-c", program], check=True)


def test_intervals_through_diffrax():
    def solve(y0):
        term = diffrax.ODETerm(lambda t, y, _: 0.5 * jax.nn.relu(y))
        return diffrax.diffeqsolve(term, diffrax.Euler(), 0, 1, 0.1, y0).ys[-1]

    lo, hi = jnp.array([-1.0, 1.0]), jnp.array([0.5, 2.0])
    out = jax.jit(quax.quaxify(solve))(Interval(lo, hi))
    assert_close(
        [out.lo, out.hi], [jnp.where(lo > 0, lo * 1.05**10, lo), hi * 1.05**10]
    )


@pytest.fixture
def steps(monkeypatch):
    """Counts the primitives that tracing a function dispatches, and the specs made."""
    calls = []
    for owner, name in (QuaxTrace, "_apply"), (OperandSpec, "build"):
        original = getattr(owner, name)
        counted = lambda *args, f=original: calls.append(None) or f(*args)
        monkeypatch.setattr(owner, name, counted)

    def count(fn, *args):
        calls.clear()
        jax.eval_shape(quax.quaxify(fn), *args)
        return len(calls)

    return count


def delay_line(n, link, order=1):
    def fn(x):
        def step(line, _):
            line = line[::order]
            return [x, *map(link, line[:-1], line[1:])][::order], None

        return lax.scan(step, [jnp.zeros(3)] * n, length=n)[0]

    return fn


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("link", [lambda a, b: a, lambda a, b: 0.5 * a + 0.25 * b])
@pytest.mark.parametrize("units", ["km", UNITS], ids=["one", "several"])
def test_many_carries(units, link, order, steps):
    x = Q(M[0], units)
    short, long = (steps(delay_line(n, link, order), x) for n in (12, 48))
    assert long < 5 * short
    line = delay_line(12, link, order)
    assert_close([y.m_as(units) for y in quax.quaxify(line)(x)], line(M[0]))


@pytest.mark.parametrize("n", [8, 12])
def test_chain_of_carries_in_a_small_unit(n):
    def fn(x, dt):
        step = lambda c, _: ([x, *(b + dt * a for a, b in zip(c, c[1:]))], None)
        return lax.scan(step, [0.0] * n, length=20)[0][-1]

    out = quax.quaxify(fn)(Q(1.0, "km"), Q(0.5, "ms"))
    assert_close(out.m_as(f"km*ms^{n - 1}"), fn(1.0, 0.5), 1e-4)


def test_one_design_matrix_for_many_fits():
    a, b = jnp.array([[1.0, 0], [1, 1], [1, 2]]), normal(5, 4, 3)
    fit = jax.vmap(lambda a, b: jnp.linalg.lstsq(a, b)[0], (None, 0))
    out = quax.quaxify(fit)(Q(a, ["m", "s"]), Q(b, "m"))
    assert_close(out.m_as(["", "m/s"]), fit(a, b), 1e-4)


def test_refusal_in_nested_loops(steps):
    def nest(x, depth):
        if not depth:
            return x + x * x
        step = lambda c, _: (c + nest(x + c, depth - 1), None)
        return lax.scan(step, jnp.zeros(3), length=2)[0]

    def refused(x, depth):
        with pytest.raises(pint.DimensionalityError):
            nest(x, depth)

    x = Q(np.ones(3), "km")
    shallow, deep = (steps(functools.partial(refused, depth=n), x) for n in (3, 6))
    assert deep < 2.5 * shallow
