"""`from_torch`: a torch module as arrays and a pure function."""
# pyright: reportMissingImports=false

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers

import quax

from .._base.types import PyTree, Weight
from .._model.origin import Name, Origin
from .._model.sites import listing
from .arrays import sharing_memory, to_jax
from .describe import describe, named_tensors, skeleton_of, watcher_of
from .environment import LOCK, Environment


def from_torch(
    module: torch.nn.Module,
) -> tuple[dict[str, jax.Array], Callable[..., dict[str, PyTree]]]:
    """A torch module as a dict of arrays and a pure JAX function.

    Args:
        module: Any `torch.nn.Module`, such as a model of transformers. It stays usable.
            On the CPU it shares its memory with the arrays, until something writes to
            it. Neither result refers to it, so it can be deleted.

    Returns:
        `(params, apply)`. `params` has the module's `state_dict`, with a tied tensor
            once. Its keys are strings that also know each tensor's layer and ties,
            through `jit`, `tree.map` and pickle; keys read from a file do not.

            `apply(params, *args, key=None, **kwargs)` calls the module on arrays. Under
            `jit`, close over any that it reads in Python, such as `image_grid_thw`. It
            returns a dict of the outputs, such as `"logits"`, without any cache; a bare
            tensor or tuple is under `"output"`. A `key` runs the module in training
            mode, with its dropout on. Keep the buffers that this changes with
            `frozen = frozen | result["batch_stats"]`.
    """
    if not isinstance(module, torch.nn.Module):
        raise TypeError(
            f"`from_torch` takes a torch.nn.Module, got {type(module).__name__}. Load "
            "a model first, as with transformers.AutoModel.from_pretrained(name)."
        )
    tensors = named_tensors(module)
    for name, x in tensors.items():
        is_parameter = isinstance(x, torch.nn.Parameter)
        if x.is_meta or (is_parameter and not x.is_floating_point()):
            raise ValueError(
                f"{name!r} is {x.dtype} on the device {x.device}. Load the model whole "
                "and unquantised, and then use `quax_lora.quantise` on the params."
            )
    origin = describe(module)
    tied = {name for facts in origin.tensors.values() for name in facts.ties}
    params: dict[str, jax.Array] = {
        Name(name).of(origin): sharing_memory(tensors[name])
        for name in origin.tensors
        if name not in tied
    }
    # A state_dict leaves out what follows from the config, such as rotary frequencies.
    constants = {
        k: sharing_memory(x) for k, x in tensors.items() if k not in origin.tensors
    }
    run = _Runner(skeleton_of(module, "grouped_mm"), origin, constants)

    def apply(
        params: Mapping[str, Weight],
        *args: PyTree,
        key: jax.Array | None = None,
        **kwargs: PyTree,
    ) -> dict[str, PyTree]:
        run.check_names(params)
        has_values = any(map(quax.is_value, params.values()))
        args, kwargs = jax.tree.map(_as_array, (args, kwargs), is_leaf=quax.is_value)
        return (quax.quaxify(run) if has_values else run)(params, args, kwargs, key)

    return params, apply


def _as_array(x: PyTree) -> PyTree:
    if isinstance(x, Mapping):  # Such as a tokenizer's result, which is no pytree.
        return jax.tree.map(_as_array, dict(x))
    if isinstance(x, torch.Tensor):
        return to_jax(x.clone())
    with jax.ensure_compile_time_eval():
        return jnp.asarray(x) if isinstance(x, np.ndarray | np.generic) else x


