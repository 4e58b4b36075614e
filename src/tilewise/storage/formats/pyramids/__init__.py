"""Pyramids in Zarr: OME-Zarr images and webknossos layers."""
