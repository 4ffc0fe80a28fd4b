"""Running a torch module, such as any model of transformers, as a JAX function."""

import importlib.util as _util

for _name in "torch", "torchax", "transformers":
    if _util.find_spec(_name) is None:
        raise ModuleNotFoundError(
            f"quax_lora.torch needs {_name}. Install the extra: in a clone of Quax, "
            'pip install ./packages/quax-core "./packages/quax-lora[torch]"',
            name=_name,
        )

from ._torch.function import from_torch  # noqa: E402

__all__ = ["from_torch"]
