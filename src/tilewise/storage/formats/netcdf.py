"""NetCDF 3 and 4."""

import math
from collections.abc import Mapping
from contextlib import closing
from typing import Any

import numpy as np
import xarray as xr
from xarray.backends import CachingFileManager, NetCDF4DataStore

from tilewise.geometry.boxes import Shape, Tiling, whole
from tilewise.runtime.extras import require
from tilewise.storage.formats import journal
from tilewise.storage.formats.pyramids.levels import require_level
from tilewise.storage.formats.zarr.groups import ResultArray, ResultGroup
from tilewise.storage.sources.hdf5_lock import LOCK, alone_in_hdf5
from tilewise.storage.sources.zarr import ZarrArray
from tilewise.storage.stores.location import Location

NAME = "NetCDF"
#: Bytes that the library itself holds while writing.
MEMORY = 2**24
_CHUNK_CACHE = 2**21


def recognises(location: Location) -> bool:
    return location.starts_with(b"CDF\x01", b"CDF\x02", b"CDF\x05", b"\x89HDF\r\n\x1a\n")


def open(location: Location, level: int) -> xr.Dataset:
    require_level(location, level, 1)
    netcdf4, path = require("netCDF4", "netcdf"), location.path
    with alone_in_hdf5(), netcdf4.Dataset(path) as file:
        # The library reads what is missing from a classic file as zeros.
        if file.data_model.startswith("NETCDF3") and path.stat().st_size < (least := _classic_size(file)):
            raise OSError(f"it is truncated: {path.stat().st_size} bytes of at least {least}")
    with alone_in_hdf5():
        store = NetCDF4DataStore(
            CachingFileManager(_open_file, str(path), mode="r", lock=LOCK), mode="r", lock=LOCK
        )
        dataset = xr.open_dataset(store, engine="store", decode_coords="all", cache=False)
    dataset.encoding["source"] = str(path)
    return dataset


def _open_file(path: str, mode: str) -> Any:
    """The library would keep up to 64 MB of each variable's chunks, beside our own cache and outside its budget."""
    file = require("netCDF4", "netcdf").Dataset(path, mode)
    if file.data_model.startswith("NETCDF4"):
        for variable in file.variables.values():
            variable.set_var_chunk_cache(size=_CHUNK_CACHE)
    return file


def _classic_size(file: Any) -> int:
    """The header and the cells of a classic file, without any spare room after the header."""

    def padded(value: Any) -> int:
        size = len(value.encode("ascii", "replace")) if isinstance(value, str) else np.asarray(value).nbytes
        return 4 + size + -size % 4

    def attributes(owner: Any) -> int:
        return 8 + sum(padded(name) + 4 + padded(owner.getncattr(name)) for name in owner.ncattrs())

    size = 24 + sum(padded(name) + 4 for name in file.dimensions) + attributes(file)
    for name, v in file.variables.items():
        size += padded(name) + 16 + 4 * v.ndim + attributes(v) + math.prod(v.shape) * v.dtype.itemsize
    return size


def read_record(location: Location) -> str | None:
    with alone_in_hdf5(), require("netCDF4", "netcdf").Dataset(location.path) as file:
        return getattr(file, journal.ATTRIBUTE, None)


def check(group: ResultGroup) -> None:
    require("netCDF4", "netcdf")
    for array in group.arrays.values():
        if array.dtype.kind not in "biuf" or array.dtype == np.float16:
            raise ValueError(f"NetCDF cannot hold {array.dtype}. Use float32, or write Zarr.")


def write(out: Location, group: ResultGroup, cells: Mapping[Any, ZarrArray], record: str) -> None:
    coordinates = group.coordinates().assign_attrs({journal.ATTRIBUTE: record})
    with alone_in_hdf5():
        with closing(NetCDF4DataStore.open(out.url, "w", lock=LOCK)) as store:
            coordinates.dump_to_store(store)
        file = require("netCDF4", "netcdf").Dataset(out.path, "a")
    try:
        for name, array in group.arrays.items():
            source = cells[name]
            with alone_in_hdf5():
                variable = _create_variable(file, name, array, source.chunks or ())
            for box in Tiling(whole(source.shape), source.shard):
                values = source.read(box).view(variable.dtype)
                with alone_in_hdf5():  # Only for a block at a time, so that other threads' reads go on.
                    variable[box or ...] = values
    finally:
        with alone_in_hdf5():
            file.close()


def _create_variable(file: Any, name: str, array: ResultArray, chunks: Shape) -> Any:
    stored = array.stored_attrs()
    for dim, n in array.frame.sizes.items():
        if dim not in file.dimensions:
            file.createDimension(dim, n)
    if array.dtype == bool:  # xarray's way of storing booleans.
        stored["dtype"] = "bool"
    variable = file.createVariable(
        name,
        np.dtype("int8" if array.dtype == bool else array.dtype.name),  # By name, for the native byte order.
        array.frame.dims,
        compression="zlib",
        complevel=1,
        fletcher32=bool(chunks),
        chunksizes=[max(1, min(c, n)) for c, n in zip(chunks, array.frame.shape, strict=True)] or None,
        fill_value=stored.pop("_FillValue", False),
    )
    variable.setncatts(stored)
    variable.set_auto_maskandscale(False)
    variable.set_var_chunk_cache(2**20)
    return variable
