"""Products and broadcasts of arrays whose axes carry labels."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
from jax import lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

import quax

Labels: TypeAlias = tuple[Hashable, ...]


class Labelled(NamedTuple):
    """An array, and a label for each of its axes."""

    array: Any
    labels: Labels

    def sizes(self) -> dict[Hashable, int]:
        return dict(zip(self.labels, self.array.shape))

    def astype(self, dtype: DTypeLike) -> "Labelled":
        return Labelled(lax.convert_element_type(self.array, dtype), self.labels)

    def along(self, labels: Sequence[Hashable]) -> jax.Array:
        """The array with axes in the order of `labels`, of size 1 where it has none."""
        order = [self.labels.index(label) for label in labels if label in self.labels]
        missing = [i for i, label in enumerate(labels) if label not in self.labels]
        array = lax.transpose(self.array, order)
        return lax.expand_dims(array, missing) if missing else array


class Placement(NamedTuple):
    """Which mesh axes split each label, where shardings are part of types."""

    mesh: Mesh | AbstractMesh
    splits: Mapping[Hashable, str | tuple[str, ...] | None]

    @classmethod
    def of(cls, x: Labelled) -> "Placement":
        sharding = quax.typeof(x.array).sharding
        return cls(sharding.mesh, dict(zip(x.labels, sharding.spec)))

    def sharding(self, labels: Sequence[Hashable]) -> NamedSharding | None:
        if not self.mesh.explicit_axes:
            return None
        return NamedSharding(self.mesh, PartitionSpec(*map(self.splits.get, labels)))

    def put(self, x: Labelled) -> Labelled:
        sharding = self.sharding(x.labels)
        if sharding is None:
            return x
        return Labelled(jax.sharding.reshard(x.array, sharding), x.labels)


def contract(
    x: Labelled,
    y: Labelled,
    keep: Collection[Hashable],
    placement: Placement,
    **options: Any,
) -> Labelled:
    """Multiply `x` by `y`, summing over the shared labels that are not in `keep`."""
    shared = [label for label in x.labels if label in y.labels]
    summed = [label for label in shared if label not in keep]
    batch = [label for label in shared if label in keep]
    labels = (*batch, *(label for label in x.labels + y.labels if label not in shared))
    dimensions: Any = tuple(
        tuple(tuple(map(side.labels.index, group)) for side in (x, y))
        for group in (summed, batch)
    )
    product = lax.dot_general(
        x.array, y.array, dimensions, out_sharding=placement.sharding(labels), **options
    )
    return Labelled(product, labels)
