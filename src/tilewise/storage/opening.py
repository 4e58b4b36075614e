"""`tw.open`: telling formats apart by their contents, whatever the suffix."""

import os
import zipfile
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
import zarr

from tilewise.runtime.budget import whole_number
from tilewise.storage.formats import geotiff, journal, netcdf, tiff
from tilewise.storage.formats.pyramids import multiscale
from tilewise.storage.formats.zarr import reading as zarr_reading
from tilewise.storage.outputs.guards import beside
from tilewise.storage.sources.arrays import MappedSource
from tilewise.storage.sources.lazy import lazy_variable
from tilewise.storage.stores.location import Location
from tilewise.storage.stores.zarr import LocationStore

_FORMATS = "Zarr, OME-Zarr, webknossos, NetCDF, GeoTIFF, TIFF and .npy"


def open(
    path: str | os.PathLike[str] | Any,
    variable: str | Sequence[str] | None = None,
    *,
    level: int = 0,
    storage_options: Mapping[str, Any] | None = None,
) -> Any:
    """Open a file or store lazily, with its coordinates and CRS.

    Args:
        path: Zarr (an array, an xarray group, OME-Zarr, a webknossos layer), NetCDF, GeoTIFF, TIFF or `.npy`.
            Zarr may also be at an `s3://` or `http(s)://` URL.
        variable: The variable to take, where there are several. A list of names gives a `Dataset`.
        level: The level of a pyramid; 0 is the finest.
        storage_options: For URLs: `endpoint`, `region`, `anonymous`, `profile`, `key`, `secret`, `token`,
            `timeout`.

    Returns:
        A lazy `xarray.DataArray`, or a `Dataset` for a list of names.
    """
    location = Location.of(path, storage_options)
    found = read_all(location, whole_number("level", level, 0))
    if isinstance(found, xr.DataArray):
        if variable is None:
            return found
        # A file of one unnamed array takes whatever name it is asked for.
        names = [variable] if isinstance(variable, str) else list(variable)
        found = {found.name or (names[0] if names else None): found}
    return _select(found, variable, location)


def read_all(location: Location, level: int = 0) -> Any:
    """A `DataArray`, or a `Dataset` or dict of all that `location` holds."""
    path = location.local
    if path is not None and path.is_file():
        return _read_file(path, level)
    state, record = journal.inspect(location)
    if (image := multiscale.open_level(location, level)) is not None:
        return image
    if state == "absent":
        raise _explain_absence(location)
    _require_finest(location, level)
    return zarr_reading.read(LocationStore(location), location, ours=record is not None)


def _explain_absence(location: Location) -> Exception:
    path = location.local
    for holder in (location.parent, *([Location.of(beside(path, "parts"))] if path and path.name else [])):
        if (
            path
            and holder.local
            and (holder.local / "zarr.json").is_file() | (holder.local / ".zgroup").is_file()
        ):
            state = journal.inspect(holder)[0]
            if state == "unfinished" or holder != location.parent:
                journal.refuse_unfinished(location)
    if path is None:
        return FileNotFoundError(f"There is no Zarr store at {location}. Check the bucket and the path.")
    if path.exists():
        return ValueError(f"{location} is a folder, but not a Zarr store. tilewise opens {_FORMATS}.")
    return FileNotFoundError(f"{location} does not exist.")


def _require_finest(where: object, level: int) -> None:
    if level:
        raise ValueError(f"{where} is not a pyramid, so there is no level={level}.")


def _read_file(path: Path, level: int) -> Any:
    try:
        if tiff.recognises(path):
            return (geotiff if tiff.is_georeferenced(path) else tiff).read(path, level)
        with path.open("rb") as file:
            start = file.read(6)
        if start == b"\x93NUMPY":
            found: Any = _read_npy(path)
        elif netcdf.recognises(path):
            found = netcdf.read(path)
        elif start.startswith(b"PK"):
            found = _read_zip(path)
        else:
            found = None
    except IndexError as error:
        raise ValueError(str(error)) from None
    except (ModuleNotFoundError, PermissionError):
        raise
    except Exception as error:
        raise OSError(f"{path} cannot be read: {error}") from error
    if found is None:
        raise ValueError(
            f"{path} is {'in an unknown format' if start else 'empty'}. tilewise opens {_FORMATS}."
        )
    _require_finest(path, level)
    return found


def _read_npy(path: Path) -> xr.DataArray:
    mapped = np.load(path, mmap_mode="r")
    source = MappedSource(str(path), mapped.offset, mapped.shape, mapped.dtype, mapped.strides)
    return xr.DataArray(lazy_variable(source, [f"dim_{axis}" for axis in range(mapped.ndim)]))


def _read_zip(path: Path) -> Any:
    with zipfile.ZipFile(path) as file:
        if not {"zarr.json", ".zgroup", ".zarray"} & set(file.namelist()):
            raise ValueError(
                "it is a zip file, but not of a Zarr store. Pass np.load(path)[name] for an .npz"
            )
    return zarr_reading.read(zarr.storage.ZipStore(path, mode="r"), None)


def _select(found: Any, variable: Any, location: Location) -> Any:
    names: list[Hashable] = list(found)
    if variable is None:
        if len(names) != 1:
            fix = f" Choose one, as in variable={names[0]!r}, or a list of them." if names else ""
            raise ValueError(f"{location} has {len(names)} data variables: {names}.{fix}")
        return found[names[0]]
    wanted = [variable] if isinstance(variable, str) else list(variable)
    if unknown := [name for name in wanted if name not in found]:
        raise ValueError(f"{location} has no variable {unknown[0]!r}. It has {names}.")
    if isinstance(variable, str):
        return found[variable]
    return (
        found[wanted] if isinstance(found, xr.Dataset) else xr.Dataset({name: found[name] for name in wanted})
    )
