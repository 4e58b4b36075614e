"""NetCDF 3 and 4, and the HDF5 files that are not NetCDF."""
