"""Taking dimension names, coordinates and the CRS off the data, and putting them back."""
