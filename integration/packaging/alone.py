"""Fail unless one domain package is installed, without its siblings' needs."""

import importlib
import importlib.util
import sys
from pathlib import Path

# scipy is missing from this table because JAX itself needs it.
MODULES = {
    "units": ["quax_units", "pint", "diffrax"],
    "sparse": ["quax_sparse"],
    "lora": ["quax_lora", "safetensors", "optax"],
}

(wanted,) = sys.argv[1:]
for name in ("quax", f"quax_{wanted}"):
    folder = Path(importlib.import_module(name).__file__).parent
    assert folder.is_relative_to(sys.prefix), f"{name} came from {folder}"
    assert (folder / "py.typed").exists(), f"{name} has no py.typed"
for package, modules in MODULES.items():
    present = [name for name in modules if importlib.util.find_spec(name)]
    assert present == (modules if package == wanted else []), present
