"""NumPy's `.npy` files."""

import numpy as np
import xarray as xr

from tilewise.storage.formats.pyramids.levels import require_level
from tilewise.storage.sources.arrays import MappedSource
from tilewise.storage.sources.lazy import lazy_variable
from tilewise.storage.stores.location import Location


def recognises(location: Location) -> bool:
    return location.starts_with(b"\x93NUMPY")


def open(location: Location, level: int) -> xr.DataArray:
    require_level(location, level, 1)
    mapped = np.load(location.path, mmap_mode="r")
    source = MappedSource(location.url, mapped.offset, mapped.shape, mapped.dtype, mapped.strides)
    return xr.DataArray(lazy_variable(source, [f"dim_{axis}" for axis in range(mapped.ndim)]))
