"""Medical volumes, as scanners and ITK write them."""
