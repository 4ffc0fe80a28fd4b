"""Library functions that have an ordinary rule, on mixed arrays."""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

import quax

from ..._convert.boundary import with_true_zero
from ..._convert.conversion import is_zero_fill
from ..._quantity.value import bare, label_in, labelled, result, unit_in
from ..._types import Item
from ..._unit.logarithm import has_logarithm
from ..._unit.mixed import Entries, Entry, Mixed, each, label_from, together
from ..._unit.token import ONE
from ..functions import FUNCTION_RULES, STATISTICS, FunctionRule
from .table import as_operand, mixed_function

_ELEMENTWISE = (
    jnp.deg2rad, jnp.frexp, jnp.heaviside, jnp.hypot, jnp.i0, jnp.isclose, jnp.ldexp,
    jnp.nan_to_num, jnp.rad2deg, jnp.signbit, jnp.sinc, jnp.spacing,
)  # fmt: skip


def _groups(
    rule: FunctionRule,
    operands: Sequence[Item],
    call: quax.FunctionCall,
    masked: Sequence[int] = (),
) -> Entries[list[Item]]:
    """The ordinary rule's results, for each combination of the operands' units.

    The function runs once for each such group of entries, on the whole arrays.
    Mixed operands, and those at the `masked` positions, are zero outside each group.
    """
    if not _lines_up(call):
        return NotImplemented
    chosen = {
        i: as_operand(x)
        for i, x in enumerate(operands)
        if type(label_in(x)) is Mixed or i in masked
    }
    labels = [x.label for x in chosen.values()]
    rows, codes = together(*labels)

    def run(*row: Entry) -> list[Item]:
        # A zero takes the unit of any operand beside it.
        beside = [label_in(x) for i, x in enumerate(operands) if i not in chosen]
        spare = next((u for u in (*row, *beside) if u and u is not ONE), ONE)
        group, mask = list(operands), codes == rows.index(row)
        for (i, x), unit in zip(chosen.items(), row):
            # Other groups' entries may be of any size, which `isclose` would notice.
            own = _reduced(mask, x.shape)
            magnitude = quax.apply(lambda m, own=own: jnp.where(own, m, 0), x.magnitude)
            group[i] = labelled(magnitude, unit or spare)
        outs = rule(*group, call=call)
        return call(*group) if outs is NotImplemented else outs

    return each(run, *labels)


def _by_groups(
    rule: FunctionRule, operands: Sequence[Item], call: quax.FunctionCall
) -> list[Item]:
    """An elementwise function, with each entry taken from its own group's result."""
    shape = jnp.broadcast_shapes(*(aval.shape for aval in call.in_avals))
    fits = shape == call.out_avals[0].shape
    if not fits or (found := _groups(rule, operands, call)) is NotImplemented:
        return NotImplemented
    masks = [found.codes == code for code in range(len(found.table))]

    def pick(*outs: Item) -> Item:
        out = quax.apply(lambda *xs: jnp.select(masks, xs, xs[0]), *map(bare, outs))
        return result(out, label_from(list(map(unit_in, outs)), found.codes))

    return list(map(pick, *found.table))


def _reduced(mask: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Which entries of an operand of this shape are broadcast to where a mask is."""
    mask = mask.any(tuple(range(mask.ndim - len(shape))))
    single = [axis for axis in range(-mask.ndim, 0) if shape[axis] == 1]
    return mask.any(tuple(single), keepdims=True)


def _lines_up(call: quax.FunctionCall) -> bool:
    """Whether the operands meet by their last axes, which `vmap` may change."""
    if call.is_batched is None:
        return False
    ndim = max(aval.ndim for aval in call.in_avals)
    return all(
        aval.ndim == ndim if is_batched else aval.ndim <= ndim - call.batch_rank
        for aval, is_batched in zip(call.in_avals, call.is_batched)
    )


for _function in _ELEMENTWISE:
    mixed_function(_function)(functools.partial(_by_groups, FUNCTION_RULES[_function]))


@mixed_function(jnp.allclose)
def _allclose(operands: Sequence[Item], call: quax.FunctionCall) -> list[Item]:
    """Each combination of units is compared with zeros in place of the others."""
    shape = jnp.broadcast_shapes(*(aval.shape for aval in call.in_avals))
    sides = [i for i in (0, 1) if not is_zero_fill(quax.known_fill(operands[i]))]
    if any(call.in_avals[i].shape != shape for i in sides):
        return NotImplemented
    found = _groups(FUNCTION_RULES[jnp.allclose], operands, call, sides)
    if found is NotImplemented:
        return NotImplemented
    are_close = [quax.materialise(outs[0]) for outs in found.table]
    return [functools.reduce(jnp.logical_and, are_close)]


@mixed_function(*STATISTICS, jnp.linspace)
def _step_by_step(operands: Sequence[Item], call: quax.FunctionCall) -> list[Item]:
    """These need a rule only for scales such as °C, which we turn into kelvin."""

    def absolute(x: Item) -> Item:
        if label_in(x).multiplicative or has_logarithm(label_in(x)):
            return x
        operand = as_operand(x)
        return operand.to(with_true_zero(operand.label)).whole()

    return call(*map(absolute, operands))
