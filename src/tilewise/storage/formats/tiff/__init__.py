"""TIFF as tifffile reads it, on disk or on a server, and OME-TIFF outputs."""
