"""Every format that tilewise opens or writes."""

from pathlib import PurePath

from tilewise.storage.formats import geotiff, netcdf, npy
from tilewise.storage.formats.base import FileFormat, Format
from tilewise.storage.formats.zarr import reading
from tilewise.storage.stores.location import Location

NAMES = "Zarr, OME-Zarr, webknossos, NetCDF, GeoTIFF, TIFF and .npy"
#: The first that recognises a location opens it.
OPENED: tuple[Format, ...] = (geotiff, netcdf, npy, reading)
#: By an output's suffix. Any other output is Zarr.
WRITTEN: dict[str, FileFormat] = {".tif": geotiff, ".tiff": geotiff, ".nc": netcdf}


def file_format(out: Location) -> FileFormat | None:
    return WRITTEN.get(PurePath(out.name).suffix.lower())
