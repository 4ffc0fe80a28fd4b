"""`LoraArray`: a frozen weight plus a low-rank update."""

import math
from collections.abc import Hashable, Sequence
from types import NotImplementedType
from typing import Any, Self, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.typing import ArrayLike, DTypeLike

import quax

from ._adapter import DEFAULTS, Adapter, base_aval, depth
from ._base.contract import Labelled, Labels, Placement, contract
from ._base.masks import drop
from ._base.types import T, Weight
from ._base.value import no_gradient, recast, replace, working_dtype
from ._pin import Pin, unpinned
from ._quantised import decoded

# Each axis of a weight has a role: "b"atch, "i"nput or "o"utput. These are the
# axes of each array beside the base, where "*" is one that the weight lacks.
PARTS = {"a": "bi*", "b": "b*o", "magnitude": "bo", "gain": "bo", "seed": "b*"}
PARTS |= {"start_a": PARTS["a"], "start_b": PARTS["b"]}
RANK = "*"
Axes: TypeAlias = int | Sequence[int]


class LoraArray(Adapter):
    """The weight `base + scale · a @ b`, kept in factors.

    [`loraify`][quax_lora.loraify] and [`load_adapter`][quax_lora.load_adapter] build
    these for a whole model. The base never receives a gradient. On a base in half
    precision the factors are float32, and a layer's output keeps its dtype. Where the
    weight is materialised, dropout has no input to mask, and drops rows of `a`.

    Args:
        base: The frozen weight: an array, or a Value such as a quantised or sparse one.
        a: Shape `(*batch, *inputs, rank)`, each group in the order of the base's axes.
        b: Shape `(*batch, rank, *outputs)`.
        scale: The multiplier of the update, a Python number.
        in_axes: The base's input axes. By default the second from last.
        batch_axes: Axes along which the base stacks separate weights. By default
            none if `in_axes` is given, and otherwise all but the last two.
        magnitude: For DoRA, the length of each output's weights, of shape
            `(*batch, *outputs)`.
        dropout: The rate that [`with_dropout`][quax_lora.with_dropout] switches on.

    Examples:
        >>> import jax.numpy as jnp
        >>> from quax_lora import LoraArray
        >>> w = LoraArray(jnp.eye(2), jnp.ones((2, 1)), jnp.array([[1.0, -1]]), scale=2)
        >>> print(jnp.array([1.0, 2.0]) @ w)
        [ 7. -4.]
    """

    a: jax.Array
    b: jax.Array
    magnitude: jax.Array | None
    # A multiplier of the whole weight, per output. Operations set it rather than
    # scale the base, through which no gradient passes.
    gain: jax.Array | None
    # Dropout's key data, one key per stacked weight. None in evaluation.
    seed: jax.Array | None
    # The seed's axes plus the scans around `with_dropout`. A scan over stacked layers
    # keeps that sum, as it takes an axis off. Any other has one seed for all its steps.
    seed_depth: int = eqx.field(static=True, repr=False)
    scale: float = eqx.field(static=True)
    # In a stack of adapters whose rates differ, a tuple with the rate of each.
    dropout: float | tuple[float, ...] = eqx.field(static=True)
    # The roles of the trailing axes. All before them are batch axes, so that a
    # `vmap` or `scan` outside `quaxify` can add and remove those.
    trailing_roles: str = eqx.field(static=True)
    # DoRA's number of inputs, by which to notice a weight that was cut across them.
    dora_inputs: int | None = eqx.field(static=True)
    # Whether there is a gain, for checkpoints, which put placeholders in for None.
    has_gain: bool = eqx.field(static=True, repr=False)
    # "linear", "conv" or "embedding"; "rows" for a slice of an embedding.
    kind: str = eqx.field(static=True)
    rslora: bool = eqx.field(static=True)
    # Whether the factors correct the rounding of a quantised base, and so need one.
    loftq: bool = eqx.field(static=True, repr=False)
    # Regex substitutions from the model's paths to those of the file that this was
    # loaded from, so that it is saved under the same. None if it needs none.
    renames: tuple[tuple[str, str], ...] | None = eqx.field(static=True)

    def __init__(
        self,
        base: Weight,
        a: ArrayLike,
        b: ArrayLike,
        *,
        scale: float = 1.0,
        in_axes: Axes | None = None,
        batch_axes: Axes | None = None,
        magnitude: ArrayLike | None = None,
        dropout: float = 0.0,
    ) -> None:
        aval = quax.typeof(base)
        if not jnp.issubdtype(aval.dtype, jnp.inexact):
            raise TypeError(
                f"A LoraArray's base must be floating-point, got {aval.dtype}. Cast "
                "it, or use `quax_lora.quantise` for a compact base."
            )
        if not 0 <= dropout < 1:
            raise ValueError(f"`dropout` must be in [0, 1), got {dropout!r}.")
        roles = roles_from_axes(aval.ndim, in_axes, batch_axes)
        vars(self).update(DEFAULTS, base=base, level=depth([base]))
        self.a = jnp.asarray(a)
        self.b = jnp.asarray(b)
        self.magnitude = None if magnitude is None else jnp.asarray(magnitude)
        self.gain = self.seed = None
        self.seed_depth = 0
        self.scale = float(scale)
        self.dropout = float(dropout)
        self.trailing_roles = roles.lstrip("b")
        self.dora_inputs = None if magnitude is None else extent(aval.shape, roles, "i")
        self.kind = "linear"
        self.rslora = self.loftq = self.has_gain = False
        self.renames = None
        check_shapes(self, aval.shape)

    def __setstate__(self, state: tuple[int, dict[str, Any]]) -> None:
        version, fields = state
        has_gain = fields.get("gain") is not None
        added = {"renames": None, "loftq": False, "has_gain": has_gain, "seed_depth": 0}
        super().__setstate__((version, added | fields))

    @property
    def rank(self) -> int:
        """The rank of the update."""
        return self.a.shape[-1]

    @property
    def in_axes(self) -> tuple[int, ...]:
        """The weight's input axes."""
        return axes_with(roles_of(self), "i")

    @property
    def batch_axes(self) -> tuple[int, ...]:
        """The axes along which it stacks separate weights."""
        return axes_with(roles_of(self), "b")

    def aval(self) -> ShapedArray:
        aval = base_aval(self)
        check_shapes(self, aval.shape)
        return aval

    def materialise(self) -> jax.Array:
        return to_dense(self)

    def checkpoint_key(self) -> str:
        dora = "" if self.dora_inputs is None else ",dora"
        gain = ",gain" if self.has_gain else ""
        level = f",level={self.level}" if self.level else ""
        return f"scale={self.scale:.12g},axes={self.trailing_roles}{dora}{gain}{level}"

    def leaf_axes(self, axis: int) -> tuple[int | None, ...] | NotImplementedType:
        if self.magnitude is not None and roles_of(self)[axis] == "i":
            return NotImplemented  # DoRA's norm needs all of the inputs.
        base = self.base
        axes = base.leaf_axes(axis) if isinstance(base, quax.Value) else (axis,)
        if axes is NotImplemented:
            return NotImplemented
        labels = (part.labels for part in parts_of(self).values())
        return (*axes, *(ls.index(axis) if axis in ls else None for ls in labels))

    def with_shape(self, shape: tuple[int, ...]) -> Self:
        base = self.base
        if isinstance(base, quax.Value):
            base = base.with_shape(shape)
        if base is NotImplemented:
            return NotImplemented
        roles = self.trailing_roles[max(0, len(self.trailing_roles) - len(shape)) :]
        return replace(self, base=base, trailing_roles=roles.lstrip("b"))


