"""Zarr arrays and xarray groups."""
