"""Zarr stores, zipped or not, as lazy xarray objects whose cells come through `ZarrArray`."""

import warnings
import zipfile
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np
import xarray as xr
import zarr

from tilewise.storage.formats import journal
from tilewise.storage.formats.pyramids import multiscale
from tilewise.storage.formats.pyramids.levels import require_level
from tilewise.storage.sources.base import Source
from tilewise.storage.sources.lazy import lazy_variable
from tilewise.storage.sources.wrapping import as_source
from tilewise.storage.sources.zarr import ZarrArray
from tilewise.storage.stores.location import Location
from tilewise.storage.stores.zarr import LocationStore

_DECODED = ("scale_factor", "add_offset", "missing_value", "_Unsigned")


def recognises(location: Location) -> bool:
    return location.starts_with(b"PK") or not (location.local and location.local.is_file())


def open(location: Location, level: int) -> Any:
    if location.starts_with(b"PK"):
        require_level(location, level, 1)
        with zipfile.ZipFile(location.path) as file:
            if not {"zarr.json", ".zgroup", ".zarray"} & set(file.namelist()):
                raise ValueError(
                    "it is a zip file, but not of a Zarr store. Pass np.load(path)[name] for an .npz"
                )
        return _read(zarr.storage.ZipStore(location.path, mode="r"), None)
    if (image := multiscale.open_level(location, level)) is not None:
        return image
    if (found := journal.inspect(location)).state == "absent":
        _explain_absence(location)
    require_level(location, level, 1)
    return _read(LocationStore(location), location, found.record)


def _explain_absence(location: Location) -> NoReturn:
    if location.local is None:
        raise FileNotFoundError(f"There is no Zarr store at {location}. Check the bucket and the path.")
    # It may be an array of an unfinished store, or a file whose job has not come to writing it.
    in_unfinished = journal.inspect(location.parent).state == "unfinished"
    if in_unfinished or journal.inspect(location.beside("parts")).state != "absent":
        journal.refuse_unfinished(location)
    if location.local.exists():
        raise ValueError(
            f"{location} is a folder, but not a Zarr store, OME-Zarr image or webknossos dataset."
        )
    raise FileNotFoundError(f"{location} does not exist.")


def _read(store: Any, location: Location | None, record: Mapping[str, Any] | None = None) -> Any:
    """An array, an xarray group, or the arrays of any other group by name. A zip file has no `location`."""

    def source(array: zarr.Array) -> Source:
        if location is None:
            return as_source(array)
        only = journal.stored_shards(record or {}, array.path)
        return ZarrArray(location / array.path, array, complete=record is not None, only=only)

    node = zarr.open(store, mode="r")
    if isinstance(node, zarr.Array):
        return _array(node, source(node))
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Failed to open Zarr store with consolidated metadata")
            raw = xr.open_zarr(store, chunks=None, decode_cf=False, zarr_format=node.metadata.zarr_format)
    except KeyError:  # Its arrays have no dimension names.
        raw = xr.Dataset()
    if not raw.variables:
        members = node.members(max_depth=None)
        return {name: _array(item, source(item)) for name, item in members if isinstance(item, zarr.Array)}
    sources = {}
    for name, variable in list(raw.data_vars.variables.items()):
        if variable.dtype.kind in "biufc" and variable.ndim:
            sources[name] = source(zarr.open_array(store, path=str(name), mode="r"))
            raw[name] = lazy_variable(sources[name], variable.dims, variable.attrs)
            raw.variables[name].encoding = variable.encoding
    dataset = xr.decode_cf(raw, decode_coords="all")
    for name in sources.keys() & dataset.data_vars.keys():
        if _is_unchanged(decoded := dataset.variables[name], sources[name].dtype):
            dataset[name] = lazy_variable(sources[name], decoded.dims, decoded.attrs)
            dataset.variables[name].encoding = decoded.encoding
    dataset.attrs.pop(journal.ATTRIBUTE, None)
    return dataset


def _is_unchanged(decoded: xr.Variable, dtype: np.dtype) -> bool:
    """Whether decoding leaves every value alone, so that reads may skip xarray."""
    fill = decoded.encoding.get("_FillValue")
    plain = not any(key in decoded.encoding for key in _DECODED)
    return plain and decoded.dtype == dtype and (fill is None or fill != fill)


def _array(array: zarr.Array, source: Source) -> xr.DataArray:
    attrs: dict[str, Any] = dict(array.attrs)
    names = attrs.pop("_ARRAY_DIMENSIONS", None) or getattr(array.metadata, "dimension_names", None)
    dims = [name or f"dim_{axis}" for axis, name in enumerate(names or [None] * array.ndim)]
    # As text, it is in xarray's encoding, which means nothing to other readers.
    if isinstance(attrs.get("_FillValue"), str):
        del attrs["_FillValue"]
    return xr.DataArray(lazy_variable(source, dims, attrs), name=array.basename or None)