class PissaArray(LoraArray):
    """The weight `base + scale · (a @ b - start_a @ start_b)`.

    PiSSA starts the factors at the base's leading singular vectors, and trains them on
    what is left of the base. We subtract their start instead of changing the base, so
    the adapter fits the base that the user holds. The start gets no gradient.
    """

    start_a: jax.Array
    start_b: jax.Array
    # In a trainable half, the start once more: see `_pin.py`.
    pin: Pin = eqx.field(static=True, repr=False)

    def __setstate__(self, state: tuple[int, dict[str, Any]]) -> None:
        version, fields = state
        super().__setstate__((version, {"pin": Pin()} | fields))


def as_lora(w: T) -> T | LoraArray:
    """A `PissaArray` as the `LoraArray` of twice its rank; anything else as it is."""
    if not isinstance(w, PissaArray):
        return w
    pissa: PissaArray = unpinned(w)
    a = jnp.concatenate([w.a, no_gradient(pissa.start_a)], -1)
    b = jnp.concatenate([w.b, -no_gradient(pissa.start_b)], len(w.batch_axes))
    return recast(w, LoraArray, a=a, b=b)


def roles_from_axes(ndim: int, in_axes: Axes | None, batch_axes: Axes | None) -> str:
    """The role of each axis of a weight, one letter each."""
    if batch_axes is None:
        batch_axes = range(ndim - 2) if in_axes is None else ()
    if in_axes is None:
        in_axes = -2
    roles = ["o"] * ndim
    valid = True
    for role, axes in (("b", batch_axes), ("i", in_axes)):
        for axis in (axes,) if isinstance(axes, int) else axes:
            if isinstance(axis, int) and -ndim <= axis < ndim and roles[axis] == "o":
                roles[axis] = role
            else:
                valid = False
    if not valid or "i" not in roles or "o" not in roles:
        raise ValueError(
            f"Input axes {in_axes!r} and batch axes {batch_axes!r} do not fit a weight "
            f"of {ndim} axes. They must be distinct axes of it, with at least one "
            "input, and leave at least one as an output."
        )
    return "".join(roles)


