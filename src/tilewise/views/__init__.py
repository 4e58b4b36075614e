"""Lazy sources made of other sources."""
