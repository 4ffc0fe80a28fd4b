"""Choosing what to adapt, and how."""

import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tolerance import assert_near

import quax
import quax_lora
from quax_lora import LoraArray, TrainableArray

WEIGHTS = ["embed_tokens", "h.0.q", "h.0.kq", "h.1.q", "h.1.kq", "lm_head"]


@pytest.fixture
def params(normal):
    weights = {f"{name}.weight": normal(4, 4, seed=i) for i, name in enumerate(WEIGHTS)}
    biases = {f"{name}.bias": normal(4) for name in ["h.0.q", "h.0.kq", "norm"]}
    return weights | biases | {"norm.weight": normal(4), "step": jnp.ones((2, 2), int)}


@pytest.fixture
def loraify(params, key):
    return lambda model=params, **kw: quax_lora.loraify(
        model, **{"rank": 2, "key": key} | kw
    )


def adapted(model, kind=LoraArray):
    return {k.removesuffix(".weight") for k, x in model.items() if isinstance(x, kind)}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, WEIGHTS),
        ({"targets": ["q"]}, ["h.0.q", "h.1.q"]),
        ({"targets": {"1.kq", "lm_head"}}, ["h.1.kq", "lm_head"]),
        ({"targets": ["0.q.weight"]}, ["h.0.q"]),
        ({"targets": r"h\.0\..*"}, ["h.0.q", "h.0.kq"]),
        ({"targets": re.compile(".*kq")}, ["h.0.kq", "h.1.kq"]),
        ({"targets": lambda path: path.endswith("1.q")}, ["h.1.q"]),
        ({"targets": lambda path, w: w.ndim == 2 and "lm" in path}, ["lm_head"]),
        ({"targets": "all-linear"}, WEIGHTS[1:-1]),
        ({"targets": ["q", "kq"], "exclude": r"h\.0.*"}, ["h.1.q", "h.1.kq"]),
        ({"trainable": ["h"]}, ["embed_tokens", "lm_head"]),
    ],
)
def test_targets(options, expected, loraify):
    assert adapted(loraify(**options)) == set(expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 0}, "rank must be a positive integer, got 0"),
        ({"rank": 2.0}, "rank must be a positive integer"),
        ({"rank_pattern": {"q": -1}}, "rank must be a positive integer"),
        ({"key": 0}, "`key` must be a key"),
        ({"alpha": 0}, "alpha must be a non-zero number"),
        ({"dropout": 1.0}, r"`dropout` must be in \[0, 1\)"),
        ({"bias": "some"}, "`bias` must be"),
        ({"targets": ["v"]}, r"(?s)\['v'\] matched nothing.*h\.1\.kq"),
        ({"targets": ["norm"]}, "matched nothing"),
        ({"targets": []}, "matched nothing"),
        ({"targets": "q"}, r"for a suffix, pass \['q'\]"),
        ({"targets": "*q"}, "must be a regular expression"),
        ({"targets": 3}, "must be a list of path suffixes"),
        ({"targets": ["q"], "exclude": ["q"]}, "Nothing is left"),
        ({"trainable": ["nrom"]}, r"(?s)matched nothing.*norm\.weight"),
        ({"layout": "io"}, "`layout` must be"),
        ({"layout": {"qq": "in_out"}}, "matched nothing"),
        ({"layout": {"q": "sideways"}}, "The kinds are"),
        ({"layout": {"q": {"inputs": 0}}}, 'must have "in_axes"'),
        ({"layout": {"q": 5}}, "h.0.q.weight.*do not fit"),
    ],
)
def test_bad_options(options, message, loraify):
    with pytest.raises((ValueError, TypeError), match=message):
        loraify(**options)


@pytest.mark.parametrize(
    "options",
    [{"targets": ["q", "typo"]}, {"exclude": ["typo"]}, {"rank_pattern": {"typo": 1}}],
)
def test_a_name_that_matches_nothing_warns(options, loraify):
    with pytest.warns(UserWarning, match="typo") as caught:
        loraify(**options)
    assert caught[0].filename == __file__


@pytest.mark.parametrize("dora", [False, True])
def test_starts_as_the_base_and_copies_nothing(dora, loraify, params, close):
    model = loraify(dora=dora, bias="all", layout={"embed_tokens": "embedding"})
    close(quax_lora.merge(model), params, 0)
    assert all(x is params[name] for name, x in quax_lora.unload(model).items())


