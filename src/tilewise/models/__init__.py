"""Turning a model into a callable on NumPy arrays."""
