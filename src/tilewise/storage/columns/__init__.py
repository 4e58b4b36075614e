"""A table's arrays, which grow and are read along their first axis."""
