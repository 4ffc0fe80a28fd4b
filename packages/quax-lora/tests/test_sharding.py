"""Weights that are split over devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import quax
import quax_lora

IDS = np.array([[3, 0], [1, 5]])
variants = pytest.mark.parametrize("variant", ["lora", "dora", "nf4"])


def make_mesh(axis_type=AxisType.Auto):
    return jax.make_mesh((2, 2), ("x", "y"), (axis_type,) * 2)


@pytest.fixture
def sharded(key, normal, trained):
    def sharded(mesh, variant="lora", **options):
        base = jax.device_put(normal(8, 256, std=0.3), NamedSharding(mesh, P("x", "y")))
        if variant == "nf4":
            base = quax_lora.quantise(base, "nf4")
        model = quax_lora.loraify(
            {"kernel": base}, rank=2, key=key, dora=variant == "dora", **options
        )
        return trained(model)["kernel"]

    return sharded


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_factors_follow_the_weight(axis_type, sharded, tmp_path):
    fresh = sharded(make_mesh(axis_type), "dora")
    quax_lora.save_adapter({"kernel": fresh}, tmp_path)
    loaded = quax_lora.load_adapter({"kernel": fresh.base}, tmp_path)["kernel"]
    for w in (fresh, loaded):
        shards = [x.addressable_shards[0].data.shape for x in (w.a, w.b, w.magnitude)]
        assert shards == [(4, 2), (2, 128), (128,)]
        assert quax_lora.merge(w).sharding.is_equivalent_to(w.base.sharding, 2)


@variants
def test_sharding_constraint(variant, sharded, normal, matches_dense):
    mesh = make_mesh()
    other_way = NamedSharding(mesh, P("y", "x"))
    fn = lambda w, x: x @ jax.lax.with_sharding_constraint(w, other_way)
    matches_dense(fn, sharded(mesh, variant), normal(4, 8))


def split_both_ways(mesh, check_vma=True):
    return jax.shard_map(
        lambda w, x: jax.lax.psum(x @ w, "x"),
        mesh=mesh,
        in_specs=(P("x", "y"), P(None, "x")),
        out_specs=P(None, "y"),
        check_vma=check_vma,
    )


@pytest.mark.parametrize("variant", ["lora", "nf4"])
@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map(variant, check_vma, sharded, normal, matches_dense):
    mesh = make_mesh()
    matches_dense(
        split_both_ways(mesh, check_vma), sharded(mesh, variant), normal(4, 8)
    )


def test_shard_map_of_dora(sharded, normal, matches_dense, dense, close):
    mesh = make_mesh()
    w, x, specs = sharded(mesh, "dora"), normal(4, 8), (P(), P(None, "y"))
    by_outputs = jax.shard_map(
        jnp.matmul, mesh=mesh, in_specs=specs, out_specs=specs[1]
    )
    matches_dense(lambda w, x: by_outputs(x, w), w, x)
    # The norm needs every input, so splitting those forms the weight first.
    close(jax.jit(quax.quaxify(split_both_ways(mesh)))(w, x), x @ dense(w))
    assert len(quax.explain(split_both_ways(mesh))(w, x)) == 1


@variants
def test_shard_map_over_the_batch(variant, sharded, normal, matches_dense):
    mesh = make_mesh()
    fn = jax.shard_map(
        lambda w, x, ids: (x @ (w * x[0, 0]), w[ids]),
        mesh=mesh,
        in_specs=(P(), P("x"), P("y")),
        out_specs=(P("x"), P("y")),
    )
    matches_dense(lambda w, x: fn(w, x, IDS), sharded(mesh, variant), normal(4, 8))


def test_dora_cut_across_its_inputs_outside_quaxify_is_refused(sharded, normal):
    mesh = make_mesh()
    w = sharded(mesh, "dora")
    specs = jax.tree.map(lambda x: x.sharding.spec, w)
    fn = quax.quaxify(lambda w, x: jax.lax.psum(x @ w, "x"))
    with pytest.raises(ValueError, match="norm needs every input"):
        jax.shard_map(fn, mesh=mesh, in_specs=(specs, P("x")), out_specs=P("y"))(
            w, normal(8)
        )


@variants
def test_shardings_in_types(variant, sharded, normal, close):
    mesh = make_mesh(AxisType.Explicit)

    def uses(w, x, spec):
        heads = (2 * w).reshape(8, 4, 64)
        return (
            jnp.dot(x, w, out_sharding=spec("x", "y")),
            jnp.einsum("ihd,bi->bhd", heads, x, out_sharding=spec(None, "y")),
            jnp.dot(w.T, x.T, out_sharding=spec("y")),
            w.at[IDS].get(out_sharding=spec(None, None, "y")),
            x @ (jax.reshard(w, P(None, "x")) if spec() is not None else w),
        )

    def step(w, x, spec):
        trainable, frozen = quax_lora.partition(w)

        def loss(trainable):
            outs = quax.quaxify(uses)(quax_lora.combine(trainable, frozen), x, spec)
            return sum(jnp.sin(out).sum() for out in outs), outs

        return jax.grad(loss, has_aux=True)(trainable)

    x = np.asarray(normal(4, 8))
    with jax.set_mesh(mesh), quax.strict():
        w = sharded(mesh, variant)
        out = jax.jit(step, static_argnums=2)(w, x, P)
    close(out, jax.jit(step, static_argnums=2)(jax.device_get(w), x, lambda *_: None))


def test_dropout_with_shardings_in_types(sharded, key, normal, close):
    mesh = make_mesh(AxisType.Explicit)
    with jax.set_mesh(mesh):
        w = quax_lora.with_dropout(sharded(mesh, dropout=0.5), key)
        x = jax.device_put(normal(4, 8), P("y", "x"))
        out = jax.jit(quax.quaxify(lambda x, w: jnp.dot(x, w, out_sharding=P())))(x, w)
    close(out, normal(4, 8) @ jax.device_get(w))
