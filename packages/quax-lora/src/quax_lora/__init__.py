"""Low-rank adaptation of any JAX model."""

import quax_core as _quax_core  # noqa: F401

from . import _rules as _rules
from ._add import add_adapters
from ._array import LoraArray
from ._dropout import with_dropout
from ._files.load import load_adapter
from ._files.merged import save_merged
from ._files.save import save_adapter
from ._files.storage import AdapterError
from ._freeze import freeze
from ._loraify import loraify
from ._partition import combine, merge, partition, unload
from ._quantise import quantise
from ._quantised import QuantisedArray
from ._stack import select_adapter, stack_adapters
from ._summary import Summary, summary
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
