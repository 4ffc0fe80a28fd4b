"""Naming a model's tensors, selecting them, and telling what they are."""
