"""What the numbers in the cells mean: bands, packing, classes and colours."""