def axes_with(roles: str, role: str) -> tuple[int, ...]:
    return tuple(axis for axis, given in enumerate(roles) if given == role)


def extent(shape: Sequence[int], roles: str, role: str) -> int:
    """The number of inputs, outputs or stacked weights."""
    return math.prod(shape[axis] for axis in axes_with(roles, role))


def roles_of(w: LoraArray) -> str:
    # Counted from `a`, which a partitioned LoraArray still has.
    roles = w.trailing_roles
    return "b" * (w.a.ndim - 1 - len(roles) + roles.count("o")) + roles


def labels_of(name: str, roles: str) -> Labels:
    """For each axis of a part, the weight's axis along which it runs, or `RANK`."""
    return tuple(
        label
        for role in PARTS[name]
        for label in ((RANK,) if role == RANK else axes_with(roles, role))
    )


def shape_of(name: str, shape: Sequence[int], roles: str, rank: int) -> tuple[int, ...]:
    sizes: dict[Hashable, int] = {**dict(enumerate(shape)), RANK: rank}
    return tuple(sizes[label] for label in labels_of(name, roles))


def parts_of(w: LoraArray) -> dict[str, Labelled]:
    """The arrays that `w` has beside its base, in leaf order."""
    roles, fields = roles_of(w), vars(w)
    return {
        name: Labelled(fields[name], labels_of(name, roles))
        for name in PARTS
        if fields.get(name) is not None
    }


def check_shapes(w: LoraArray, shape: tuple[int, ...]) -> None:
    roles = w.trailing_roles.rjust(len(shape), "b")
    rank = w.a.shape[-1] if w.a.ndim else 1
    for name in ("a", "b", "magnitude"):
        part = vars(w)[name]
        fits = len(roles) == len(shape)
        wanted = shape_of(name, shape, roles, rank) if fits else "another"
        if part is not None and part.shape != wanted:
            raise ValueError(
                f"A LoraArray on a base of shape {shape}, with input axes "
                f"{axes_with(roles, 'i')}, needs {wanted} as the shape of `{name}`, "
                f"got {part.shape}. Check that the adapter was made for this base; "
                "from stacked adapters, pick one with `select_adapter` or `vmap`."
            )
    if w.magnitude is not None and extent(shape, roles, "i") != w.dora_inputs:
        raise ValueError(
            f"A DoRA weight of {w.dora_inputs} inputs was cut to shape {shape}, but "
            "its norm needs every input. Split it along its outputs, or shard it "
            "under `jit` rather than `shard_map`."
        )


