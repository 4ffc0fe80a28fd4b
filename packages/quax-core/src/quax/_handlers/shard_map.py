"""`shard_map`: each device gets a Value made of its shards of the leaves."""

import math
from collections.abc import Sequence
from typing import Any

from .. import _compat
from .._axes import axes_of, leaf_specs, reshaped_form
from .._context import operation
from .._forms import Form, build, group, leaves_of
from .._lazy import is_custom
from .._trace import FUNCTION_HANDLERS, Scope, dense, run


def _names(entry: Any) -> tuple[Any, ...]:
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def _resized(
    shape: Sequence[int], spec: Any, mesh: Any, whole: bool
) -> tuple[int, ...]:
    """A shard's shape from the whole's, or the whole's from a shard's."""
    entries = [*spec, *[None] * (len(shape) - len(spec))]
    counts = [math.prod(mesh.shape[name] for name in _names(e)) for e in entries]
    return tuple(n * k if whole else n // k for n, k in zip(shape, counts))


def _across(x: Any, spec: Any, mesh: Any, whole: bool) -> tuple[Form, list[Any]] | None:
    """A Value's form on the other side of the boundary, and its leaves' specs."""
    if not is_custom(x) or (specs := leaf_specs(x, spec)) is None:
        return None
    form = Form.of(x)
    avals = [
        _compat.ShapedArray(_resized(a.shape, s, mesh, whole), a.dtype, a.weak_type)
        for a, s in zip(form.avals, specs)
    ]
    if whole:
        # A leaf that the shards share could differ between devices.
        split_axes = [axis for axis, entry in enumerate(spec) if entry is not None]
        if any(None in (axes_of(x, axis) or ()) for axis in split_axes):
            return None
    elif any(
        _resized(new.shape, s, mesh, True) != old.shape
        for new, old, s in zip(avals, form.avals, specs)
    ):
        return None
    shape = _resized(x.shape, spec, mesh, whole)
    other = form if shape == x.shape else reshaped_form(form, avals, shape)
    return other and (other, specs)


def _cross(
    items: Sequence[Any],
    avals: Sequence[Any],
    specs: Sequence[Any],
    mesh: Any,
    whole: bool,
) -> tuple[list[Any], list[Form], list[Any]]:
    """The leaves to send across, the forms to rebuild, and each leaf's spec."""
    leaves, forms, leaf_partitions = [], [], []
    for x, aval, spec in zip(items, avals, specs):
        if (crossing := _across(x, spec, mesh, whole)) is None:
            x = dense(x, aval)
            crossing = Form.of(x), [spec]
        leaves += leaves_of([x])
        forms.append(crossing[0])
        leaf_partitions += crossing[1]
    return leaves, forms, leaf_partitions


def _varying_together(form: Form, leaves: Sequence[Any], spec: Any) -> tuple[Any, Any]:
    """A shard whose leaves all vary as the dense shard would, and its type."""
    if form.tree is None:
        return form.build(leaves), None
    names = {name for entry in spec for name in _names(entry)}
    varying = names.union(*(_compat.varying_axes(_compat.typeof(x)) for x in leaves))
    leaves = [
        _compat.pvary(x, tuple(varying - _compat.varying_axes(_compat.typeof(x))))
        for x in leaves
    ]
    value = form.build(leaves)
    scalar = _compat.pvary(
        _compat.zeros_like_aval(_scalar(value.aval())), tuple(varying)
    )
    return value, _compat.typeof(scalar).update(shape=value.shape, sharding=None)


def _scalar(aval: Any) -> Any:
    return _compat.ShapedArray((), aval.dtype, aval.weak_type)


def shard_map(
    scope: Scope,
    items: Sequence[Any],
    avals: Sequence[Any],
    primitive: _compat.Primitive,
    fun: Any,
    *,
    in_specs: Sequence[Any],
    debug_info: Any,
    **params: Any,
) -> tuple[Any, Any, Any]:
    mesh = params["mesh"]
    leaves, inputs, specs = _cross(items, avals, in_specs, mesh, whole=False)

    def body(*leaves: Any) -> Any:
        shape = []

        def flat(*disguised: Any) -> list[Any]:
            outs, out_specs = fun(*disguised).unpack_aux()
            shape.extend([outs.map(lambda _: None), out_specs])
            return list(outs)

        with operation("shard_map"):
            shards = list(
                map(_varying_together, inputs, group(inputs, leaves), in_specs)
            )
            outs, out_avals = run(
                scope, flat, [x for x, _ in shards], [a for _, a in shards]
            )
            tree, out_specs = shape
            outs, outputs, out_specs = _cross(
                outs, out_avals, out_specs, mesh, whole=True
            )
        return (
            _compat.flat_tree(outs)
            .with_aux((tree, tuple(outputs)))
            .with_aux(tuple(out_specs))
        )

    outs, (tree, outputs) = primitive.bind(
        *leaves,
        subfuns=(body,),
        in_specs=tuple(specs),
        debug_info=debug_info.with_unknown_names(),
        **params,
    ).unpack_aux()
    return build(outputs, list(outs)), [None] * len(outputs), tree


FUNCTION_HANDLERS.update(shard_map=shard_map)
