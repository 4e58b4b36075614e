"""What a format's module provides, and the table of those that tilewise opens or writes."""

from collections.abc import Mapping
from pathlib import PurePath
from typing import Any, Protocol

import xarray as xr

from tilewise.storage.formats import geotiff, netcdf, npy
from tilewise.storage.formats.zarr import reading
from tilewise.storage.formats.zarr.groups import ResultGroup
from tilewise.storage.sources.zarr import ZarrArray
from tilewise.storage.stores.location import Location


class Format(Protocol):
    def recognises(self, location: Location) -> bool:
        """Whether it is in this format, by its contents and not its name."""

    def open(self, location: Location, level: int) -> xr.DataArray | Mapping[Any, xr.DataArray]:
        """Its lazy array, or its arrays by name. It raises `NoSuchLevel` for a level that is not there."""


class FileFormat(Format, Protocol):
    """A format of one local file that jobs can write. It is filled from Zarr arrays once their tasks are done."""

    NAME: str
    #: Bytes that its library holds while writing.
    MEMORY: int

    def check(self, group: ResultGroup) -> None:
        """Refuse, before any work, what the format cannot hold."""

    def write(self, out: Location, group: ResultGroup, cells: Mapping[Any, ZarrArray], record: str) -> None:
        """Write the file block by block, with the job's `record` in it."""

    def read_record(self, location: Location) -> str | None: ...


NAMES = "Zarr, OME-Zarr, webknossos, NetCDF, GeoTIFF, TIFF and .npy"
#: The first that recognises a location opens it.
OPENED: tuple[Format, ...] = (geotiff, netcdf, npy, reading)
#: By an output's suffix. Any other output is Zarr.
WRITTEN: dict[str, FileFormat] = {".tif": geotiff, ".tiff": geotiff, ".nc": netcdf}


def file_format(out: Location) -> FileFormat | None:
    return WRITTEN.get(PurePath(out.name).suffix.lower())
