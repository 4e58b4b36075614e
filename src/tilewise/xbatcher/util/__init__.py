"""Help with bug reports."""
