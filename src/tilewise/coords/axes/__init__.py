"""One axis at a time: its positions, bounds, units and direction."""
