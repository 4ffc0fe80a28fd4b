"""Gradients of a compact Value, such as a sparse one, through a custom backward rule.

Such a rule believes that the Value is dense, so it builds a dense cotangent, often as
a sum of outer products over the steps of a loop. All that is wanted of it is the
cotangent of the Value's leaves, which is linear in it. So each product is pulled back
to the leaves where it arises, and the sums run on those.
"""
