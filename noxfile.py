# /// script
# requires-python = ">=3.11"
# dependencies = ["nox[uv]>=2025.5"]
# ///
"""Everything that can be run here: `python noxfile.py --list`.

Needs only Python and pip. Without nox, it installs nox under `.nox/` and starts again.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent


def interpreter(environment):
    return Path(environment, "Scripts/python.exe" if os.name == "nt" else "bin/python")


def bootstrap():
    environment = (
        ROOT / ".nox" / f"nox-{sys.version_info.major}.{sys.version_info.minor}"
    )
    python, ready = interpreter(environment), environment / "ready"
    if not ready.exists():
        print("Installing nox and uv under .nox/ ...", flush=True)
        venv.create(environment, with_pip=True, clear=True)
        subprocess.run(
            [python, "-m", "pip", "install", "-q", "nox[uv]>=2025.5"], check=True
        )
        ready.touch()
    sys.exit(subprocess.run([python, __file__, *sys.argv[1:]]).returncode)


try:
    import nox
    import uv
except ImportError:
    bootstrap()

UV = uv.find_uv_bin()
nox.options.default_venv_backend = "uv"
nox.options.reuse_venv = "yes"
nox.options.error_on_missing_interpreters = True
nox.options.sessions = ["tests", "lint"]
# Without bytecode, each of the many processes here would compile JAX's source anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def project(name):
    """The table `[project]` of one of the packages."""
    path = ROOT / f"packages/quax-{name}/pyproject.toml"
    return tomllib.loads(path.read_text("utf-8"))["project"]


def sync(session, *groups):
    """Install the locked workspace and these dependency groups."""
    location = session.virtualenv.location
    session.run_install(
        *(
            UV,
            "sync",
            "--quiet",
            "--locked",
            "--no-default-groups",
            f"--python={location}",
        ),
        *(f"--group={group}" for group in groups),
        env={"UV_PROJECT_ENVIRONMENT": location},
        external=True,
    )


def side_environment(session, name, *requirements):
    """The interpreter of an environment that must stay apart from the session's."""
    folder = Path(session.virtualenv.location).parent / name
    python = interpreter(folder)
    if not python.exists():
        session.run("python", "-m", "venv", folder)
    install = python, "-m", "pip", "install", "-q", "--no-compile"
    session.run(*install, *requirements, external=True)
    return str(python)


WORKERS = "--numprocesses=auto", "--maxprocesses=4", "--dist=worksteal"


def run_tests(session, *options, paths=()):
    session.run("python", "-c", "import jax; print('jax', jax.__version__)")
    session.env["OPENBLAS_NUM_THREADS"] = "1"  # The workers keep the cores busy.
    session.run("pytest", "-q", *WORKERS, *options, *(session.posargs or paths))


@nox.session
def demo(session):
    """Run the three example jobs at a small size."""
    sync(session, "examples")
    for program, *arguments in (
        ["orbit.py"],
        ["finetune.py"],
        ["sparse_solve.py", "--grid=100"],
    ):
        session.run("python", f"docs/examples/{program}", *arguments)


@nox.session
def tests(session):
    """Run all but the long tests. Choose an interpreter with `--force-python 3.12`."""
    sync(session, "test")
    # With arguments, such as a file or `-k name`, run whatever those select.
    run_tests(session, *([] if session.posargs else ["-m", "not sweep"]))


@nox.session
def sweeps(session):
    """Run the long tests: random programs, tables of functions, the manual's pages."""
    sync(session, "test")
    run_tests(session, "-m", "sweep")


@nox.session(name="tests-jax-0.11", python="3.12")
def tests_between(session):
    """Run the test suite on the JAX release between the two that are locked."""
    sync(session, "test")
    session.install("--quiet", "jax==0.11.*", "jaxlib==0.11.*", "flax")
    run_tests(session)


@nox.session(name="tests-newest", python="3.12")
def tests_newest(session):
    """Run the suite on the newest JAX that core admits, without the tests of Flax."""
    sync(session, "test")
    (jax,) = (x for x in project("core")["dependencies"] if x.startswith("jax"))
    session.install("--quiet", "--upgrade-package=jax", jax)
    session.run(UV, "pip", "uninstall", "--quiet", "flax", external=True)
    run_tests(session, "--without=flax")


@nox.session(python="3.12")
def released(session):
    """Run the previous release's manual, less the blocks that the changelog names."""
    sync(session, "test")
    run_tests(session, paths=["integration/released/check_manual.py"])


@nox.session(python="3.12")
def upgrades(session):
    """Run core's tests with the flags on that a later JAX will make the default."""
    sync(session, "test")
    flags = "JAX_CUSTOM_JVP3", "JAX_CUSTOM_VJP3", "JAX_REMAT3"
    session.env.update(dict.fromkeys(flags, "1"))
    run_tests(session, paths=["packages/quax-core/tests"])
    # JAX's own `scan3` has no `grad` or `vmap` yet, and gives wrong answers under
    # `jit`. So it is on only for tests whose reference needs no compiled loop.
    session.env["JAX_SCAN3"] = "1"
    features = "error_if", "fills", "function_matching", "gradients", "upgrade_flags"
    run_tests(session, paths=[f"integration/test_core_{name}.py" for name in features])


