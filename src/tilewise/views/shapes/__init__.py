"""Vector shapes: reading them, putting them on a grid, and burning them."""
