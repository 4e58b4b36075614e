"""Integer arithmetic: boxes, window grids, tilings and permutations. No data, no I/O."""