class _Runner:
    """Calls the skeleton of a module, with JAX's arrays for its tensors."""

    def __init__(
        self, skeleton: torch.nn.Module, origin: Origin, constants: dict[str, jax.Array]
    ) -> None:
        self.skeleton, self.origin, self.constants = skeleton, origin, constants
        self.watcher = watcher_of(skeleton, origin.tensors, origin.seen)
        self.leaders = {name: name for name in origin.tensors}
        for name, facts in origin.tensors.items():
            self.leaders |= dict.fromkeys(facts.ties, name)
        self.templates = named_tensors(skeleton)
        is_model = isinstance(skeleton, transformers.PreTrainedModel)
        self.env = Environment(has_layer_drop=is_model)
        for part in skeleton.modules():
            # torch's checkpoints are for its own autograd, and SpecAugment draws its
            # masks from NumPy, which `jit` would do only once.
            config = getattr(part, "config", None)
            for owner, flag in (
                (part, "gradient_checkpointing"),
                (config, "apply_spec_augment"),
            ):
                if getattr(owner, flag, False):
                    setattr(owner, flag, False)
        takes = inspect.signature(skeleton.forward).parameters
        self.defaults = (
            {"use_cache": False} if is_model and "use_cache" in takes else {}
        )

    def check_names(self, params: Mapping[str, Weight]) -> None:
        if not isinstance(params, Mapping):
            raise TypeError(
                f"`apply` takes the dict of params first, got {type(params).__name__}."
            )
        missing = set(self.leaders.values()) - set(params)
        unknown = set(params) - set(self.leaders)
        for problem, names in ("lack", missing), ("have unknown entries", unknown):
            if names:
                raise ValueError(
                    f"`apply` takes the dict that `from_torch` gave with it. These "
                    f"params {problem}:{listing(sorted(names), most=5)}"
                )

    def checked(self, name: str, x: jax.Array | None) -> jax.Array:
        template = self.templates[name]
        if x is None or quax.typeof(x).dtype == jax.dtypes.float0:
            raise ValueError(f"The params lack {name!r}. `combine` their halves first.")
        is_count = name.endswith("num_batches_tracked")
        is_float = jnp.issubdtype(x.dtype, jnp.floating)
        if is_float and not (template.is_floating_point() or is_count):
            raise ValueError(
                f"{name!r} holds {template.dtype} in the module, and {x.dtype} here, "
                "which may have rounded it. Cast only the floating-point params."
            )
        return _as_array(x)

    def __call__(
        self,
        params: PyTree,
        args: PyTree,
        kwargs: PyTree,
        key: jax.Array | None,
    ) -> dict[str, PyTree]:
        env = self.env
        arrays = {name: self.checked(name, x) for name, x in params.items()}
        own = env.j2t_iso(self.constants | arrays)
        # A tied name may have an entry of its own, which unties it.
        tensors = {name: own[leader] for name, leader in self.leaders.items()} | own
        args, kwargs = env.j2t_iso((args, self.defaults | kwargs))
        with LOCK, _attributes_restored(self.skeleton):
            self.skeleton.train(key is not None)
            state = dict(tensors)
            with env.running(key), self.watcher.watching(tensors):
                result = torch.func.functional_call(
                    self.skeleton, state, args, kwargs, tie_weights=False
                )
                checks = env.checks
            result = _arrays_in(result, env)
        for message, holds in checks.items():
            result = _only_if(holds, message, result)
        result = result if isinstance(result, dict) else {"output": result}
        changed = {
            name: x
            for name in params
            if self.origin.tensors[name].kind in ("buffer", "statistic")
            if (x := env.t2j_iso(state[name])) is not arrays[name]
        }
        return result | {"batch_stats": changed} if changed else result


def _only_if(holds: jax.Array, message: str, result: PyTree) -> PyTree:
    """Raises at run time, even in a program that keeps only the result's gradient."""
    holds = eqx.error_if(holds, ~holds, message)
    return jax.tree.map(lambda x: jnp.where(holds, x, jnp.zeros_like(x)), result)


@contextlib.contextmanager
def _attributes_restored(module: torch.nn.Module) -> Iterator[None]:
    """What a call caches on a layer, as LongRoPE does, must not reach the next call."""
    saved = [(vars(part), dict(vars(part))) for part in module.modules()]
    try:
        yield
    finally:
        for attributes, before in saved:
            attributes.clear()
            attributes.update(before)


def _arrays_in(x: object, env: Environment) -> PyTree:
    """A module's result as a pytree. Other objects, such as a cache, are left out."""
    if dataclasses.is_dataclass(x) and not isinstance(x, Mapping):
        x = vars(x)
    if isinstance(x, Mapping):
        entries = {name: _arrays_in(y, env) for name, y in x.items()}
        return {name: y for name, y in entries.items() if y is not None}
    if isinstance(x, list | tuple):
        return tuple(_arrays_in(y, env) for y in x)
    if isinstance(x, torch.Tensor | int | float):
        return jnp.asarray(env.t2j_iso(x))
    return None
