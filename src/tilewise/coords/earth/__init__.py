"""Rasters on the ground: affine transforms, CRS and control points."""
