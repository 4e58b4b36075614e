"""STAC items as a lazy array."""
