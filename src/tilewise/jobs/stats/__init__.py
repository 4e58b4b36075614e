"""Statistics of cells."""
