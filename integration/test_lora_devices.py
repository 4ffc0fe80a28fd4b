"""LoRA training on many devices and in many processes matches one device."""

import os
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from tolerance import assert_near

import quax
import quax_lora

RNG = np.random.default_rng(0)
SHAPES = {"up": (8, 16), "down": (16, 8)}
BASE = {
    k: {"kernel": RNG.standard_normal(s, np.float32) / 3} for k, s in SHAPES.items()
}
X, Y = RNG.standard_normal((2, 8, 8), np.float32)
REPLICATED = {"up": P(), "down": P()}
MEGATRON = {"up": P(None, "model"), "down": P("model", None)}


def mlp(params, x):
    return jnp.tanh(x @ params["up"]["kernel"]) @ params["down"]["kernel"]


def train(base, x, y, forward=mlp, **options):
    model = quax_lora.loraify(base, rank=2, key=jax.random.key(0), **options)
    trainable, frozen = quax_lora.partition(model)
    optimizer = optax.sgd(0.3, momentum=0.5)

    def loss(trainable, frozen, x, y):
        out = quax.quaxify(forward)(quax_lora.combine(trainable, frozen), x)
        return jnp.mean((out - y) ** 2)

    @jax.jit
    def run(trainable, frozen, x, y):
        def step(_, carry):
            updates, state = optimizer.update(
                jax.grad(loss)(carry[0], frozen, x, y), carry[1]
            )
            return optax.apply_updates(carry[0], updates), state

        return jax.lax.fori_loop(0, 5, step, (trainable, optimizer.init(trainable)))[0]

    with quax.strict():
        return quax_lora.combine(run(trainable, frozen, x, y), frozen)


def placed(mesh, specs):
    """The base split as `specs` says, and the data split over the "data" axis."""
    put = lambda x, spec: jax.device_put(x, NamedSharding(mesh, spec))
    base = {name: put(BASE[name], spec) for name, spec in specs.items()}
    return base, put(X, P("data")), put(Y, P("data"))


def make_mesh(shape, axis_type=AxisType.Auto):
    return jax.make_mesh(shape, ("data", "model"), (axis_type,) * 2)


@pytest.fixture(scope="module")
def one_device():
    model = train(BASE, X, Y)
    error = lambda params: np.mean((mlp(params, X) - Y) ** 2)
    assert error(quax_lora.merge(model)) < 0.9 * error(BASE)
    return model


def assert_same(model, expected):
    for x, y in zip(jax.tree.leaves(model), jax.tree.leaves(expected), strict=True):
        assert_near(x, y, of_largest=1e-5)


@pytest.mark.parametrize(
    ("shape", "specs"),
    [((4, 1), REPLICATED), ((1, 4), MEGATRON), ((2, 2), MEGATRON)],
    ids=["data", "tensor", "both"],
)
def test_parallel_training(shape, specs, one_device):
    model = train(*placed(make_mesh(shape), specs))
    assert_same(model, one_device)
    assert model["up"]["kernel"].b.addressable_shards[0].data.shape == (
        2,
        16 // shape[1],
    )


def test_with_shard_map(one_device):
    mesh = make_mesh((2, 2))
    forward = jax.shard_map(
        lambda params, x: jax.lax.psum(mlp(params, x), "model"),
        mesh=mesh,
        in_specs=(MEGATRON, P("data")),
        out_specs=P("data"),
    )
    assert_same(train(*placed(mesh, MEGATRON), forward), one_device)


def test_with_shardings_in_types(one_device):
    def forward(params, x):
        hidden = jnp.tanh(x @ params["up"]["kernel"])
        return jnp.dot(hidden, params["down"]["kernel"], out_sharding=P("data"))

    mesh = make_mesh((2, 2), AxisType.Explicit)
    with jax.set_mesh(mesh):
        model = train(*placed(mesh, MEGATRON), forward)
    assert_same(model, one_device)


@pytest.mark.sweep
def test_two_processes(one_device, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    # A proxy would take the processes' traffic away from loopback.
    env = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    env["PYTHONPATH"] = os.pathsep.join(sys.path)
    processes = [
        subprocess.Popen(
            [sys.executable, __file__, address, str(index), tmp_path],
            env=env,
            stdout=subprocess.PIPE,
            text=True,
        )
        for index in range(2)
    ]
    try:
        outputs = [process.communicate(timeout=240)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0]
    assert ["wrote the adapter" in output for output in outputs] == [True, False]
    assert_same(quax_lora.load_adapter(BASE, tmp_path), one_device)


def run_process(address, index, folder):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(address, 2, int(index), coordinator_bind_address=address)

    def report_writes(event, args):
        if event == "os.rename" and str(args[1]).endswith("adapter_model.safetensors"):
            print("wrote the adapter")

    sys.addaudithook(report_writes)
    # The "model" axis spans the processes, so neither holds the whole adapter.
    mesh = jax.make_mesh((2, 2), ("model", "data"), (AxisType.Auto,) * 2)
    base, x, y = placed(mesh, MEGATRON)
    model = train(base, x, y)
    assert not model["up"]["kernel"].b.is_fully_addressable
    quax_lora.save_adapter(model, folder)
    same = jax.jit(lambda *models: optax.tree.norm(optax.tree.sub(*models)) == 0)
    assert same(quax_lora.load_adapter(base, folder), model)


if __name__ == "__main__":
    run_process(*sys.argv[1:])
