"""Putting adapters on a model, and taking them off."""
