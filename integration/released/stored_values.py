"""A Value of every kind that users can store, and a program that stores them.

Run it with a release installed, to write the files that every later one must open:

    python integration/released/stored_values.py integration/released/<commit>

Add to `values`, but change nothing there: the tests use it for their templates.
"""

import json
import pickle
import re
import sys
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from flax import serialization

import quax
import quax_lora
from quax.examples.zero import Zero
from quax_sparse import BCOO
from quax_units import Quantity

ADAPTERS = {
    "plain": {},
    "dora": {"dora": True, "rslora": True, "alpha": 3},
    "patterns": {"rank_pattern": {"fc": 1}, "alpha_pattern": {"conv": 5}},
    "trainable": {"targets": ["fc"], "trainable": ["conv"], "dropout": 0.1},
    "biases": {"bias": "all"},
    "pissa": {"targets": ["fc"], "init": "pissa"},
}


def numbers(*shape, dtype="float32"):
    return jnp.asarray(np.cos(np.arange(np.prod(shape)) ** 1.5).reshape(shape), dtype)


def base():
    return {
        "conv": {"kernel": numbers(2, 2, 3, 4)},
        "embed": {"embedding": numbers(5, 4)},
        "fc": {"bias": numbers(3), "kernel": numbers(64, 3)},
    }


def layout(model):
    return {"conv": "conv_in_out"} if "conv" in model else None


def adapted(model, **options):
    """The model with an adapter whose every tensor has moved from its start."""
    key = jax.random.key(0)
    model = quax_lora.loraify(model, rank=2, key=key, layout=layout(model), **options)
    trainable, frozen = quax_lora.partition(model)
    trainable = jax.tree.map(lambda x: 1 + numbers(*x.shape, dtype=x.dtype), trainable)
    return quax_lora.combine(trainable, frozen)


def values():
    scattered = np.where(abs(numbers(5, 6)) > 0.7, numbers(5, 6), 0)
    band = np.triu(np.tril(numbers(9, 9), 1), -1)
    return {
        "zero": Zero((2, 3), jnp.float32),
        "speed": Quantity(numbers(3), "km/h"),
        "temperature": Quantity(numbers(2), "degC"),
        "fraction": Quantity(numbers(2), "V/Hz**0.5"),
        "state": Quantity(numbers(2, 3), ["km", "m/s", "kg"]),
        "covariance": Quantity(numbers(2, 2), [["m^2", "m*s"], ["m*s", "s^2"]]),
        "listed": BCOO.from_dense(scattered),
        "planned": BCOO.from_dense(scattered).plan(),
        "transposed": BCOO.from_dense(scattered).plan().T,
        "banded": BCOO.from_dense(band).plan(),
        "by_rows": BCOO.from_dense(scattered, n_batch=1),
        "blocks": BCOO.from_dense(scattered, n_dense=1),
        "sparse_units": Quantity(BCOO.from_dense(band).plan(), "N/m"),
        "int8": adapted(quax_lora.quantise(base(), "int8", targets=".*")),
        "nf4": adapted(quax_lora.quantise(base(), "nf4", targets=".*")),
        "bfloat16": adapted({"fc": {"kernel": numbers(4, 3, dtype="bfloat16")}}),
        **{name: adapted(base(), **options) for name, options in ADAPTERS.items()},
    }


def meaning(tree):
    """What each Value of a tree stands for, as plain lists and text."""

    def dense(x):
        if isinstance(x, Quantity):
            # Versions of pint show the units in a list in two ways.
            units = re.sub(r"<Unit\('(.*?)'\)>", r'Unit("\1")', str(x.units))
            return [units, dense(x.magnitude)]
        x = quax.materialise(x)
        return [str(x.dtype), list(x.shape), np.asarray(x, float).ravel().tolist()]

    return [dense(x) for x in jax.tree.leaves(tree, is_leaf=quax.is_value)]


def leaf_names(tree):
    return [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)]


def write(folder):
    folder.mkdir(parents=True)
    stored = values()
    (folder / "values.pickle").write_bytes(pickle.dumps(stored))
    eqx.tree_serialise_leaves(folder / "leaves.eqx", stored)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder.resolve() / "orbax", stored)
    models = {name: stored[name] for name in (*ADAPTERS, "int8", "nf4")}
    (folder / "flax.msgpack").write_bytes(serialization.to_bytes(models))
    for name in ADAPTERS:
        quax_lora.save_adapter(stored[name], folder / "adapters" / name)
    for name, describe in {"leaf_names": leaf_names, "meanings": meaning}.items():
        described = {key: describe(value) for key, value in stored.items()}
        (folder / f"{name}.json").write_text(json.dumps(described) + "\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
