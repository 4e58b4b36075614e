"""Zarr arrays and xarray groups, as lazy xarray objects whose cells come through `ZarrArray`."""

import warnings
from typing import Any

import numpy as np
import xarray as xr
import zarr

from tilewise.storage.formats import journal
from tilewise.storage.sources.base import Source
from tilewise.storage.sources.lazy import lazy_variable
from tilewise.storage.sources.wrapping import as_source
from tilewise.storage.sources.zarr import ZarrArray
from tilewise.storage.stores.location import Location

_DECODED = ("scale_factor", "add_offset", "missing_value", "_Unsigned")


def read(
    store: Any, location: Location | None, ours: bool = False
) -> xr.DataArray | xr.Dataset | dict[str, Any]:
    """An array, an xarray group, or the arrays of any other group by name. A zip file has no `location`."""

    def source(array: zarr.Array) -> Source:
        return (
            as_source(array) if location is None else ZarrArray(location / array.path, array, complete=ours)
        )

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
        return {
            name: _array(array, source(array)) for name, array in members if isinstance(array, zarr.Array)
        }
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
    if isinstance(
        attrs.get("_FillValue"), str
    ):  # xarray's encoding of it, which means nothing to other readers.
        del attrs["_FillValue"]
    return xr.DataArray(lazy_variable(source, dims, attrs), name=array.basename or None)
