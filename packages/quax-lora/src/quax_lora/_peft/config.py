"""Reading `adapter_config.json`."""

import dataclasses
import functools
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .._adapt.loraify import is_number, is_rank
from .._base.types import T
from .._model import families
from .._model.patterns import Patterns, matcher
from .._model.sites import enclosing
from .storage import AdapterError

# These say where an adapter came from, or tune an option that is refused anyway.
_HARMLESS = {
    "base_model_name_or_path",
    "eva_config",
    "inference_mode",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "revision",
    "runtime_config",
}
# Any other initialisation rewrites the base, which the files do not record.
_INITIALISATIONS = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")


def _is_regex(value: object) -> bool:
    try:
        return isinstance(value, str) and re.compile(value) is not None
    except re.error:
        return False


def _list_of(kind: type) -> Callable[[object], bool]:
    return lambda x: isinstance(x, list) and all(isinstance(item, kind) for item in x)


def _patterns_of(valid: Callable[[object], bool]) -> Callable[[object], bool]:
    return lambda x: (
        isinstance(x, dict) and all(map(_is_regex, x)) and all(map(valid, x.values()))
    )


_FLAG = (lambda x: isinstance(x, bool), "true or false")
_MODULES = (lambda x: _is_regex(x) or _list_of(str)(x), "a list of names or a regex")
_OPTIONS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "r": (is_rank, "a positive integer"),
    "lora_alpha": (is_number, "a number"),
    "target_modules": _MODULES,
    "exclude_modules": _MODULES,
    "rank_pattern": (_patterns_of(is_rank), "a map from regexes to positive integers"),
    "alpha_pattern": (_patterns_of(is_number), "a map from regexes to numbers"),
    "use_rslora": _FLAG,
    "use_dora": _FLAG,
    "fan_in_fan_out": _FLAG,
    "lora_dropout": (lambda x: is_number(x) and 0 <= x < 1, "a number in [0, 1)"),
    "bias": (lambda x: x in ("none", "lora_only", "all"), "none, lora_only or all"),
    "modules_to_save": (_list_of(str), "a list of names"),
    "layers_to_transform": (
        lambda x: isinstance(x, int) or _list_of(int)(x),
        "indices",
    ),
    "layers_pattern": (lambda x: all(map(_is_regex, _as_list(x))), "regexes"),
    "target_parameters": (_list_of(str), "a list of names"),
    "ensure_weight_tying": _FLAG,
    "trainable_token_indices": (
        lambda x: all(map(_list_of(int), x.values() if isinstance(x, dict) else [x])),
        "a list of indices, or a map from names to such lists",
    ),
    # These two only tell what kind of model the adapter was made for.
    "task_type": (lambda _: True, "anything"),
    "auto_mapping": (lambda _: True, "anything"),
}


