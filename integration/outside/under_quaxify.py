"""A pytest plugin that runs a seeded sample of a project's tests under `quaxify`.

`--mode=bare` runs them as they are, and lists those that pass in `--passing`. The
other modes run only those: `plain` inside `quaxify`, and `boxed` with a Value, too, in
place of each float array that `jax.random` or `jnp.array` makes.
"""

import functools
import os
import random
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sample_types import Box

import quax

MAKERS = (jax.random, "normal"), (jax.random, "uniform"), (jnp, "array")
passed = []


def pytest_addoption(parser):
    parser.addoption("--mode", choices=["bare", "plain", "boxed"], required=True)
    parser.addoption("--passing", type=Path, required=True)
    parser.addoption("--sample", type=int, default=40)


def pytest_collection_modifyitems(config, items):
    option = config.option
    if option.mode != "bare":
        wanted = set(option.passing.read_text().splitlines())
        items[:] = [item for item in items if item.nodeid in wanted]
        return
    # One case of each function, so that a large table does not crowd out the rest.
    rng, functions = random.Random(int(os.environ.get("QUAX_SEED", 0))), {}
    for item in items:
        functions.setdefault(item.location[:2], []).append(item)
    chosen = rng.sample(list(functions.values()), min(option.sample, len(functions)))
    items[:] = map(rng.choice, chosen)


def boxing(make):
    @functools.wraps(make)
    def make_boxed(*args, **kwargs):
        array = make(*args, **kwargs)
        if not jnp.issubdtype(array.dtype, jnp.inexact):
            return array
        # The array may be a Box already, and a Box cannot hold another.
        return array * quax.lift(Box(np.ones((), array.dtype)))

    return make_boxed


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    mode = item.config.option.mode
    with pytest.MonkeyPatch.context() as patch:
        if mode != "bare":
            run = item.runtest
            patch.setattr(item, "runtest", quax.quaxify(lambda: run()))
        for module, name in MAKERS if mode == "boxed" else ():
            patch.setattr(module, name, boxing(getattr(module, name)))
        return (yield)


def pytest_runtest_logreport(report):
    if report.when == "call" and report.passed:
        passed.append(report.nodeid)


def pytest_sessionfinish(session):
    if session.config.option.mode == "bare":
        session.config.option.passing.write_text("\n".join(passed))
