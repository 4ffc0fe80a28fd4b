"""Names for the types that recur in this package."""

from collections.abc import Sequence
from typing import Any

from jax.typing import ArrayLike

import quax

Item = ArrayLike | quax.Value
"""An operand or a result: a plain array, a Quantity or another Value."""

Magnitude = ArrayLike | quax.Value
"""An `Item` that has no unit, such as the numbers of a Quantity."""

Result = Item | Sequence[Item]
"""What a rule returns: a sequence if its primitive has several results."""

Fill = frozenset[float] | None
"""What `quax.known_fill` returns. It is `None` unless an array is known, when tracing,
to hold only 0, ±inf or NaN. Such an array is the same in any unit."""

Params = dict[str, Any]
"""A primitive's parameters."""

PyTree = Any
