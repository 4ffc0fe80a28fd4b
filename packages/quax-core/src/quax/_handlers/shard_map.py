"""`shard_map`: each device gets a Value made of its shards of the leaves."""

from collections.abc import Sequence
from typing import Any

from .. import _compat
from .._axes import axes_of, leaf_specs, reshaped_form, shard_count
from .._context import operation
from .._forms import Form, build, leaves_of
from .._lazy import is_custom
from .._operation import FUNCTION_HANDLERS, Scope, dense
from .._run import run


def _resized(
    shape: Sequence[int], spec: Any, mesh: Any, whole: bool
) -> tuple[int, ...]:
    """The whole's shape from a shard's, or a shard's from the whole's."""
    entries = [*spec, *[None] * (len(shape) - len(spec))]
    counts = [shard_count(entry, mesh) for entry in entries]
    return tuple(n * k if whole else n // k for n, k in zip(shape, counts))


def _across(x: Any, spec: Any, mesh: Any, whole: bool) -> tuple[Form, list[Any]] | None:
    """A Value's form on the other side of the boundary, and its leaves' specs."""
    if not is_custom(x):
        return None
    if (specs := leaf_specs(x, spec, None if whole else mesh)) is None:
        return None
    # On the way out, a leaf that the shards share could differ between devices.
    split_axes = [axis for axis, entry in enumerate(spec) if entry is not None]
    if whole and any(None in (axes_of(x, axis) or ()) for axis in split_axes):
        return None
    form, shape = Form.of(x), _resized(x.shape, spec, mesh, whole)
    if shape == x.shape:
        return form, specs
    avals = [
        _compat.ShapedArray(_resized(a.shape, s, mesh, whole), a.dtype, a.weak_type)
        for a, s in zip(form.avals, specs)
    ]
    other = reshaped_form(form, avals, shape)
    return other and (other, specs)


def _cross(
    items: Sequence[Any],
    avals: Sequence[Any],
    specs: Sequence[Any],
    mesh: Any,
    whole: bool,
) -> tuple[list[Any], tuple[Form, ...], tuple[Any, ...]]:
    """The leaves to send across, the forms to rebuild, and each leaf's spec."""
    leaves, forms, partitions = [], [], []
    for x, aval, spec in zip(items, avals, specs):
        if (crossing := _across(x, spec, mesh, whole)) is None:
            x = dense(x, aval)
            crossing = Form.of(x), [spec]
        leaves += leaves_of([x])
        forms.append(crossing[0])
        partitions += crossing[1]
    return leaves, tuple(forms), tuple(partitions)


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
    mesh, check = params["mesh"], params["check_vma"]
    leaves, inputs, specs = _cross(items, avals, in_specs, mesh, whole=False)
    shard_avals = [
        _compat.shard_aval(mesh, params["newly_manual_axes"], check, spec, aval)
        for spec, aval in zip(in_specs, avals)
    ]

    def body(*leaves: Any) -> Any:
        returned = []

        def flat(*disguised: Any) -> list[Any]:
            outs, out_specs = fun(*disguised).unpack_aux()
            returned.extend([outs.map(lambda _: None), out_specs])
            return list(outs)

        with operation("shard_map"):
            shards = list(map(_varying_as, build(inputs, leaves), shard_avals))
            outs, out_avals = run(scope, flat, shards, shard_avals)
            tree, out_specs = returned
            leaves_out, forms, specs = _cross(outs, out_avals, out_specs, mesh, True)
        shards_out = tuple(zip(out_specs, out_avals))
        flat_out = _compat.flat_tree(leaves_out).with_aux((tree, forms, shards_out))
        return flat_out.with_aux(specs)

    outs, (tree, forms, shards_out) = primitive.bind(
        *leaves,
        subfuns=(body,),
        in_specs=specs,
        debug_info=debug_info.with_unknown_names(),
        **params,
    ).unpack_aux()
    out_avals = [a and _compat.unshard_aval(mesh, check, s, a) for s, a in shards_out]
    return build(forms, list(outs)), out_avals, tree


def _varying_as(x: Any, aval: Any) -> Any:
    """A shard whose leaves all vary over the mesh as the dense shard would."""
    if not is_custom(x):
        return x
    axes = _compat.varying_axes(aval)
    return Form.of(x).build([_compat.vary(leaf, axes) for leaf in leaves_of([x])])


FUNCTION_HANDLERS.update(shard_map=shard_map)
