"""The sparse array type."""

import sys
from collections.abc import Callable, Mapping, Sequence
from types import NotImplementedType
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.core
import numpy as np
import scipy.sparse
from jax.typing import ArrayLike, DTypeLike

import quax

from ._index.arrays import is_traced, on_device
from ._index.limit import check_dense, dense_budget, fits_dense
from ._pattern import Pattern
from ._storage import assembly, construction, conversion, hooks, restoring, selection
from ._storage.construction import Numbers
from ._storage.deferred import DeferredOverlay, defer_elementwise
from ._storage.sharding import with_automatic_sharding
from ._storage.storage import Overlay, Storage, Wrapper, derived_from, unwrap


def _refusing_scipy(method: Callable[..., Any]) -> Callable[..., Any]:
    def checked(self: "BCOO", other: object) -> Any:
        if scipy.sparse.issparse(other):
            raise TypeError(
                "Cannot multiply or compare a BCOO and a scipy sparse matrix. Convert "
                "one, with `BCOO.from_scipy(matrix)` or `a.to_scipy()`."
            )
        return method(self, other)

    return checked


class BCOO(quax.Operators, Wrapper, quax.ArrayValue):
    """A sparse array: a list of entries and their indices.

    Its axes are `n_batch` batch axes, each member with its own entries; `n_sparse`
    axes that the indices address; and `n_dense` axes, of the block that each entry
    holds. Entries may come in any order, and duplicates add up.

    The indices are a leaf, so one compilation serves every array with as many
    entries. `plan` makes them static instead, which is faster.

    Args:
        args: `(data, indices)`, of shapes `(*batch, nse, *dense)` and
            `(*batch, nse, n_sparse)`. A batch axis of length one is broadcast.
        shape: The shape of the array.

    Raises:
        ValueError: If the shapes disagree, or an index is out of range or negative.
            With traced indices, such an entry is padding if its value is zero. Any
            other gives NaN, or for integers an error at run time.

    Examples:
        >>> import jax.numpy as jnp
        >>> from quax_sparse import BCOO
        >>> a = BCOO(([2.0, 3.0], [[0, 1], [1, 0]]), shape=(2, 2))
        >>> a @ jnp.array([1.0, 10.0])
        Array([20.,  3.], dtype=float32)
        >>> a * a
        BCOO(float32[2, 2], nse=2)
    """

    substitutes: ClassVar[Mapping[str, str]] = {
        "take_rows": "`a.take_rows` before the call of `quaxify`, or else `a[rows]`",
        "toarray": "the array itself",
    }

    # Pickles hold these names. The batch and dense shapes are read off the leaves, so
    # `vmap`, `scan` and `shard_map` may slice and stack them freely.
    _data: jax.Array
    _indices: jax.Array | None
    _pattern: Pattern | None = eqx.field(static=True)
    _sparse_shape: tuple[int, ...] = eqx.field(static=True)
    _may_have_blanks: bool = eqx.field(static=True, default=False)

    def __init__(self, args: tuple[Numbers, Numbers], *, shape: Sequence[int]) -> None:
        vars(self).update(zip(_FIELDS, construction.from_entries(args, shape)))

    def __check_init__(self) -> None:
        construction.check_plain(self._data)

    def __setstate__(self, fields: dict[str, Any]) -> None:
        vars(self).update(restoring.unpickled(fields))

    @classmethod
    def from_dense(
        cls,
        array: ArrayLike,
        *,
        nse: int | None = None,
        n_batch: int = 0,
        n_dense: int = 0,
    ) -> "BCOO":
        """The non-zero elements of an array.

        Args:
            array: Any array.
            nse: How many entries to store for each member of the batch; spare ones
                are padding. Needed if `array` is traced. Too few is an error, raised
                at run time if `array` is traced.
            n_batch: How many leading axes are batch axes.
            n_dense: How many trailing axes are dense.
        """
        if isinstance(array, BCOO):
            array = array.todense()
        return wrap(construction.from_dense(array, nse, n_batch, n_dense))

    @classmethod
    def from_scipy(
        cls,
        matrix: scipy.sparse.sparray | scipy.sparse.spmatrix,
        *,
        dtype: DTypeLike | None = None,
        nse: int | None = None,
        n_batch: int = 0,
    ) -> "BCOO":
        """Convert a scipy sparse array or matrix of any format.

        The entries are sorted, duplicates are summed and explicit zeros are kept.

        Args:
            matrix: It is left unchanged.
            dtype: By default the matrix's, narrowed to 32 bits unless JAX has 64
                enabled. A value that does not fit is an error.
            nse: As in `from_dense`.
            n_batch: As in `from_dense`. With 1, a matrix is stored row by row, and
                can be sharded by rows.
        """
        return wrap(conversion.from_scipy(matrix, dtype, nse, n_batch))

    @classmethod
    def from_jax(cls, array: Any) -> "BCOO":
        """Convert a `BCOO` or `BCSR` of `jax.experimental.sparse`, traced or not."""
        return wrap(conversion.from_jax(array))

    def todense(self) -> jax.Array:
        """The dense array, unless it is over the limit of `set_dense_limit`."""
        check_dense(self.shape, self.dtype, "`todense`")
        return _dense(self)

    def toarray(self) -> np.ndarray:
        """`todense()` as a NumPy array, as in scipy. Not for use under `jit`."""
        return np.array(self.todense())

    def to_scipy(self) -> scipy.sparse.csr_array | scipy.sparse.coo_array:
        """A `scipy.sparse.csr_array`, or a `coo_array` if this is not a matrix."""
        return conversion.to_scipy(unwrap(self))

    def to_jax(self) -> Any:
        """A `jax.experimental.sparse.BCOO` of the same entries."""
        return conversion.to_jax(self.data, self.indices, self.shape)

    def plan(self) -> "BCOO":
        """The same array with its pattern as static metadata.

        The values are then the only leaf, so `jax.grad` and optimisers work as they
        are. Products are faster, and results hold exactly the entries they need. Each
        new pattern costs a compilation. Duplicates are summed, padding is dropped,
        explicit zeros stay, and `data` and `indices` are in row-major order.

        Batch axes stay if all members have the same indices, and else become sparse.
        `a.T` keeps the storage order of `a`, so `a.T.plan()` multiplies faster.

        Raises:
            TypeError: If the indices are traced. The values may be.

        Examples:
            >>> import jax, jax.numpy as jnp
            >>> from quax_sparse import BCOO
            >>> a = BCOO.from_dense(jnp.diag(jnp.array([2.0, 3.0]))).plan()
            >>> jax.grad(lambda a: (a @ a).sum())(a).data
            Array([4., 6.], dtype=float32)
        """
        return self._holding(assembly.plan(unwrap(self)))

    def with_data(self, data: ArrayLike) -> "BCOO":
        """The same pattern with new values, given in the shape and order of `data`."""
        return wrap(construction.with_data(unwrap(self), data))

    def sum_duplicates(self) -> "BCOO":
        """The same array with one entry per position. Spare entries become padding."""
        return self._holding(unwrap(self).without_duplicates())

    def eliminate_zeros(self) -> "BCOO":
        """The same array without its stored zeros, after summing duplicates.

        A planned array stays planned. But if the values or the indices are traced, the
        result is unplanned and keeps its size, with padding in place of the zeros.
        An entry that is removed gets a zero gradient.
        """
        return wrap(
            selection.eliminate_zeros(unwrap(self))._replace(may_have_blanks=False)
        )

    def take_rows(self, rows: ArrayLike, *, nse: int | None = None) -> "BCOO":
        """`self[rows]` as an unplanned array, so that all batches compile alike.

        For a planned array, the cost follows the rows taken and not the whole matrix.

        Args:
            rows: A vector of row numbers, which may be traced, repeat or be negative.
                One out of range is an error, raised at run time if it is traced.
            nse: How many entries to store; spare ones are padding. Too few is an
                error, raised at run time if need be. By default, what the rows have;
                or if they are traced, as many as if all were the longest row. Needed
                if this array's indices are traced.

        Examples:
            >>> import jax, jax.numpy as jnp
            >>> from quax_sparse import diags
            >>> take = jax.jit(lambda a, rows: a.take_rows(rows, nse=2))
            >>> take(diags([1, 2, 3]), jnp.array([2, 0])).todense()
            Array([[0, 0, 3],
                   [1, 0, 0]], dtype=int32)
        """
        return self._holding(selection.take_rows(unwrap(self), rows, nse))

    @property
    def data(self) -> jax.Array:
        """The stored values, of shape `(*batch, nse, *dense)`.

        A planned array's are in row-major order. An unplanned one's are as listed.
        """
        return construction.public_data(self._stored())

    @property
    def indices(self) -> jax.Array:
        """The int32 position of each of `data`, of shape `(*batch, nse, n_sparse)`."""
        return construction.public_indices(self._stored())

    @property
    def nse(self) -> int:
        """The number of entries in each member of the batch, padding included."""
        return self._stored().slots

    @property
    def nnz(self) -> int:
        """The number of stored positions, zeros included, as in `to_scipy().nnz`.

        Unlike `nse`, it counts the whole batch, and neither padding nor duplicates.

        Raises:
            TypeError: If the indices are traced.
        """
        if is_traced(self._indices):
            raise TypeError(
                "`nnz` needs to read the indices, but they are traced. Use `nse`, "
                "which counts padding too, or `plan()` the array outside `jit`."
            )
        return self._stored().distinct()

    @property
    def n_batch(self) -> int:
        """The number of batch axes."""
        return self._stored().n_batch

    @property
    def n_sparse(self) -> int:
        """The number of sparse axes."""
        return len(self._sparse_shape)

    @property
    def n_dense(self) -> int:
        """The number of dense axes."""
        return len(self._stored().dense_shape)

    @property
    def is_planned(self) -> bool:
        """Whether the pattern is static metadata: see `plan`."""
        return self._pattern is not None

    def aval(self) -> jax.core.ShapedArray:
        storage = Storage(self._data, self._indices, self._pattern, self._sparse_shape)
        construction.check_leaves(storage)
        return hooks.aval(storage)

    def materialise(self) -> jax.Array:
        check_dense(self.shape, self.dtype, "an operation with no sparse result")
        return _dense(self)

    defer_elementwise = staticmethod(defer_elementwise)

    def join(
        self, other: ArrayLike | quax.Value
    ) -> "tuple[BCOO, BCOO] | NotImplementedType":
        joined = hooks.join(unwrap(self), unwrap(other))
        return NotImplemented if joined is None else (wrap(joined[0]), wrap(joined[1]))

    def fit_into(self, like: Any) -> "BCOO | NotImplementedType":
        fitted = hooks.fit_into(unwrap(self), unwrap(like))
        return NotImplemented if fitted is None else like._holding(fitted)

    def leaf_axes(self, axis: int) -> tuple[int | None, ...] | NotImplementedType:
        axes = hooks.leaf_axes(self._stored(), axis)
        return NotImplemented if axes is None else axes

    def with_shape(self, shape: tuple[int, ...]) -> Self:
        return self

    def checkpoint_key(self) -> str:
        masked = ",masked" if self._may_have_blanks else ""
        if self._pattern is None:
            return f"sparse_shape={'x'.join(map(str, self._sparse_shape))}{masked}"
        return f"pattern={self._pattern.digest}{masked}"

    def dense_budget(self) -> tuple[int, str]:
        return dense_budget()

    def index_in_steps(self, index: object) -> Sequence[object] | NotImplementedType:
        steps = hooks.index_in_steps(self._stored(), index)
        return NotImplemented if steps is None else steps

    def to_tangent(self, leaves: Self, *, cotangent: bool) -> "BCOO":
        return wrap(hooks.to_tangent(unwrap(self), leaves._data, cotangent))

    def from_tangent(
        self, tangent: ArrayLike | quax.Value, *, cotangent: bool
    ) -> "BCOO":
        if not isinstance(tangent, BCOO | DeferredOverlay):
            # Not checked against the dense limit: XLA often computes only the elements
            # of a dense tangent that we read.
            tangent = quax.materialise(tangent)
        return wrap(hooks.from_tangent(unwrap(self), unwrap(tangent), cotangent))

    def _stored(self) -> Storage:
        return Storage(
            self._data,
            self._indices,
            self._pattern,
            self._sparse_shape,
            self._may_have_blanks,
            type(self).is_dense,
        )

    def _contents(self) -> Storage:
        return self._stored().map_leaves(on_device)

    def _holding(self, entries: Storage) -> "BCOO":
        """Another arrangement of this array's entries."""
        return wrap(derived_from(entries, [self._stored()]))

    # Left to scipy, `*` could be a matrix product, and `==` would be a bare False.
    __mul__ = _refusing_scipy(quax.Operators.__mul__)
    __eq__ = _refusing_scipy(quax.Operators.__eq__)
    __ne__ = _refusing_scipy(quax.Operators.__ne__)
    __hash__ = quax.Operators.__hash__

    def __repr__(self) -> str:
        try:
            text = f"{self.dtype.name}{list(self.shape)}, nse={self.nse}"
        except (AttributeError, TypeError, ValueError):
            # `jax.tree.map` and `eqx.filter` may put anything in the leaves' place.
            return (
                f"BCOO(data={self._data!r}, indices={self._pattern or self._indices!r})"
            )
        counts = {"n_batch": self.n_batch, "n_dense": self.n_dense}
        text += "".join(f", {name}={n}" for name, n in counts.items() if n)
        return f"BCOO({text}, planned)" if self.is_planned else f"BCOO({text})"


