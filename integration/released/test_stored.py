"""What a release stored opens today, and means what it meant to that release."""

import json
import pickle
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from stored_values import ADAPTERS, base, layout, leaf_names, meaning, values
from tolerance import assert_near

import quax
import quax_lora

RELEASES = [path.parent for path in Path(__file__).parent.glob("*/values.pickle")]
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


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


def test_pickles(release, today):
    loaded = pickle.loads((release / "values.pickle").read_bytes())
    assert loaded.keys() == today.keys()
    check(loaded, release)
    check(jax.jit(quax.quaxify(lambda x: x))(loaded), release)
    assert jax.tree.structure(loaded) == jax.tree.structure(today)


def test_names_and_order_of_leaves(release, today):
    names = json.loads((release / "leaf_names.json").read_text())
    assert {name: leaf_names(tree) for name, tree in today.items()} == names
    blank = jax.tree.map(jnp.zeros_like, today)
    check(eqx.tree_deserialise_leaves(release / "leaves.eqx", blank), release)


def test_adapter_folders(release):
    for name in ADAPTERS:
        folder = release / "adapters" / name
        model = quax_lora.load_adapter(base(), folder, layout=layout(base()))
        check({name: model}, release)
