"""`equinox.error_if` on quantities and sparse arrays."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from tolerance import assert_near

import quax
from quax_sparse import BCOO
from quax_units import Quantity as Q

DENSE = jnp.array([1.0, -2.0, 0.0, 4.0])
A = BCOO.from_dense(DENSE)
EAGER_AND_JIT = pytest.mark.parametrize(
    "wrap", [lambda f: f, jax.jit], ids=["eager", "jit"]
)


def run(fn, *args):
    return quax.quaxify(fn)(*args)


@EAGER_AND_JIT
@pytest.mark.parametrize("on_error", ["raise", "nan", "breakpoint"])
def test_error_if_keeps_types(on_error, wrap):
    check = lambda xs, bad: eqx.error_if(xs, bad, "bad", on_error=on_error)
    fn = wrap(quax.quaxify(check))
    jax.clear_caches()  # A breakpoint leaves the stack's tracers in them.
    with quax.strict():
        q, a, plain = fn((Q(DENSE, "km"), A, DENSE), jnp.array(False))
    for array in (q.m_as("km"), a.todense(), plain):
        assert_near(array, DENSE)
    if on_error == "nan":
        q, plain = fn((Q(DENSE, "km"), DENSE), jnp.array(True))
        assert np.isnan([*q.m_as("km"), *plain]).all()


def test_error_if_opens_the_debugger(monkeypatch, capsys):
    stacks = []
    debugger = lambda frames, *_, **__: stacks.append(frames)
    monkeypatch.setattr("jax._src.debugger.core.get_debugger", lambda **_: debugger)
    monkeypatch.setattr("equinox._errors.EQX_ON_ERROR_BREAKPOINT_FRAMES", 1)
    check = lambda q, bad: eqx.error_if(q, bad, "too far", on_error="breakpoint")
    jax.clear_caches()
    assert np.isnan(run(check, Q(1, "km"), jnp.array(True)).m_as("km"))
    assert "too far" in capsys.readouterr().out
    ((frame,),) = stacks
    assert frame.locals["q"].m_as("km") == 1


def test_a_branch_of_nans_is_not_error_if():
    nans = np.full(4, np.nan, "f4")
    out = run(lambda a: lax.cond(True, lambda a: nans, lambda a: a, a), A)
    assert np.isnan(quax.materialise(out)).all()
