"""Datasets for PyTorch (`loaders.torch`) and Keras (`loaders.keras`)."""
