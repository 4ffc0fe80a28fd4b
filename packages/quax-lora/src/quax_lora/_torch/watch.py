"""Watching a call of a torch module, for the layers that PEFT could not replace.

PEFT puts a wrapper in a layer's place, which adds the update to the layer's result. So
code that reads the weight itself misses the update, and code that reads the layer's
other attributes fails.
"""
# pyright: reportMissingImports=false

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

# The wrapper has these too.
_FORWARDED = ("training", "in_features", "out_features")
_READERS = torch.Tensor.__bool__, torch.Tensor.__contains__, torch.Tensor.item

# How a module's code objects to inputs that we have made up.
INPUT_ERRORS = (
    *(ArithmeticError, AssertionError, AttributeError, LookupError),
    *(NameError, RuntimeError, TypeError, ValueError),
)


class Watcher(torch.overrides.TorchFunctionMode):
    """Notes in `found` what is wrong with each tensor, while a call runs inside it."""

    def __init__(self, layers: Mapping[str, nn.Module], found: dict[str, str]) -> None:
        """Watch some modules, given by the names of their weights. It alters them."""
        super().__init__()
        self.layers, self.found = layers, found
        self.called: set[int] = set()
        self._running: list[int] = []
        self._names: dict[int, list[str]] = {}
        for name, layer in layers.items():
            layer.__class__ = self._watched(type(layer), name)

    def _watched(self, cls: Any, name: str) -> type:
        def call(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
            self.called.add(id(layer))
            self._running.append(id(layer))
            try:
                return cls.__call__(layer, *args, **kwargs)
            finally:
                self._running.pop()

        def read(layer: nn.Module, attribute: str) -> object:
            is_outside = self._names and id(layer) not in self._running
            is_public = attribute[0] != "_" and attribute not in _FORWARDED
            if is_outside and is_public and attribute in vars(layer):
                self.found[name] = (
                    f"the model reads their layer's `{attribute}`, which PEFT's "
                    "wrapper lacks"
                )
            return cls.__getattribute__(layer, attribute)

        return type(cls.__name__, (cls,), {"__call__": call, "__getattribute__": read})

    @contextlib.contextmanager
    def watching(self, tensors: Mapping[str, torch.Tensor]) -> Iterator[None]:
        for name in self.layers:
            self._names.setdefault(id(tensors[name]), []).append(name)
        try:
            with self:
                yield
        finally:
            self._names = {}

    def __torch_function__(
        self,
        func: Callable,
        types: Sequence[type],
        args: Sequence = (),
        kwargs: dict | None = None,
    ) -> Any:
        result = func(*args, **kwargs or {})
        for x in _operands(func, args, kwargs or {}):
            names = self._names.get(id(x), ())
            in_call = any(id(self.layers[name]) in self._running for name in names)
            if names and not in_call and any(map(torch.is_tensor, _flat([result]))):
                why = "the model reads them without calling their layer"
                self.found.update(dict.fromkeys(names, why))
        return result


def _operands(func: Callable, args: Sequence, kwargs: dict) -> list[object]:
    """The arguments whose entries matter, and not just their shape or type."""
    name = getattr(func, "__name__", "")
    if name == "to" or name.endswith("_as"):
        return [args[0]]
    if name.startswith("new_") or name.endswith("_like"):
        args = args[1:]
    return _flat([*args, *kwargs.values()])


def _flat(xs: Iterable[object]) -> list[object]:
    return [y for x in xs for y in (x if isinstance(x, list | tuple) else [x])]


def try_calls(skeleton: nn.Module, watcher: Watcher) -> None:
    """Call a module on the meta device, where that costs no arithmetic.

    The inputs are made up, so a call may fail, or miss a part such as a vision tower.
    Each such part is then tried alone. What is still unseen is watched in real calls.
    """
    tensors = dict(skeleton.named_parameters(remove_duplicate=False))
    for part in skeleton.modules():
        is_model = hasattr(part, "main_input_name")
        if not is_model or any(id(x) in watcher.called for x in part.modules()):
            continue
        with contextlib.suppress(*INPUT_ERRORS), torch.device("meta"), torch.no_grad():
            inputs = _made_up_inputs(part)
            with _WithoutValues(), watcher.watching(tensors):
                part(**inputs)


class _WithoutValues(torch.overrides.TorchFunctionMode):
    """Lets a call go on where it asks for a value, which a meta tensor has not."""

    def __torch_function__(
        self,
        func: Callable,
        types: Sequence[type],
        args: Sequence = (),
        kwargs: dict | None = None,
    ) -> Any:
        if func in _READERS and args[0].is_meta:
            return False
        return func(*args, **kwargs or {})


def _made_up_inputs(model: nn.Module) -> dict[str, object]:
    """The inputs of transformers' kinds that a model takes."""
    config, takes = model.config, inspect.signature(model.forward).parameters
    size = getattr(config, "image_size", 224)
    size = size if isinstance(size, list | tuple) else (size, size)
    frames = 2 * getattr(config, "max_source_positions", 64)
    shapes = {
        "input_ids": (1, 8),
        "pixel_values": (1, getattr(config, "num_channels", 3), *size),
        "input_values": (1, 4000),
        "input_features": (1, getattr(config, "num_mel_bins", 80), frames),
    }
    names = [name for name in (model.main_input_name, *shapes) if name in takes]
    if not names or names[0] not in shapes:
        raise LookupError("We cannot make up this model's inputs.")
    main = names[0]
    dtype = torch.long if main == "input_ids" else model.dtype
    inputs: dict[str, object] = {main: torch.ones(shapes[main], dtype=dtype)}
    if "decoder_input_ids" in takes:
        inputs["decoder_input_ids"] = torch.ones((1, 8), dtype=torch.long)
    return inputs | ({"use_cache": False} if "use_cache" in takes else {})
