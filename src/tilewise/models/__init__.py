"""A model as a callable on NumPy arrays."""
