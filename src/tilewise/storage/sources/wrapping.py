"""Any array as a `Source`."""

from typing import Any

import numpy as np
import tensorstore as ts
import xarray as xr
import zarr

from tilewise.geometry.boxes import Shape
from tilewise.runtime.extras import is_instance
from tilewise.storage.sources import arrays
from tilewise.storage.sources.arrays import ArraySource, IndexedSource, MappedSource
from tilewise.storage.sources.base import Source, read_as
from tilewise.storage.sources.dask import DaskSource
from tilewise.storage.sources.lazy import source_behind
from tilewise.storage.sources.zarr import ZarrArray
from tilewise.storage.stores.location import Location

#: A memory map up to this size is used like any array; a larger one is read in blocks, within the budget.
_LARGEST_PLAIN_MAP = 2**28


def as_source(data: Any) -> Source:
    """Wrap a NumPy, zarr, dask, h5py or tensorstore array, or an `xarray.Variable`. Nothing is read."""
    if isinstance(data, Source):
        return data
    if isinstance(data, xr.Variable):
        return _from_variable(data)
    if isinstance(data, np.ndarray):
        array = read_as(data)
        return (array.nbytes > _LARGEST_PLAIN_MAP and MappedSource.of(array)) or ArraySource(array)
    if isinstance(data, zarr.Array):
        if type(data.store) is zarr.storage.LocalStore:
            return ZarrArray(Location.of(data.store.root) / data.path, data)
        return IndexedSource(data, data.chunks)
    if isinstance(data, ts.TensorStore):
        return arrays.from_tensorstore(data)
    if is_instance(data, "dask.array", "Array"):
        return DaskSource(data)
    if is_instance(data, "h5py", "Dataset"):
        return arrays.from_h5py(data)
    if is_instance(data, "torch", "Tensor"):
        return ArraySource(read_as(data))
    raise TypeError(
        f"Cannot read a {type(data).__name__}. Pass a path, an xarray object, or a NumPy, zarr, dask, h5py or "
        "tensorstore array; np.asarray(data) converts lists and images. For many files or arrays, see "
        "tw.stack and tw.mosaic."
    )


def _from_variable(variable: xr.Variable) -> Source:
    if not isinstance(variable._data, np.ndarray) and variable.chunks is not None:
        return DaskSource(variable.data)
    if variable._in_memory:
        return as_source(variable.values)
    return source_behind(variable) or IndexedSource(variable, _stored_chunks(variable))


def _stored_chunks(variable: xr.Variable) -> Shape | None:
    """The chunks that the encoding recalls. After slicing they may be out of step, which costs only time."""
    preferred = variable.encoding.get("preferred_chunks") or {}
    if not any(dim in preferred for dim in variable.dims):
        return None
    return tuple(int(np.max(preferred.get(dim, 1))) for dim in variable.dims)
