"""Debugging callbacks, which are handed Quantities so that they print units."""

from typing import Any

import jax

from .table import Operation, rule


@rule("debug_callback", "debug_print")
def _debug(op: Operation) -> Any:
    def call(*operands: Any) -> None:
        op.primitive.impl(*operands, **op.params)

    ordered = op.params.get("ordered") or "Ordered" in str(op.params.get("effect"))
    jax.debug.callback(call, *op.operands, ordered=ordered)
    return []
