"""The Quantity type, its operators, and NumPy's functions on it."""