def test_initial_factors(loraify):
    model = loraify({"weight": jnp.ones((3, 400)), "embedding": jnp.ones((3, 400))})
    linear, table = model["weight"], model["embedding"]
    assert not np.any(linear.b) and 0.049 < np.abs(linear.a).max() <= 400**-0.5
    assert not np.any(table.a) and 0.9 < np.std(table.b) < 1.1


def test_each_weight_has_its_own_start_whatever_the_other_targets(loraify):
    few, every = loraify(targets=["q"]), loraify()
    np.testing.assert_array_equal(few["h.1.q.weight"].a, every["h.1.q.weight"].a)
    assert np.all(few["h.0.q.weight"].a != few["h.1.q.weight"].a)


def test_ranks_and_scales(loraify):
    model = loraify(
        rank=4, alpha=8, rank_pattern={"1.q": 1, "q": 2}, alpha_pattern={r"^h\.0.*": 6}
    )
    found = {
        name: (w.rank, w.scale)
        for name in WEIGHTS[1:5]
        for w in [model[f"{name}.weight"]]
    }
    assert found == {
        "h.0.q": (2, 3),
        "h.0.kq": (4, 1.5),
        "h.1.q": (1, 8),
        "h.1.kq": (4, 2),
    }
    assert loraify(rank=4)["lm_head.weight"].scale == 1
    assert loraify(rank=4, alpha=6, rslora=True)["lm_head.weight"].scale == 3


@pytest.mark.parametrize(
    ("name", "layout", "in_axes"),
    [
        ("weight", None, (1,)),
        ("w", None, (1,)),
        ("kernel", None, (0,)),
        ("embedding", None, (0,)),
        ("weight", "in_out", (0,)),
        ("kernel", "out_in", (1,)),
        ("embedding", "out_in", (0,)),
        ("kernel", {"layer": "out_in"}, (1,)),
        ("weight", {"l.*": {"in_axes": -2}}, (0,)),
    ],
)
def test_layout(name, layout, in_axes, loraify):
    model = loraify({"layer": {name: np.ones((4, 4), np.float32)}}, layout=layout)
    assert model["layer"][name].in_axes == in_axes


@pytest.mark.parametrize(
    ("shapes", "in_axes"),
    [
        ({"c_attn.weight": (8, 24), "c_attn.bias": 24}, (0,)),
        ({"fc.weight": (8, 24), "fc.bias": 24}, (0,)),
        ({"fc.weight": (8, 24), "fc.bias": 8}, (1,)),
        ({"fc.kernel": (8, 24), "fc.bias": 8}, (1,)),
        ({"linear.w": (8, 24), "linear.b": 24}, (0,)),
        ({"attn.c_proj.weight": (8, 8), "attn.c_attn.weight": (8, 24)}, (0,)),
        ({"tokens.embedding": (24, 8), "tokens.bias": 24}, (0,)),
    ],
)
def test_layout_follows_the_shapes_beside_a_matrix(shapes, in_axes, loraify):
    model = loraify({name: np.ones(shape, "f4") for name, shape in shapes.items()})
    assert model[next(iter(shapes))].in_axes == in_axes


@pytest.mark.parametrize("layout", [None, "in_out"])
def test_three_axes_need_a_layout(layout, loraify):
    with pytest.raises(ValueError, match=r"'q.kernel' has shape \(8, 2, 4\).*layout="):
        loraify({"q": {"kernel": jnp.ones((8, 2, 4))}}, layout=layout)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda w: {"block/0/fc/w": w},
        lambda w: {("block", 0, "fc", "kernel"): w},
        lambda w: {"params": {"block": [{"fc": {"kernel": w}}]}},
    ],
)
def test_spellings_of_a_path(wrap, loraify):
    model = loraify(wrap(jnp.ones((4, 4))), targets=r"block\.0\.fc")
    assert quax_lora.summary(model).trainable == 16


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"bias": "lora_only"}, {"h.0.q.bias"}),
        ({"bias": "all"}, {"h.0.q.bias", "h.0.kq.bias", "norm.bias"}),
        ({"trainable": ["norm", "lm_head"]}, {"norm", "norm.bias", "lm_head"}),
    ],
)
def test_trained_in_full(options, expected, loraify):
    assert adapted(loraify(targets=["q"], **options), TrainableArray) == expected


