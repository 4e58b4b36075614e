"""`tw.open`: telling formats apart by their contents, whatever the suffix."""

import os
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import xarray as xr

from tilewise.runtime.budget import whole_number
from tilewise.storage.formats import known
from tilewise.storage.formats.pyramids.levels import NoSuchLevel
from tilewise.storage.stores.location import Location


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
    is_file = location.local is not None and location.local.is_file()
    for form in known.OPENED:
        if form.recognises(location):
            try:
                return form.open(location, level)
            except Exception as error:
                # A library's own error seldom names the file.
                if is_file and not isinstance(error, NoSuchLevel | ModuleNotFoundError | PermissionError):
                    raise OSError(f"{location} cannot be read: {error}") from error
                raise
    fault = "in an unknown format" if location.path.stat().st_size else "empty"
    raise ValueError(f"{location} is {fault}. tilewise opens {known.NAMES}.")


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
    return found[wanted] if isinstance(found, xr.Dataset) else xr.Dataset({n: found[n] for n in wanted})
