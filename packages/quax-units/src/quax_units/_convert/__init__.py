"""Magnitudes with their labels: checking, converting and showing them."""
