"""A Value that a rule makes of plain arrays, unknown to the user."""

from typing import Any, ClassVar

from .array_value import ArrayValue
from .base import materialise


class StandIn(ArrayValue):
    """A cheaper form of an array that the program built as a plain one.

    A rule that names no Value may return a subclass of this, as `quax_sparse` does for
    a huge `jnp.eye`. Rules and sub-programs see it as they see any Value. Other code
    takes it for the plain array, and it becomes that where no rule names it, which
    `explain` and `strict` do not report.
    """

    is_dense: ClassVar[bool] = True
    _poses_as_array: ClassVar[bool] = True

    def public_form(self) -> Any:
        return materialise(self)

    def for_other_types(self) -> Any:
        """What another type's `default` gets in place of this: by default, the array.

        Returns:
            An ordinary Value, where the array would be too large; or `NotImplemented`.
        """
        return NotImplemented