@dataclasses.dataclass(frozen=True)
class Config:
    """The options of PEFT's `LoraConfig` that are implemented, under its names."""

    path: Path
    r: int
    lora_alpha: float
    target_modules: str | list[str] = dataclasses.field(default_factory=list)
    exclude_modules: str | list[str] = dataclasses.field(default_factory=list)
    rank_pattern: dict[str, int] = dataclasses.field(default_factory=dict)
    alpha_pattern: dict[str, float] = dataclasses.field(default_factory=dict)
    use_rslora: bool = False
    use_dora: bool = False
    fan_in_fan_out: bool = False
    lora_dropout: float = 0.0
    bias: str = "none"
    modules_to_save: list[str] = dataclasses.field(default_factory=list)
    layers_to_transform: int | list[int] = dataclasses.field(default_factory=list)
    layers_pattern: str | list[str] = dataclasses.field(default_factory=list)
    target_parameters: list[str] = dataclasses.field(default_factory=list)
    ensure_weight_tying: bool = False
    trainable_token_indices: list[int] | dict[str, list[int]] | None = None
    task_type: object = None
    auto_mapping: object = None
    # Not an option: the modules that `ensure_weight_tying` adds to the targets.
    tied_targets: tuple[str, ...] = ()

    @property
    def task(self) -> str | None:
        return str(self.task_type).upper() if self.task_type else None

    @property
    def may_have_lm_head(self) -> bool:
        """False if the config shows that its model predicts no tokens."""
        if self.task:
            return self.task in families.LANGUAGE_TASKS
        mapping = self.auto_mapping if isinstance(self.auto_mapping, dict) else {}
        headless = r"(?<!Head)(?<!Heads)Model$|Classification$|QuestionAnswering$"
        return not (
            str(mapping.get("parent_library")).startswith("transformers.")
            and re.search(headless, str(mapping.get("base_model_class")))
        )

    @functools.cached_property
    def _matchers(self) -> dict[str, Callable[[str], bool]]:
        names = (
            "target_modules",
            "exclude_modules",
            "modules_to_save",
            "target_parameters",
        )
        return {name: matcher(getattr(self, name), name) for name in names}

    @functools.cached_property
    def _ranks(self) -> Patterns[int]:
        return Patterns(self.rank_pattern, "rank_pattern")

    @functools.cached_property
    def _alphas(self) -> Patterns[float]:
        return Patterns(self.alpha_pattern, "alpha_pattern")

    def targets_parameter(self, name: str) -> bool:
        return self._matchers["target_parameters"](name)

    def rank(self, module: str) -> int:
        return self._ranks.lookup([module], self.r)

    def alpha(self, module: str) -> float:
        return self._alphas.lookup([module], self.lora_alpha)

    def tokens(self, module: str) -> list[int] | None:
        """The tokens that train in a module whose rows the file holds."""
        option = self.trainable_token_indices
        if not isinstance(option, dict):
            return option
        own = [indices for name, indices in option.items() if module.endswith(name)]
        # A head that is not named follows the embedding to which it is tied.
        follows = families.is_lm_head(module) and len(option) == 1
        return next(iter(option.values() if follows else own), None)

    def saves(self, name: str) -> bool:
        """Whether a module or tensor lies within one of `modules_to_save`."""
        return any(map(self._matchers["modules_to_save"], enclosing(name)))

    def targets(self, module: str) -> bool:
        """Whether a module is adapted, given that it is of a kind that can be."""
        if self._matchers["exclude_modules"](module) or self.saves(module):
            return False
        if self.target_modules == "all-linear" or module in self.tied_targets:
            return True
        if not self._matchers["target_modules"](module):
            return False
        layers = _as_list(self.layers_to_transform)
        if not layers or module in _as_list(self.target_modules):
            return True
        before = [rf"(?:^|.*?\.){name}" for name in _as_list(self.layers_pattern or [])]
        for start in before or [r".*?\.[^.]*"]:
            if found := re.match(rf"{start}\.(?P<index>\d+)\.", module):
                return found["index"] is not None and int(found["index"]) in layers
        return False


def _as_list(value: T | list[T]) -> list[T]:
    return value if isinstance(value, list) else [value]


def read_config(path: Path) -> Config:
    """Parse a config, refusing any option that would change the mathematics."""
    try:
        # Given bytes, json copes with a BOM and with UTF-16.
        given = json.loads(
            path.read_bytes(), object_pairs_hook=_without_repeats, parse_float=_number
        )
    except ValueError as error:
        raise AdapterError(
            f"{path} is not valid JSON ({error}). Mend it, and save it as UTF-8."
        ) from error
    if not isinstance(given, dict):
        raise AdapterError(f"{path} must hold a JSON object of options.")

    targets = (
        "target_parameters" if given.get("target_parameters") else "target_modules"
    )
    for key in ("peft_type", "r", "lora_alpha", targets):
        if given.get(key) is None:
            raise AdapterError(f'{path} lacks "{key}", which a LoRA config must give.')
        if key == "peft_type" and given[key] != "LORA":
            raise AdapterError(
                f'{path} has "peft_type": {json.dumps(given[key])}. Only "LORA" is '
                "supported: merge this adapter with PEFT, and load the merged weights."
            )

    options = {}
    for key, value in given.items():
        if key == "peft_type" or key in _HARMLESS or value is None:
            continue
        if key in _OPTIONS:
            valid, wanted = _OPTIONS[key]
            if not valid(value):
                raise AdapterError(
                    f'In {path}, "{key}" must be {wanted}, got {json.dumps(value)}.'
                )
            options[key] = value
        elif not _is_default(key, value):
            raise AdapterError(
                f'{path} sets "{key}" to {json.dumps(value)}, which quax-lora does not '
                "support, and the result would be wrong without it. Merge this adapter "
                "with PEFT, and load the merged weights."
            )
    return Config(path, **options)


def _is_default(key: str, value: object) -> bool:
    if key == "init_lora_weights":
        return (value.lower() if isinstance(value, str) else value) in _INITIALISATIONS
    # A variant's config switches it on by being there, even with no settings.
    if value == {} and key.endswith("_config"):
        return key in ("loftq_config", "megatron_config")
    return not value


def _number(text: str) -> float:
    """Some tools write a rank as `8.0`."""
    value = float(text)
    return int(value) if value.is_integer() else value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if result.setdefault(key, value) is not value and result[key] != value:
            raise ValueError(f'"{key}" is given twice, with different values')
    return result
