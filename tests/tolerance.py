"""Comparing floats with a tolerance that follows from the size of the data."""

import numpy as np

# A few roundings in float32. Processors differ in the order of their sums and in
# whether they fuse a product with one, so an entry that cancels is never exactly 0.
ROUNDING = 8 * float(np.finfo(np.float32).eps)


def assert_near(actual, expected, rtol=0.0, of_largest=ROUNDING, err_msg=""):
    """Allow each entry `rtol` of its own size plus `of_largest` of the largest's."""
    sizes = np.abs(np.asarray(expected).astype(complex))
    largest = sizes.max(where=np.isfinite(sizes), initial=0)
    np.testing.assert_allclose(
        actual, expected, rtol, of_largest * largest, err_msg=err_msg
    )