def test_fully_trained_tensors_get_gradients(loraify, trained, matches_dense, normal):
    def forward(p, x):
        x = jnp.tanh(p["h.0.q.weight"] @ x + p["h.0.q.bias"]) * p["norm.weight"]
        return p["lm_head.weight"] @ x

    model = loraify(targets=["q"], bias="lora_only", trainable=["norm", "lm_head"])
    matches_dense(forward, trained(model), normal(4))


def test_fully_trained_tensor_on_a_half_precision_base(loraify, params):
    half = jax.tree.map(lambda x: x.astype(jnp.bfloat16), params)
    bias = loraify(half, bias="all")["norm.bias"]
    assert (bias.value.dtype, (bias + 1).dtype) == (jnp.float32, jnp.bfloat16)


def test_class_token_is_no_default_target(key, normal):
    base = {"q.weight": normal(8, 8), "embeddings.cls_token": normal(1, 1, 8)}
    model = quax_lora.loraify(base, rank=2, key=key)
    assert set(quax_lora.summary(model).tensors) == {"q.weight"}


def test_pattern_keys_mean_what_their_regexes_do(key):
    paths = ["h.1.q", "h.11.q", "hx1.q", "a.h.1.q", "ah.1.q", "q", "h.1.q-x"]
    base = {f"{path}.weight": np.ones((2, 2), np.float32) for path in paths}
    keys = [
        "h.1.q",
        r"h\.1\.q",
        "^h.1.q",
        ".*h.1.q$",
        "1.q",
        "(?!)|^q",
        "q-x",
        "h.1+.q",
    ]
    for pattern in keys:
        model = quax_lora.loraify(base, rank=1, key=key, rank_pattern={pattern: 2})
        for path in paths:
            wanted = 2 if re.fullmatch(rf"(.*\.)?({pattern})", path) else 1
            assert model[f"{path}.weight"].rank == wanted, (pattern, path)


def test_under_jit_and_vmap(key):
    def make(key):
        return quax_lora.loraify(
            eqx.nn.Linear(3, 5, key=key), rank=2, key=key, dora=True
        )

    stack = eqx.filter_jit(eqx.filter_vmap(make))(jax.random.split(key, 4))
    assert (stack.weight.batch_axes, stack.weight.in_axes) == ((0,), (2,))
    assert_near(quax.materialise(stack.weight), stack.weight.base, 1e-6)


def test_summary(loraify):
    found = quax_lora.summary(
        loraify(targets=["1.q"], trainable=["norm.bias"], dora=True)
    )
    assert (found.trainable, found.frozen) == (16 + 4 + 4, 6 * 16 + 4 * 4)
    assert found.tensors == {"h.1.q.weight": 20, "norm.bias": 4}
    assert "DoRA, rank 2" in str(found) and "24 trainable values" in str(found)


@pytest.mark.parametrize("statistic", ["running_var", "moving_variance"])
def test_statistics_are_known_by_name(statistic, key):
    ones = jnp.ones(3)
    base = {"w": jnp.ones((4, 3)), "bn": {"gamma": ones, statistic: ones}}
    model = quax_lora.loraify(base, rank=1, key=key, trainable=["bn"])
    assert set(quax_lora.summary(model).tensors) == {"w", "bn.gamma"}


def test_kernel_of_three_axes(key):
    model = {"kernel": jnp.ones((8, 2, 4))}
    model = quax_lora.loraify(model, rank=2, key=key, layout={"kernel": 0})
    assert sum(x.size for x in jax.tree.leaves(quax_lora.partition(model)[0])) == 32


def test_half_precision_base_has_float32_factors(key, normal, trained):
    base = normal(4, 3, dtype=jnp.bfloat16)
    w = trained(quax_lora.loraify(base, rank=2, key=key))
    assert w.a.dtype == w.b.dtype == jnp.float32
    assert w.aval().dtype == w.materialise().dtype == jnp.bfloat16
    for dtype in jnp.bfloat16, jnp.float32:
        x = jnp.ones(3, dtype)
        assert (w @ x).dtype == (base @ x).dtype
