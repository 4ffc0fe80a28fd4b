"""Watching a call of a torch module, for the layers that PEFT could not replace.

PEFT puts a wrapper in a layer's place, which adds the update to the layer's result. So
code that reads the weight itself misses the update, and code that reads the layer's
other attributes fails.
"""
# pyright: reportMissingImports=false

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch

# The wrapper has these too.
_FORWARDED = ("training", "in_features", "out_features")
_READERS = torch.Tensor.__bool__, torch.Tensor.__contains__, torch.Tensor.item


class Watcher(torch.overrides.TorchFunctionMode):
    """Notes in `found` what is wrong with each tensor, while a call runs inside it."""

    def __init__(self, layers: Mapping[str, Any], found: dict[str, str]) -> None:
        """Watch some modules, given by the names of their weights. It alters them."""
        super().__init__()
        self.layers, self.found = layers, found
        self.called: set[int] = set()
        self._running: list[int] = []
        self._names: dict[int, list[str]] = {}
        for name, layer in layers.items():
            layer.__class__ = self._watched(type(layer), name)

    def _watched(self, cls: Any, name: str) -> type:
        def call(layer: Any, *args: Any, **kwargs: Any) -> Any:
            self.called.add(id(layer))
            self._running.append(id(layer))
            try:
                return cls.__call__(layer, *args, **kwargs)
            finally:
                self._running.pop()

        def read(layer: Any, attribute: str) -> Any:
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
    def watching(self, tensors: Mapping[str, Any]) -> Iterator[None]:
        for name in self.layers:
            self._names.setdefault(id(tensors[name]), []).append(name)
        try:
            with self:
                yield
        finally:
            self._names = {}

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        for x in _operands(func, args, kwargs or {}):
            names = self._names.get(id(x), ())
            in_call = any(id(self.layers[name]) in self._running for name in names)
            if names and not in_call and any(map(torch.is_tensor, _flat([result]))):
                why = "the model reads them without calling their layer"
                self.found.update(dict.fromkeys(names, why))
        return result


def _operands(func: Any, args: Any, kwargs: Any) -> list[Any]:
    """The arguments whose entries matter, and not just their shape or type."""
    name = getattr(func, "__name__", "")
    if name == "to" or name.endswith("_as"):
        return [args[0]]
    is_template = name.startswith("new_") or name.endswith("_like")
    return _flat([*args[is_template:], *kwargs.values()])


def _flat(xs: list[Any]) -> list[Any]:
    return [y for x in xs for y in (x if isinstance(x, list | tuple) else [x])]


def try_calls(skeleton: Any, watcher: Watcher) -> None:
    """Call a module on the meta device, where that costs no arithmetic.

    The inputs are made up, so a call may fail, or miss a part such as a vision tower.
    Each such part is then tried alone. What is still unseen is watched in real calls.
    """
    tensors = dict(skeleton.named_parameters(remove_duplicate=False))
    for part in skeleton.modules():
        is_model = hasattr(part, "main_input_name")
        if not is_model or any(id(x) in watcher.called for x in part.modules()):
            continue
        with contextlib.suppress(Exception), torch.device("meta"), torch.no_grad():
            inputs = _made_up_inputs(part)
            with _WithoutValues(), watcher.watching(tensors):
                part(**inputs)


class _WithoutValues(torch.overrides.TorchFunctionMode):
    """Lets a call go on where it asks for a value, which a meta tensor has not."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _READERS and args[0].is_meta:
            return False
        return func(*args, **kwargs or {})


def _made_up_inputs(model: Any) -> dict[str, Any]:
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
    main = next(name for name in (model.main_input_name, *shapes) if name in takes)
    dtype = torch.long if main == "input_ids" else model.dtype
    inputs: dict[str, Any] = {main: torch.ones(shapes[main], dtype=dtype)}
    if "decoder_input_ids" in takes:
        inputs["decoder_input_ids"] = torch.ones((1, 8), dtype=torch.long)
    return inputs | ({"use_cache": False} if "use_cache" in takes else {})
