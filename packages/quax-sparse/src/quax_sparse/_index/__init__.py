"""Lists of indices, known or traced: sorting and searching them, and sums by index."""
