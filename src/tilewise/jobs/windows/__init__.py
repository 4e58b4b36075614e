"""`tw.windows`: where windows lie, and reading them."""
