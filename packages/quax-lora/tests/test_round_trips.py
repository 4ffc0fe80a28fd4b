"""For random options and orders of our functions, each round trip keeps the model."""

import pickle
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import quax
import quax_lora as ql

TABLE, HEAD = "model.embed_tokens.weight", "lm_head.weight"
TOKENS = np.array([0, 3, 9, 3])


def forward(p):
    x = p[TABLE][TOKENS]
    x = jnp.tanh(x @ p["model.up.weight"].T + p["model.up.bias"])
    x = x @ p["model.down.kernel"] + p["model.down.bias"]
    return (x * p["model.norm.weight"]) @ p.get(HEAD, p[TABLE]).T


run = jax.jit(quax.quaxify(forward))


def random_base(rng, normal):
    shapes = {TABLE: (10, 4), "model.up.weight": (6, 4), "model.up.bias": (6,)}
    shapes |= {"model.down.kernel": (6, 4), "model.down.bias": (4,)}
    shapes |= {"model.norm.weight": (4,), HEAD: (10, 4)}
    base = {k: normal(*x, seed=i, std=0.5) for i, (k, x) in enumerate(shapes.items())}
    tie = rng.choice(["apart", "one array", "one entry"])
    if tie == "one entry":
        del base[HEAD]
    return base | {HEAD: base[TABLE]} if tie == "one array" else base


def random_options(rng, dora):
    tables = ["embed_tokens", "lm_head"]
    options = {
        "rank": rng.choice([1, 2]),
        "alpha": rng.choice([None, 3]),
        "key": jax.random.key(rng.randrange(9)),
        "targets": rng.choice([None, "all-linear", ["up"], ["down", *tables]]),
        "trainable": rng.choice([None, None, ["norm"], ["down"], tables]),
        "bias": rng.choice(["none", "lora_only", "all"]),
        "init": rng.choice(["lora", "lora", "pissa", "loftq"]),
        "rslora": rng.random() < 0.3,
        "dropout": rng.choice([0, 0.1]),
        "dora": dora,
        "layout": {"embed_tokens": "embedding"},
    }
    if options["trainable"] in (None, ["norm"]) and rng.random() < 0.3:
        options["trainable_token_indices"] = [9, 1]
    return options


class Case:
    """A trained model, and the ways in which to take it apart and put it together."""

    def __init__(self, rng, normal, trained, folder):
        self.rng, self.trained, self.folder = rng, trained, folder
        self.original = model = random_base(rng, normal)
        self.dora = rng.random() < 0.3
        self.options = options = random_options(rng, self.dora)
        when = rng.choice(["never", "before", "after"])
        format = "nf4" if options["init"] == "loftq" else rng.choice(["int8", "nf4"])
        if when == "before" and options["init"] != "loftq":
            model = ql.quantise(model, format)
        if options["init"] != "loftq" and rng.random() < 0.25:
            model = self.original = trained(
                ql.loraify(model, rank=1, key=options["key"])
            )
        model = ql.loraify(model, **options)
        if when == "after":
            model = ql.quantise(model, format)
        self.model = trained(model, 2)

    def other(self, model):
        options = random_options(self.rng, self.dora) | {"init": "lora"}
        if self.dora:  # A stack needs DoRA on the same weights.
            names = "targets", "trainable", "trainable_token_indices"
            options |= {name: self.options.get(name) for name in names}
        return self.trained(ql.loraify(ql.unload(model), **options), 3)

    def save(self, model):
        ql.save_adapter(model, self.folder)
        return ql.load_adapter(self.original, self.folder)

    def partition(self, model):
        half = jax.jit(lambda half: half)(ql.partition(model)[0])
        return ql.combine(half, self.rng.choice([ql.unload(model), self.other(model)]))

    def stack(self, model):
        half, base = ql.partition(model)
        stack = ql.stack_adapters([ql.partition(self.other(model))[0], half])
        traced = jax.jit(lambda i: run(ql.combine(ql.select_adapter(stack, i), base)))
        np.testing.assert_allclose(traced(1), run(model), atol=1e-4)
        return ql.combine(ql.select_adapter(stack, 1), base)

    def pickle(self, model):
        return pickle.loads(pickle.dumps(model))


@pytest.mark.filterwarnings("ignore:.*matched nothing")
@pytest.mark.parametrize(
    "seed",
    [*range(4), *(pytest.param(x, marks=pytest.mark.sweep) for x in range(4, 40))],
)
def test_round_trips(seed, normal, trained, close, tmp_path):
    rng = random.Random(seed)
    case = Case(rng, normal, trained, tmp_path)
    model = case.model
    wanted, base = ql.merge(model), ql.merge(ql.unload(model))
    close(run(model), forward(wanted))
    assert np.abs(forward(wanted) - forward(base)).max() > 1e-3
    for trip in rng.sample([case.save, case.partition, case.stack, case.pickle], 4):
        try:
            model = trip(model)
        except ValueError as error:
            # The one model here that PEFT's format cannot hold.
            assert trip == case.save and "cannot tie DoRA" in str(error)
        close(ql.merge(model), wanted, 1e-5)
        close(ql.merge(ql.unload(model)), base, 1e-6)
    close(run(model), forward(wanted))