@nox.session(python="3.12")
def outside(session):
    """Run a sample of optax's and JAX's tests under `quaxify`. `QUAX_SEED` picks it."""
    sync(session, "test")
    paths = (
        ROOT / "integration/outside",
        ROOT / "packages/quax-core/tests",
        ROOT / "tests",
    )
    session.env["PYTHONPATH"] = os.pathsep.join(map(str, paths))
    pytest = "python", "-m", "pytest", "-q", "--tb=short"
    session.run(*pytest, "integration/outside/check_harnesses.py")

    # The source distributions of Equinox and lineax leave their tests out.
    program = "import optax; print(optax.__version__)"
    version = session.run("python", "-c", program, silent=True).strip()
    with tempfile.TemporaryDirectory() as scratch, session.chdir(scratch):
        download = "download", "-q", "--no-deps", "--no-binary=optax"
        pip = sys.executable, "-m", "pip"
        session.run(*pip, *download, f"optax=={version}", external=True)
        shutil.unpack_archive(f"optax-{version}.tar.gz", filter="data")
        session.chdir(f"optax-{version}")
        pytest += "-p", "under_quaxify", "--passing=passing.txt", "optax"
        pytest += ("--ignore=optax/_src/lbfgs_test.py",)  # It needs scikit-learn.
        bare = "--mode=bare", *session.posargs
        session.run(*pytest, *bare, success_codes=[0, 1], silent=True)
        for mode in ("plain", "boxed"):
            session.run(*pytest, f"--mode={mode}")


@nox.session(python="3.12")
def lint(session):
    """Run ruff on all code, and import-linter and pyright on the source."""
    sync(session, "lint")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("lint-imports", "--no-cache")
    session.run("pyright", "--pythonpath", interpreter(session.virtualenv.location))


@nox.session
def docs(session):
    """Build the manual into site/, failing on any warning."""
    sync(session, "docs")
    session.run("zensical", "build", "--clean", "--strict")


TORCH = "torch==2.13.0"


def torch_environment(session):
    """An interpreter with PEFT, and the lowest versions that `[torch]` admits.

    pip installs it, and so finds a local CPU build of torch.
    """
    declared = project("lora")["optional-dependencies"]["torch"]
    lowest = [requirement.replace(">=", "==") for requirement in declared]
    ours = "--editable=packages/quax-core", "--editable=packages/quax-lora[optax,torch]"
    return side_environment(session, "torch", *lowest, "peft==0.22.0", *ours, "pytest")


@nox.session(python="3.12")
def bench(session):
    """Print every speed and memory ratio. Name some: `-- core sparse solvers`."""
    sync(session, "test")
    for name in session.posargs or ("core", "units", "sparse", "solvers", "lora"):
        options = []
        if name == "core":
            version = "import jax; print(jax.__version__)"
            jax = "jax==" + session.run("python", "-c", version, silent=True).strip()
            python = side_environment(session, "pypi-quax", "quax==0.4.6", jax)
            options = ["--pypi-python", python]
        elif name == "lora" and (python := interpreter(ROOT / ".nox/torch")).exists():
            options = ["--peft-python", python]
        # A second BLAS thread only slows scipy's sparse factorisation down.
        env = {"OPENBLAS_NUM_THREADS": "1"} if name == "solvers" else {}
        script = f"integration/benchmarks/bench_{name}.py"
        session.run("python", script, *options, env=env)


@nox.session(python="3.11")
def peft(session):
    """Check `from_torch`, the command and adapters against torch and real PEFT.

    With `-- -m sweep`: every family, and real weights from the Hub.
    """
    checks = sorted(Path("integration/peft").glob("check_*.py"))
    pytest = torch_environment(session), "-m", "pytest", "-q", *checks
    session.run(*pytest, *(session.posargs or ["-m", "not sweep"]), external=True)


@nox.session(name="bench-torch", python="3.11")
def bench_torch(session):
    """Time a training step of five models from the Hub, beside PEFT's."""
    script = "integration/benchmarks/bench_torch.py"
    session.run(torch_environment(session), script, *session.posargs, external=True)


@nox.session
@nox.parametrize("source", ["wheels", "git"])
@nox.parametrize("installer", ["pip", "uv"])
def install(session, installer, source):
    """Install each package with core alone, then each extra, and run a job for each.

    It works outside the checkout. The extra `[torch]` is large: add it with `-- torch`.
    """
    with tempfile.TemporaryDirectory() as scratch, session.chdir(scratch):
        shutil.copytree(ROOT / "docs/examples", "examples")
        if source == "wheels":
            build = "build", "-q", "--all-packages", "--wheel", "--project", ROOT
            session.run(UV, *build, "--out-dir", Path(scratch, "wheels"), external=True)

        def requirement(name, extra=None):
            extras = f"[{extra}]" if extra else ""
            if source == "wheels":
                (wheel,) = Path(scratch).glob(f"wheels/quax_{name}-*.whl")
                return f"{wheel}{extras}"
            folder = f"subdirectory=packages/quax-{name}"
            # Older versions of pip reject a URL with no host.
            url = ROOT.as_uri().replace("file:///", "file://localhost/")
            return f"quax-{name}{extras} @ git+{url}#{folder}"

        for name in ("units", "sparse", "lora"):
            python = interpreter(Path(scratch, name))
            session.run("python", "-m", "venv", "--without-pip", name)
            if installer == "pip":
                pip = sys.executable, "-m", "pip", "--python", python
                command = *pip, "install", "-q", "--no-compile"
            else:
                command = UV, "pip", "install", "-q", "--exact", "--python", python
            # From a git URL, uv finds core by itself.
            core = [] if (installer, source) == ("uv", "git") else [requirement("core")]
            for extra in (None, *project(name)["optional-dependencies"]):
                if extra == "torch" and "torch" not in session.posargs:
                    continue
                pins = [TORCH] if extra == "torch" else []
                wanted = requirement(name, extra), *core, *pins
                session.run(*command, *wanted, external=True)
                job = ROOT / "integration/packaging/jobs.py", name
                session.run(python, *job, *([extra] if extra else []), external=True)


if __name__ == "__main__":
    nox.main()
