"""Running a torch module, such as any model of transformers, as a JAX function."""

import importlib.util

if missing := [x for x in ("torch", "torchax") if not importlib.util.find_spec(x)]:
    raise ModuleNotFoundError(
        f"quax_lora.torch needs {' and '.join(missing)}. Install the extra, with "
        '`pip install "./packages/quax-lora[torch]"` in a clone of Quax.',
        name=missing[0],
    )

from ._function import from_torch

__all__ = ["from_torch"]
