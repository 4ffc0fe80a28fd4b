"""What core's pages of the manual say in prose, where no other test shows it."""

import re
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from jax.experimental import pallas
from jax.experimental.ode import odeint
from jax.flatten_util import ravel_pytree

import quax
from quax.examples import hijax
from quax.examples.unitful import Unitful, meters
from quax.examples.zero import Zero
from quax_sparse import BCOO
from quax_units import Quantity

ROOT = Path(__file__).parent.parent
ZERO = Zero((2,), jnp.float32)


def page(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def test_the_table_of_hooks_has_every_hook():
    section = page("writing-a-type.md").partition("| hook |")[2].partition("\n\n")[0]
    listed = {
        name
        for row in section.splitlines()[2:]
        for name in row.split("|")[1].split(",")
    }
    hooks = {f"`{name}`" for name in vars(quax.Value) if not name.startswith("_")}
    assert set(map(str.strip, listed)) == hooks - {"`aval`", "`materialise`"}


def test_the_architecture_page_follows_the_folders():
    named = set(re.findall(r"`([\w/]+(?:/|\.py))`", page("architecture.md")))
    packages = ROOT / "packages"
    for path in named:
        assert any(packages.glob(f"*/**/{path}")), path
    folders = {f"{p.parent.name}/" for p in packages.glob("*/src/*/_*/__init__.py")}
    assert folders and folders <= named


def test_a_kernel_gets_a_materialised_array():
    def kernel(x, out):
        out[...] = x[...] + 1

    struct = jax.ShapeDtypeStruct(ZERO.shape, ZERO.dtype)
    add_one = pallas.pallas_call(kernel, struct, interpret=True)
    assert quax.quaxify(add_one)(ZERO).tolist() == [1, 1]


def test_debugging_shows_the_value_itself(capsys):
    seen = []
    quax.quaxify(lambda x: jax.debug.callback(seen.append, x))(Unitful(1.0, meters))
    with quax.strict():
        quax.quaxify(lambda x: jax.debug.print("{}", x))(ZERO)
    jax.effects_barrier()
    assert [x.units for x in seen] == [{meters: 1}]
    assert "Zero((2,)" in capsys.readouterr().out


def test_libraries_that_work_on_leaves_miss_the_unit(tmp_path):
    eqx.tree_serialise_leaves(tmp_path / "length", Quantity(2.0, "km"))
    loaded = eqx.tree_deserialise_leaves(tmp_path / "length", Quantity(0.0, "m"))
    assert loaded.m_as("m") == 2

    end = odeint(
        lambda y, t: Quantity(1.0, "km/h"), Quantity(0.0, "m"), jnp.arange(2.0)
    )
    assert float(end.m_as("m")[1]) == pytest.approx(1, rel=1e-5)


def test_tree_functions_keep_units_right_only_inside_quaxify():
    square = lambda tree: jax.tree.map(jnp.square, tree)
    assert square(Quantity(3.0, "m")).m_as("m") == 9
    assert quax.quaxify(square)(Quantity(3.0, "m")).m_as("m^2") == 9

    flat = lambda tree: ravel_pytree(tree)[0]
    lengths = [Quantity(1.0, "km"), Quantity(1.0, "m")]
    assert flat(lengths).tolist() == [1, 1]
    assert quax.quaxify(flat)(lengths).m_as("m").tolist() == [1000, 1]


def test_a_tangent_in_another_unit_is_rescaled():
    @jax.custom_jvp
    def identity(x, _):
        return x

    identity.defjvp(lambda xs, ts: (xs[0], ts[1]))
    primals = Quantity(1.0, "km"), Quantity(1.0, "m")
    _, tangent = jax.jvp(quax.quaxify(identity), primals, primals)
    assert float(tangent.m_as("m")) == pytest.approx(1)


def test_a_backward_rule_under_an_inner_vmap_has_a_dense_gradient():
    product = jax.custom_vjp(jnp.matmul)
    product.defvjp(lambda a, x: (a @ x, (a, x)), lambda s, g: (g @ s[1].T, s[0].T @ g))
    each = quax.quaxify(jax.vmap(product, (None, 0)))
    gradient = jax.grad(lambda a: each(a, jnp.ones((4, 3, 2))).sum())
    report = quax.explain(gradient)(BCOO.from_dense(jnp.eye(3)).plan())
    assert any(entry.gradient for entry in report)


@pytest.mark.unchecked_leaks
def test_a_hijax_leaf_is_no_array():
    length = hijax.Unitful(jnp.ones(2), meters)
    assert jax.tree.leaves(eqx.filter_grad(lambda x: x.array.sum())(length)) == []
    with pytest.raises(TypeError):
        optax.apply_updates(length, length)


@pytest.mark.unchecked_leaks
def test_a_hijax_gradient_can_be_jitted():
    area = lambda x: quax.quaxify(jnp.square)(x).array.sum()
    gradient = jax.jit(jax.grad(area))(hijax.Unitful(jnp.ones(2), meters))
    assert gradient.units == {meters: -1} and gradient.array.tolist() == [2, 2]
