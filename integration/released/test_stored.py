"""What a release stored opens today, and means what it meant to that release."""

import json
import pickle
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
import pytest
from flax import serialization
from stored_values import base, layout, leaf_names, meaning, values
from tolerance import assert_near

import quax
import quax_lora


def storing(name):
    """Run a test for each release whose folder has this file."""
    releases = sorted(path.parent for path in Path(__file__).parent.glob(f"*/{name}"))
    return pytest.mark.parametrize("release", releases, ids=lambda path: path.name)


@pytest.fixture(scope="module")
def today():
    return values()


def assert_means(got, expected):
    if isinstance(expected, list) and expected and isinstance(expected[0], float):
        assert_near(got, expected, of_largest=1e-6)
    elif isinstance(expected, list):
        for pair in zip(got, expected, strict=True):
            assert_means(*pair)
    else:
        assert got == expected


def check(trees, release):
    expected = json.loads((release / "meanings.json").read_text())
    for name, tree in trees.items():
        assert_means(meaning(tree), expected[name])


@storing("values.pickle")
def test_pickles(release, today):
    loaded = pickle.loads((release / "values.pickle").read_bytes())
    today = {name: today[name] for name in loaded}
    check(loaded, release)
    check(jax.jit(quax.quaxify(lambda x: x))(loaded), release)
    assert jax.tree.structure(loaded) == jax.tree.structure(today)


@storing("leaves.eqx")
def test_names_and_order_of_leaves(release, today):
    names = json.loads((release / "leaf_names.json").read_text())
    today = {name: today[name] for name in names}
    assert {name: leaf_names(tree) for name, tree in today.items()} == names
    blank = jax.tree.map(jnp.zeros_like, today)
    check(eqx.tree_deserialise_leaves(release / "leaves.eqx", blank), release)


@storing("adapters")
def test_adapter_folders(release):
    for folder in (release / "adapters").iterdir():
        model = quax_lora.load_adapter(base(), folder, layout=layout(base()))
        check({folder.name: model}, release)


@storing("orbax")
def test_orbax_checkpoints(release, today):
    names = json.loads((release / "leaf_names.json").read_text())
    # A partial restore fails on a class with no leaves, which has nothing to restore.
    blank = {name: today[name] for name, leaves in names.items() if leaves}
    blank = jax.tree.map(jnp.zeros_like, blank)
    how = ocp.checkpoint_utils.construct_restore_args(blank)
    args = ocp.args.PyTreeRestore(blank, how, partial_restore=True)
    check(ocp.PyTreeCheckpointer().restore(release / "orbax", args), release)


@storing("flax.msgpack")
def test_flax_checkpoints(release, today):
    state = serialization.msgpack_restore((release / "flax.msgpack").read_bytes())
    blank = jax.tree.map(jnp.zeros_like, {name: today[name] for name in state})
    check(serialization.from_state_dict(blank, state), release)
