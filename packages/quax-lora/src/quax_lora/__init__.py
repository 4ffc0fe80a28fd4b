"""Low-rank adaptation of any JAX model."""

import quax_core as _quax_core  # noqa: F401

from . import _rules as _rules
from ._adapt.add import add_adapters
from ._adapt.dropout import with_dropout
from ._adapt.freeze import freeze
from ._adapt.loraify import loraify
from ._adapt.merge import merge
from ._adapt.partition import combine, partition, unload
from ._adapt.quantise import quantise
from ._adapt.stack import select_adapter, stack_adapters
from ._adapt.summary import Summary, summary
from ._array import LoraArray
from ._peft.load import load_adapter
from ._peft.merged import save_merged
from ._peft.save import save_adapter
from ._peft.storage import AdapterError
from ._quantised import QuantisedArray
from ._trainable import TrainableArray

__all__ = [
    "AdapterError",
    "LoraArray",
    "QuantisedArray",
    "Summary",
    "TrainableArray",
    "add_adapters",
    "combine",
    "freeze",
    "load_adapter",
    "loraify",
    "merge",
    "partition",
    "quantise",
    "save_adapter",
    "save_merged",
    "select_adapter",
    "stack_adapters",
    "summary",
    "unload",
    "with_dropout",
]