def placement_of(w: LoraArray) -> Placement:
    return Placement.of(Labelled(w.base, tuple(range(len(roles_of(w))))))


def norm(w: LoraArray) -> jax.Array:
    """The length of each output's weights in `base + scale · AB`, with no gradient.

    ‖W + AB‖² = ‖W‖² + (2 AᵀW + AᵀAB) · B, which never forms the sum.
    """
    w = as_lora(w)
    roles, placement = roles_of(w), placement_of(w)
    dtype = working_dtype(w.a.dtype, w.b.dtype, quax.typeof(w.base).dtype, jnp.float32)
    parts = parts_of(w)
    a = Labelled(no_gradient(w.a).astype(dtype) * w.scale, parts["a"].labels)
    b = Labelled(no_gradient(w.b).astype(dtype), parts["b"].labels)
    other_a = Labelled(a.array.conj(), (*a.labels[:-1], "other"))
    other_b = Labelled(b.array, tuple("other" if x == RANK else x for x in b.labels))

    def product(x: Labelled, y: Labelled) -> Labelled:
        return contract(x, y, other_b.labels, placement, precision="highest")

    def squared(base: jax.Array) -> jax.Array:
        weight = Labelled(base, tuple(range(len(roles)))).astype(dtype)
        cross = product(other_a, weight).along(other_b.labels)
        gram = product(product(other_a, a), b).along(other_b.labels)
        update = jnp.sum((2 * cross + gram) * b.array.conj(), b.labels.index(RANK))
        own = jnp.sum(weight.array * weight.array.conj(), axes_with(roles, "i"))
        order = [axis for axis, role in enumerate(roles) if role != "i"]
        own = Labelled(own, tuple(order)).along(labels_of("gain", roles))
        return jnp.maximum(jnp.real(own + update), 0)

    return jnp.sqrt(quax.materialise(quax.apply(squared, formed(no_gradient(w.base)))))


def resolve(w: LoraArray) -> LoraArray:
    """`w` as LoRA. DoRA's magnitude becomes a gain, which survives any cut."""
    w = as_lora(w)
    if w.magnitude is None:
        return w
    length = norm(w)
    # An all-zero output has no direction yet. It trains as LoRA until it has.
    ratio = w.magnitude.astype(length.dtype) / jnp.where(length > 0, length, 1)
    gain = jnp.where(length > 0, ratio, 1)
    return replace(w, magnitude=None, dora_inputs=None, gain=gain, has_gain=True)


def compute_dtype(w: LoraArray, *others: DTypeLike) -> np.dtype:
    arrays = (w.a, w.b) if w.gain is None else (w.a, w.b, w.gain)
    return working_dtype(*(x.dtype for x in arrays), *others)


def to_dense(w: LoraArray) -> jax.Array:
    """The weight as one array. Dropout, having no input here, drops rows of `a`."""
    aval = base_aval(w)
    w = resolve(w)
    axes = tuple(range(aval.ndim))
    dtype = compute_dtype(w, aval.dtype)
    parts = parts_of(w)
    a, b = parts["a"].astype(dtype), parts["b"].astype(dtype)
    if w.seed is not None:
        a = drop_rows(a, w)
    update = contract(a, b, axes, placement_of(w), precision="highest").along(axes)
    base = dense(no_gradient(w.base))
    total = lax.convert_element_type(base, dtype) + w.scale * update
    if w.gain is not None:
        total = total * parts["gain"].astype(dtype).along(axes)
    return total.astype(aval.dtype)


def formed(base: Weight) -> Weight:
    """A base in one of our own compact forms as an array, for a use that needs that."""
    return to_dense(base) if isinstance(base, LoraArray) else decoded(base)


def dense(x: Weight) -> jax.Array:
    """Any weight as an array. `quax.explain` reports only another package's Value."""
    return quax.materialise(formed(x))


def drop_rows(a: Labelled, w: LoraArray) -> Labelled:
    rows = Labelled(jnp.ones(a.array.shape[:-1], a.array.dtype), a.labels[:-1])
    mask = drop(rows, w, rows.labels, is_input=True)
    return Labelled(a.array * mask.along(a.labels), a.labels)
