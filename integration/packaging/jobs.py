"""A job for each package and each extra, as installed: `python jobs.py units optax`."""

import importlib
import importlib.util
import runpy
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import quax

# What a package brings without its extras. JAX itself needs scipy.
NEEDS = {"units": ["pint"], "sparse": [], "lora": ["safetensors"]}
EXTRAS = [
    "astropy",
    "cvxopt",
    "diffrax",
    "lineax",
    "matplotlib",
    "optax",
    "optimistix",
    "torch",
]


def check_alone(package):
    """Fail unless the package is installed with core, and no sibling or extra."""
    for name in ("quax", f"quax_{package}"):
        folder = Path(importlib.import_module(name).__file__).parent
        assert folder.is_relative_to(sys.prefix), f"{name} came from {folder}"
        assert (folder / "py.typed").exists(), f"{name} has no py.typed"
    names = [name for p, needs in NEEDS.items() for name in (f"quax_{p}", *needs)]
    present = [name for name in names + EXTRAS if importlib.util.find_spec(name)]
    assert present == [f"quax_{package}", *NEEDS[package]], present


def example(program, *arguments):
    """Run a program of `docs/examples`, from its copy in the working folder."""
    sys.path.insert(0, "examples")
    sys.argv = [program, *arguments]
    runpy.run_path(f"examples/{program}", run_name="__main__")


def units():
    from quax_units import Quantity

    total = quax.quaxify(jnp.add)(Quantity(1.0, "km"), Quantity(500.0, "m"))
    assert np.isclose(total.m_as("m"), 1500)


def units_astropy():
    import astropy.units as u

    from quax_units import Quantity

    assert Quantity(2.0 * u.km).to("m").to_astropy() == 2000 * u.m


def units_diffrax():
    example("orbit.py")


def units_matplotlib():
    from matplotlib.figure import Figure

    from quax_units import Quantity, setup_matplotlib

    setup_matplotlib()
    axes = Figure().subplots()
    axes.plot(Quantity([1.0, 2.0], "km"))
    (line,) = axes.plot(Quantity([500.0, 3000.0], "m"))
    assert np.allclose(line.get_ydata(orig=False), [0.5, 3])


def units_optax():
    import optax

    import quax_units
    from quax_units.optax import scaled

    length, area = quax_units.Quantity(1.0, "m"), quax_units.Quantity(1.0, "m^2")
    optimizer = scaled(optax.sgd(0.25), scales=length, loss_scale=area)
    gradient = quax_units.grad(lambda x: x**2)(length)
    update, _ = optimizer.update(gradient, optimizer.init(length), length)
    assert np.isclose(update.m_as("m"), -0.5)


def units_optimistix():
    import optimistix

    from quax_units import Quantity
    from quax_units.optimistix import root_find

    excess = lambda side, args: side**2 - Quantity(4.0, "m^2")
    root = root_find(excess, optimistix.Newton(1e-5, 1e-5), Quantity(1.0, "m"))
    assert np.isclose(root.value.m_as("m"), 2)


def laplacian(n):
    from quax_sparse import diags

    return diags([-1.0, 2.0, -1.0], [-1, 0, 1], shape=(n, n))


def sparse():
    example("sparse_solve.py", "--grid=30")


def sparse_diffrax():
    import diffrax

    from quax_sparse.diffrax import Rodas4

    term = diffrax.ODETerm(lambda t, y, args: -y)
    solution = diffrax.diffeqsolve(term, Rodas4(), 0, 1, 0.1, jnp.ones(3))
    assert np.allclose(solution.ys, np.exp(-1), atol=1e-4)


def sparse_fast():
    from quax_sparse import spsolve
    from quax_sparse._solve import cholmod

    assert cholmod.cvxopt is not None
    n = 100_000
    expected = np.arange(n, 0, -1) / (n + 1)
    assert np.allclose(spsolve(laplacian(n), np.eye(1, n)[0]), expected, atol=1e-5)


def sparse_lineax():
    import lineax

    from quax_sparse.lineax import SparseLU

    a, b = laplacian(3), jnp.ones(3)
    operator = lineax.FunctionLinearOperator(lambda x: a @ x, jax.eval_shape(lambda: b))
    solution = lineax.linear_solve(operator, b, SparseLU())
    assert np.allclose(solution.value, [1.5, 2, 1.5])


def lora():
    import equinox as eqx

    import quax_lora

    key, x = jax.random.key(0), jnp.ones(4)
    base = eqx.nn.Linear(4, 3, key=key)
    quax_lora.save_adapter(quax_lora.loraify(base, rank=2, key=key), "adapter")
    model = quax_lora.load_adapter(base, "adapter")
    assert np.allclose(quax.quaxify(model)(x), base(x))
    command = Path(sys.executable).with_name("quax-lora")
    subprocess.check_output([command, "finetune", "--help"])


def lora_optax():
    example("finetune.py")


def lora_torch():
    import torch

    from quax_lora.torch import from_torch

    module = torch.nn.Linear(4, 3)
    params, apply = from_torch(module)
    expected = module(torch.ones(4)).detach()
    assert np.allclose(apply(params, jnp.ones(4))["output"], expected, atol=1e-6)


if __name__ == "__main__":
    if len(sys.argv) == 2:
        check_alone(sys.argv[1])
    globals()["_".join(sys.argv[1:])]()
