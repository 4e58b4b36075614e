"""Folders of keys: on disk, on S3 or behind HTTP."""
