"""Any raster that GDAL opens: GeoTIFF, JPEG 2000, VRT, GRIB, ENVI, ERDAS and the rest."""

from functools import partial
from importlib.util import find_spec
from typing import Any

import xarray as xr

from tilewise.runtime.extras import require
from tilewise.storage.formats.members import Members
from tilewise.storage.formats.rasters.cells import RasterCells, RasterMask, open_raster
from tilewise.storage.formats.rasters.header import overview_options, read_header
from tilewise.storage.sources.base import Source
from tilewise.storage.stores.location import Location


def recognises(location: Location) -> bool:
    if find_spec("rasterio") is None:
        return False
    try:
        open_raster(location.url).close()
    except require("rasterio.errors", "geo").RasterioIOError as error:
        # With any other error, a driver has taken the file, and opening it will say what is wrong.
        return "not recognized as" not in str(error)
    return True


def open(location: Location, level: int) -> Any:
    with open_raster(location.url) as file:
        inner = file.subdatasets
    if not inner:
        return read(location.url, level, location)
    # A name such as "GPKG:/data/a.gpkg:roads" is known by what follows the path.
    names = [name.rpartition(location.name)[2].strip('":/') or str(i) for i, name in enumerate(inner)]
    return Members(
        {short: partial(read, name, level, location) for short, name in zip(names, inner, strict=True)}
    )


def read(name: str, level: int, shown: object, direct: Source | None = None, strip: int = 0) -> xr.DataArray:
    """`direct` has the same cells, if they can be read without GDAL. `strip` is for `RasterCells`."""
    header, options = read_header(name, level, shown), overview_options(level)
    with open_raster(name, **options) as file:
        cells: Source = RasterCells(file, options, strip)
        mask = RasterMask(file, options, strip) if header.mask == "band" else None
    if direct is not None and (direct.shape, direct.dtype) == (cells.shape, cells.dtype):
        cells = direct
    return header.dress(cells, mask)
