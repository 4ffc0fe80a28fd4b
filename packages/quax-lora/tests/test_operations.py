"""Uses of one weight that stay factored, against the dense weight."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from tolerance import assert_near

import quax
import quax.testing
import quax_lora
from quax_lora import LoraArray

IDS = np.array([[3, 0, 3], [1, 5, 2]])


def use(w):
    """Consume a matrix or kernel through a product, as a layer would."""
    x = np.cos(np.arange(3 * w.shape[0], dtype=np.float32)).reshape(3, -1)
    return jnp.tensordot(x.astype(w.dtype), w, 1)


# Functions of a (6, 8) weight and of x, of shape (3, 6).
MATRIX = {
    "on the right": lambda w, x: x @ w,
    "on the left": lambda w, x: w.T @ x.T,
    "from the output side": lambda w, x: w @ jnp.tile(x[0, :4], 2),
    "full contraction": lambda w, x: jnp.einsum("io,io", w, jnp.ones((6, 8)) * x[0, 0]),
    "input as a batch axis": lambda w, x: jnp.einsum("io,bi->ibo", w, x),
    "sum": lambda w, x: (w.sum(0), jnp.einsum("io,bi->b", w, x)),
    "outer product": lambda w, x: lax.dot_general(x[0], w, (((), ()), ((), ()))),
    "with itself": lambda w, x: x @ (w @ w.T),
    "nested jit": lambda w, x: jax.jit(lambda w: jax.jit(jnp.dot)(x, w))(w),
    "checkpoint": lambda w, x: jax.checkpoint(lambda w: jnp.tanh(x @ w))(w),
    "cond": lambda w, x: lax.cond(x[0, 0] > 0, lambda: x @ w, lambda: -x @ w),
    "closed over by scan": lambda w, x: lax.scan(lambda c, r: (c, r @ w), 0, x)[1],
    "vmap": lambda w, x: jax.vmap(lambda row: row @ w)(x),
    "gradient in the input": lambda w, x: jax.grad(lambda x: jnp.sin(x @ w).sum())(x),
    "lookup": lambda w, x: w[IDS],
    "lookup of columns": lambda w, x: jnp.take(w, IDS, axis=1),
    "lookup of entries": lambda w, x: w[IDS[0], IDS[1]],
    "lookup along an axis": lambda w, x: jnp.take_along_axis(
        w, np.tile(IDS, (3, 1)), 1
    ),
    "lookup with a fill": lambda w, x: w.at[IDS * 2].get(mode="fill", fill_value=7),
    "lookup with clipping": lambda w, x: w.at[IDS * 2].get(mode="clip"),
    "tied head": lambda w, x: jnp.tanh(w[IDS]) @ w.T,
    "one row": lambda w, x: jnp.tanh(w[4]),
    "one traced row": lambda w, x: jnp.tanh(w[jnp.argmax(x[0])]),
    "split": lambda w, x: [x @ part for part in jnp.split(w, [2, 5], axis=1)],
    "split of inputs": lambda w, x: [use(part) for part in jnp.split(w, 2)],
    "strided slice": lambda w, x: use(w[1::2, ::3]),
    "reversed": lambda w, x: x @ w[::-1, ::-1],
    "dynamic slice": lambda w, x: use(
        lax.dynamic_slice(w, (jnp.argmax(x[0]), 3), (4, 2))
    ),
    "reshape into heads": lambda w, x: jnp.einsum("bi,ihd->bhd", x, w.reshape(6, 2, 4)),
    "reshape of inputs": lambda w, x: use(w.reshape(2, 3, 1, 8)),
    "new axis": lambda w, x: x @ jnp.broadcast_to(w, (2, 6, 8)),
    "multiple": lambda w, x: x @ (-(3 * w) / 7),
    "traced multiple": lambda w, x: x @ (w * x[0, 0]),
    "multiple of each output": lambda w, x: (w * jnp.tile(x[0, :4], 2))[IDS],
    "multiple, from the output side": lambda w, x: (x @ w) @ (w * x[0, 0]).T,
    "multiple, then part of the outputs": lambda w, x: jnp.einsum(
        "ihd,d->ih", (w * x[0, 0]).reshape(6, 2, 4), x[1, :4]
    ),
}


@pytest.mark.parametrize("name", MATRIX)
def test_matrix(name, weight, normal, matches_dense):
    matches_dense(MATRIX[name], weight((6, 8)), normal(3, 6))


def test_matrix_with_dora(weight, normal, matches_dense):
    every_use = lambda w, x: {name: fn(w, x) for name, fn in MATRIX.items()}
    matches_dense(every_use, weight((6, 8), dora=True), normal(3, 6))


def test_matrix_stored_the_other_way_round(weight, normal, matches_dense):
    every_use = lambda w, x: [
        fn(w, x) for name, fn in MATRIX.items() if "each output" not in name
    ]
    matches_dense(every_use, weight((6, 8), in_axes=1), normal(3, 6))


def layer(x, w):
    return jnp.tanh(x @ w), None


# Functions of four stacked (6, 6) weights and of x, of shape (3, 6).
STACKED = {
    "scan": lambda w, x: lax.scan(layer, x, w)[0],
    "reversed scan with checkpoint": lambda w, x: lax.scan(
        jax.checkpoint(layer), x, w, reverse=True
    )[0],
    "index": lambda w, x: x @ w[2] @ w[-1],
    "iteration": lambda w, x: [x @ one for one in w],
    "unstack": lambda w, x: [x @ one for one in jnp.unstack(w)],
    "fori_loop": lambda w, x: lax.fori_loop(0, 4, lambda i, x: layer(x, w[i])[0], x),
    "experts": lambda w, x: jnp.einsum("bi,bio->bo", x, w[IDS[0]]),
    "experts under vmap": lambda w, x: jax.vmap(lambda i, r: r @ w[i])(IDS[0], x),
    "experts with a fill": lambda w, x: x @ w.at[IDS[1]].get(mode="fill", fill_value=2),
    "vmap": lambda w, x: jax.vmap(lambda w: x @ w)(w),
    "vmap of a lookup": lambda w, x: jax.vmap(lambda w, i: w[i])(w[:2], IDS),
    "sum over layers": lambda w, x: jnp.einsum("bi,lio->bo", x, w),
    "layers in the middle": lambda w, x: use(w.transpose(1, 0, 2)),
    "regrouped": lambda w, x: x @ w.reshape(2, 2, 6, 6)[1, 0],
    "through a scan's ys": lambda w, x: x @ lax.scan(lambda c, w: (c, w.T), 0, w)[1],
}


@pytest.mark.sweep
@pytest.mark.parametrize("dora", [False, True], ids=["lora", "dora"])
def test_stacked(dora, weight, normal, matches_dense):
    every_use = lambda w, x: {name: fn(w, x) for name, fn in STACKED.items()}
    matches_dense(every_use, weight((4, 6, 6), 1, 0, dora=dora), normal(3, 6))


def test_stacked_layers_scan_outside_quaxify(weight, normal, dense, close):
    w, x = weight((4, 6, 6), 1, 0, dora=True), normal(3, 6)
    with quax.strict():
        out = lax.scan(quax.quaxify(layer), x, w)[0]
    close(out, lax.scan(layer, x, dense(w))[0])


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(12))
def test_random_dot_general(seed, weight, normal, matches_dense):
    rng = np.random.default_rng(seed)
    shape = tuple(map(int, rng.permutation([2, 3, 4, 5])))
    roles = rng.permutation(["i", "o", *rng.choice(list("bio"), 2)])
    axes = lambda kinds, kind: tuple(i for i in range(4) if kinds[i] == kind)
    w = weight(shape, axes(roles, "i"), axes(roles, "b"), dora=seed % 3 == 0)
    uses = rng.choice(["summed", "batch", "free"], 4)
    summed, batch = axes(uses, "summed")[::-1], axes(uses, "batch")
    order = [-1, *summed, *batch]
    rng.shuffle(order)
    x = normal(*(2 if axis < 0 else shape[axis] for axis in order)) / 3
    on_x = [tuple(map(order.index, group)) for group in (summed, batch)]

    def both_sides(w, x):
        return (
            lax.dot_general(w, x, ((summed, on_x[0]), (batch, on_x[1]))),
            lax.dot_general(x, w, ((on_x[0], summed), (on_x[1], batch))),
        )

    matches_dense(both_sides, w, x)


def conv(x, w, **options):
    options = {"window_strides": (1, 1), "padding": "SAME"} | options
    return lax.conv_general_dilated(x, w, **options)


# The kernel's shape and input axes, the input's shape, and the options.
CONVOLUTIONS = {
    "OIHW": ((6, 4, 3, 2), (1, 2, 3), (2, 4, 5, 5), {"window_strides": (2, 1)}),
    "HWIO, dilated": (
        (3, 2, 4, 6),
        (0, 1, 2),
        (2, 5, 5, 4),
        {"dimension_numbers": ("NHWC", "HWIO", "NHWC"), "rhs_dilation": (2, 1)},
    ),
    "grouped": ((6, 2, 3, 3), (1, 2, 3), (2, 4, 5, 5), {"feature_group_count": 2}),
    "depthwise": ((4, 1, 3, 3), (1, 2, 3), (2, 4, 5, 5), {"feature_group_count": 4}),
    "batch groups": ((6, 4, 3, 3), (1, 2, 3), (2, 4, 5, 5), {"batch_group_count": 2}),
    "one output": ((1, 4, 3, 3), (1, 2, 3), (2, 4, 5, 5), {}),
    "pointwise": ((6, 4, 1, 1), (1, 2, 3), (2, 4, 5, 5), {}),
    "inputs as outputs": (
        (6, 2, 3, 3),
        (0, 2, 3),
        (2, 4, 5, 5),
        {"feature_group_count": 2},
    ),
}


@pytest.mark.sweep
@pytest.mark.parametrize("dora", [False, True], ids=["lora", "dora"])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution(name, dora, weight, normal, matches_dense):
    shape, in_axes, x_shape, options = CONVOLUTIONS[name]
    w = weight(shape, in_axes, dora=dora)
    matches_dense(lambda w, x: conv(x, w, **options), w, normal(*x_shape) / 3)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_cast(dtype, weight, normal, matches_dense):
    fn = lambda w, x: (x.astype(dtype) @ w.astype(dtype), w.astype(dtype)[IDS])
    matches_dense(fn, weight((6, 8)), normal(3, 6), tolerance=2e-2)


def test_cast_to_eight_bits_rounds_the_sum(weight, dense, close):
    fn = lambda w: w.astype(jnp.float8_e4m3fn).astype(jnp.float32)
    close(quax.quaxify(fn)(weight((6, 8))), fn(dense(weight((6, 8)))), 0)


@pytest.mark.sweep
def test_passes_the_checks_of_any_value(weight):
    quax.testing.check_value(weight((6, 8)), [use])


def test_small_multiple_does_not_overflow_in_float16():
    w = LoraArray(jnp.full((2, 1), 3e4, "float16"), jnp.ones((2, 1)), jnp.ones((1, 1)))
    out = quax.quaxify(lambda w: jnp.full(2, 8, "float16") @ (w / 1024))(w)
    assert_near(out, [468.75], rtol=1e-3)


def test_complex_input(weight, normal, dense):
    w, x = weight((6, 8)), normal(3, 6) * (1 + 2j)
    assert_near(x @ w, x @ dense(w), of_largest=1e-5)


def test_strict_promotion_modes(weight, normal, dense, close):
    w = weight((6, 8), dtype=jnp.bfloat16, dora=True)
    x = normal(3, 6, dtype=jnp.bfloat16)
    fn = lambda w: (x @ (2 * w), w[IDS])
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        out = jax.jit(quax.quaxify(fn))(w)
    close(out, fn(dense(w)), 2e-2)


OTHERS = {
    "tanh": jnp.tanh,
    "add": lambda w: w + 1,
    "reshape": lambda w: w.reshape(8, 6),
    "mul": lambda w: w * jnp.arange(6.0)[:, None],
    "convert_element_type": lambda w: w.astype(jnp.int32),
    "reduce_max": jnp.max,
}


@pytest.mark.parametrize("primitive", OTHERS)
def test_anything_else_materialises_and_is_shown(primitive, weight, dense, close):
    w, fn = weight((6, 8)), OTHERS[primitive]
    close(quax.quaxify(fn)(w), fn(dense(w)))
    [entry] = quax.explain(fn)(w)
    assert "LoraArray" in str(entry) and primitive in str(entry)


def test_position_embeddings_may_be_sliced(key, normal, trained, matches_dense):
    model = trained(quax_lora.loraify({"embedding": normal(9, 4)}, rank=2, key=key))
    matches_dense(lambda m, x: x + m["embedding"][None, :3], model, normal(2, 3, 4))


@pytest.mark.parametrize("name", ["on the right", "lookup", "traced multiple", "tanh"])
def test_base_gets_no_gradient(name, weight, normal):
    fn = MATRIX.get(name, lambda w, x: jnp.tanh(w))
    loss = lambda w: quax.quaxify(fn)(w, normal(3, 6)).sum()
    grad = jax.grad(loss)(weight((6, 8), dora=True))
    assert not np.any(grad.base) and np.any(grad.a) and np.any(grad.magnitude)


def test_step_holds_nothing_of_the_weights_size(weight, normal):
    trainable, frozen = quax_lora.partition(weight((512, 768)))

    def loss(trainable, frozen, x):
        w = quax_lora.combine(trainable, frozen)
        return quax.quaxify(lambda w: jnp.tanh(x @ (2 * w)).sum())(w)

    step = jax.jit(jax.grad(loss)).lower(trainable, frozen, normal(4, 512)).compile()
    assert step.memory_analysis().temp_size_in_bytes < frozen.nbytes / 4
    assert step.cost_analysis()["flops"] < 1.2 * 2 * 4 * frozen.size


@pytest.mark.parametrize("dora", [False, True], ids=["lora", "dora"])
def test_custom_derivative_rule(dora, weight, normal, dense, close):
    @jax.custom_vjp
    def product(x, w):
        return x @ w

    product.defvjp(lambda x, w: (x @ w, x), lambda x, g: (None, 7 * x.T @ g))
    w, x = weight((6, 8), dora=dora), normal(3, 6)
    grad = jax.grad(lambda w: quax.quaxify(product)(x, w).sum())(w)
    wanted = jax.grad(lambda w: 7 * (x @ dense(w)).sum())(w)
    close((grad.a, grad.b), (wanted.a, wanted.b))


def test_dora_on_a_zero_weight_still_trains(key, normal):
    model = quax_lora.loraify(jnp.zeros((4, 3)), rank=2, dora=True, key=key)
    grad = jax.grad(lambda w: (w @ normal(3)).sum())(model)
    assert np.all(np.isfinite(grad.magnitude)) and np.all(np.abs(grad.b) > 0)


def test_scan_over_a_dora_weights_inputs(weight, dense, close):
    fn = lambda w: lax.scan(lambda c, row: (c, jnp.tanh(row)), 0, w)[1]
    for w in weight((6, 8), dora=True), weight((6, 8), 1, dora=True), weight((6, 8)):
        close(quax.quaxify(fn)(w), fn(dense(w)))
