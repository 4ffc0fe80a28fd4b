"""A checkpoint restores into a template that means the same, and into no other."""

import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pint
import pytest
from flax import serialization, traverse_util
from sample_types import Pair, normal
from stored_values import meaning

import quax_lora
from quax_lora import LoraArray
from quax_sparse import BCOO
from quax_units import Quantity as Q
from quax_units import Scales

M, A, B = normal(0, 3, 3), normal(1, 3, 2), normal(2, 2, 3)


def planned(k):
    return BCOO.from_dense(np.roll(np.diag([1.0, 2.0, 3.0]), k, 1)).plan()


def listed(shape):
    return BCOO(([1.0, 2.0], [[0, 1], [2, 2]]), shape=shape)


def in_cubits(metres):
    registry = pint.UnitRegistry()
    registry.define(f"royal_cubit = {metres} m")
    return Q(M, registry.royal_cubit)


def adapter(alpha):
    model = quax_lora.loraify({"kernel": M}, rank=2, alpha=alpha, key=jax.random.key(0))
    return quax_lora.partition(model)[0]


def quantised():
    return quax_lora.quantise({"w": normal(3, 64, 64)}, "nf4")["w"]


# What is saved, and a template with leaves of the same shapes that means otherwise.
PAIRS = {
    "unit": lambda: (Q(M, "cm"), Q(M, "km")),
    "offset": lambda: (Q(M, "degC"), Q(M, "K")),
    "root": lambda: (Q(M, "V/Hz**0.5"), Q(M, "V/Hz")),
    "definition": lambda: (in_cubits(0.52), in_cubits(0.45)),
    "units": lambda: (Q(M, ["m", "s", "kg"]), Q(M, ["s", "m", "kg"])),
    "axis of units": lambda: (Q(M, ["m", "s", "g"]), Q(M, [["m"], ["s"], ["g"]])),
    "pattern": lambda: (planned(1), planned(2)),
    "transpose": lambda: (planned(1), planned(1).T),
    "sparse shape": lambda: (listed((3, 3)), listed((4, 3))),
    "inner pattern": lambda: (Q(planned(1), "N/m"), Q(planned(2), "N/m")),
    "masked": lambda: (
        BCOO.from_dense(M).plan() * jnp.tri(*M.shape),
        BCOO.from_dense(M).plan(),
    ),
    "scale": lambda: (LoraArray(M, A, B, scale=2), LoraArray(M, A, B, scale=1)),
    "layout": lambda: (LoraArray(M, A, B), LoraArray(M, A, B, in_axes=1)),
    "DoRA": lambda: (LoraArray(M, A, B, magnitude=M[0]), LoraArray(M, A, B)),
    "gain": lambda: (2 * LoraArray(M, A, B), LoraArray(M, A, B)),
    "transposed codes": lambda: (quantised().T, quantised()),
    "half": lambda: (adapter(4), adapter(8)),
}


def by_orbax(saved, template, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "saved", saved, force=True)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "saved", template)


def by_manager(saved, template, folder):
    with ocp.CheckpointManager(folder) as manager:
        manager.save(0, args=ocp.args.PyTreeSave(saved))
        manager.wait_until_finished()
        how = ocp.checkpoint_utils.construct_restore_args(template)
        return manager.restore(0, args=ocp.args.PyTreeRestore(template, how))


def by_flax(saved, template, folder):
    return serialization.from_bytes(template, serialization.to_bytes(saved))


@pytest.mark.parametrize("restore", [by_orbax, by_manager, by_flax])
@pytest.mark.parametrize("name", PAIRS)
def test_only_a_matching_template_is_filled(name, restore, tmp_path):
    saved, other = ({"x": x} for x in PAIRS[name]())
    restored = restore(saved, jax.tree.map(jnp.zeros_like, saved), tmp_path)
    assert eqx.tree_equal(jax.tree.map(jnp.asarray, restored), saved)
    with pytest.raises(ValueError, match="key|structure"):
        restore(saved, other, tmp_path)


@pytest.mark.parametrize("restore", [by_orbax, by_flax])
def test_abstract_template(restore, tmp_path):
    saved = [make()[0] for name, make in PAIRS.items() if name != "half"]
    saved = {"values": saved, "a user's": Pair(M, M.T)}
    restored = restore(saved, jax.eval_shape(lambda: saved), tmp_path)
    assert jax.tree.structure(restored) == jax.tree.structure(saved)
    assert meaning(restored) == meaning(saved)


def test_scales_keep_their_units(tmp_path):
    saved = {"x": Scales(Q(2, "km"))}
    restored = by_orbax(saved, {"x": Scales(Q(1, "km"))}, tmp_path)
    assert restored["x"].attach(1.0).m_as("m") == 2000
    with pytest.raises(ValueError, match="structure"):
        by_orbax(saved, {"x": Scales(Q(1, "m"))}, tmp_path)


def test_key_survives_a_flat_dict():
    flat = traverse_util.flatten_dict(serialization.to_state_dict({"x": Q(1, "km")}))
    with pytest.raises(ValueError, match="kilometer"):
        serialization.from_state_dict(
            {"x": Q(0, "m")}, traverse_util.unflatten_dict(flat)
        )


def test_tuples_among_the_leaves_can_be_unzipped():
    pairs = jax.tree.map(lambda a: (a, 2 * a), Q(M, "m"))
    second = jax.tree.map(lambda t: t[1], pairs, is_leaf=lambda t: type(t) is tuple)
    assert eqx.tree_equal(second, Q(2 * M, "m"))


def test_keys_never_change():
    """Checkpoints hold them."""
    assert Q(1, "km/h").checkpoint_key() == "unit=hour(3600)^-1*kilometer(1000)^1"
    assert Q([1, 2], ["m", "s"]).checkpoint_key() == "units=8ce783ed960e167a"
    assert planned(1).checkpoint_key() == "pattern=22197dbc6bd71090"
    assert listed((4, 3)).checkpoint_key() == "sparse_shape=4x3"
    assert LoraArray(M, A, B, scale=0.5).checkpoint_key() == "scale=0.5,axes=io"
    assert (
        quax_lora.quantise({"kernel": M}, "nf4")["kernel"].checkpoint_key()
        == "nf4,axis=-1,length=3"
    )


def test_key_does_not_depend_on_how_a_label_came_about():
    made = (Q([1.0, 2.0], ["s", "m"]) * Q(1, "kg"))[::-1]
    assert made.checkpoint_key() == Q([1, 2], ["m*kg", "kg*s"]).checkpoint_key()


def test_key_is_computed_only_for_paths():
    class Counting(Pair):
        def checkpoint_key(self):
            calls.append(None)
            return "counted"

    calls, x = [], Counting(M, M)
    jax.tree.map(jnp.negative, x)
    assert not calls
    paths = [path for path, _ in jax.tree.leaves_with_path(x)]
    assert calls
    assert list(map(jax.tree_util.keystr, paths)) == [".left", ".right"]


@pytest.mark.sweep
def test_flax_may_be_imported_last():
    program = """if True:
        from quax_units import Quantity
        saved, template = Quantity([1, 2], "cm"), Quantity([0, 0], "cm")
        from flax.serialization import from_bytes, to_bytes
        assert from_bytes(template, to_bytes(saved)).m_as("mm").tolist() == [10, 20]
    """
    subprocess.run([sys.executable, "-c", program], check=True)
