"""`explain` and `strict`: seeing where a program falls back to dense arrays."""