BCOO._pattern = restoring.FollowsLeaves()  # pyright: ignore[reportAttributeAccessIssue]


class Implied(quax.StandIn, BCOO):
    """A sparse array that comes from a huge `jnp.eye`, and from no `BCOO`.

    Its program was written for plain arrays, and may have run with them. So nothing is
    refused for its sake, and wherever being sparse could show, it becomes plain if that
    is within the dense limit.
    """

    def materialise(self) -> jax.Array:
        return _dense(self)

    def for_other_types(self) -> BCOO | NotImplementedType:
        if fits_dense(self.shape, self.dtype):
            return NotImplemented
        return wrap(unwrap(self)._replace(is_implied=False))

    def public_form(self) -> BCOO | jax.Array:
        sparse = self.for_other_types()
        return _dense(self) if sparse is NotImplemented else sparse

    def dense_budget(self) -> tuple[int, str]:
        return sys.maxsize, ""

    def to_tangent(self, leaves: BCOO, *, cotangent: bool) -> BCOO | NotImplementedType:
        if cotangent and fits_dense(self.shape, self.dtype):
            return NotImplemented
        return BCOO.to_tangent(self, leaves, cotangent=cotangent)


class Eye(Implied):
    """The result of `jnp.eye` itself, which is returned plain at any size."""

    def public_form(self) -> jax.Array:
        return _dense(self)


def _dense(array: BCOO) -> jax.Array:
    return with_automatic_sharding(Storage.dense, [unwrap(array)], array.aval)


_FIELDS = "_data", "_indices", "_pattern", "_sparse_shape", "_may_have_blanks"


def wrap(x: object, implied: type[Implied] = Implied) -> Any:
    """The inverse of `unwrap`, with no checks."""
    if isinstance(x, Overlay):
        return DeferredOverlay.of(x)
    if not isinstance(x, Storage):
        return x
    array = object.__new__(implied if x.is_implied else BCOO)
    vars(array).update(zip(_FIELDS, x))
    return array
