"""Finding the matrices in a call that `vmap` may have batched along any axes.

The program does not say which axes those are, and nor do the shapes of square arrays.
So we run it once for each axis, with a NaN in an operand, and see where that spreads.
"""

import jax
import jax.core
import numpy as np

import quax


def own_axes(call: quax.FunctionCall, operand: int) -> list[int]:
    """An operand's axes that are no batch axes, of those longer than 1."""
    first = _nan_reach(call, operand, None)
    return [
        axis
        for axis, size in enumerate(call.in_avals[operand].shape)
        if size > 1 and (_nan_reach(call, operand, axis) == first).all()
    ]


def reached_axes(call: quax.FunctionCall, operand: int) -> list[int]:
    """The axes of the first result through which one entry of an operand spreads."""
    reached = np.nonzero(_nan_reach(call, operand, None))
    return [axis for axis, positions in enumerate(reached) if positions.any()]


def _nan_reach(call: quax.FunctionCall, operand: int, axis: int | None) -> np.ndarray:
    """Where the first result is NaN, given one at the origin or next along `axis`."""
    random = np.random.default_rng(0).random
    arrays = [np.asarray(random(a.shape) / 8, a.dtype) for a in call.in_avals]
    index = tuple(int(a == axis) for a in range(arrays[operand].ndim))
    arrays[operand][index] = np.nan
    with jax.core.eval_context(), jax.debug_nans(False):
        return np.isnan(call(*arrays)[0])
