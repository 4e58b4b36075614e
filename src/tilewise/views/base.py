"""What all views share: knowing their sources, telling valid cells, and becoming xarray."""

import hashlib
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from tilewise.coords.frame import MASK, NODATA_KEYS, Frame
from tilewise.geometry.boxes import Box, box_shape
from tilewise.storage.sources.base import Source, locations_of
from tilewise.storage.sources.cache import read_shared
from tilewise.storage.sources.derived import Derived
from tilewise.storage.sources.lazy import lazy_array, lazy_variable
from tilewise.storage.stores.location import Location
from tilewise.storage.variables import Variable


class View(Source):
    """A source made of `parts`. `how` is all else that its cells depend on, but for its coordinates."""

    def __init__(self, parts: Sequence[Source], how: str) -> None:
        self._parts, self._how = parts, how
        self.waits = any(part.waits for part in parts)

    def locations(self) -> Iterable[Location]:
        return locations_of(self._parts)

    def recipe(self, files: bool = True) -> str:
        paths = [location.url for location in self.locations()] if files else []
        inner = [part.recipe(files) for part in self._parts]
        hashed = hashlib.blake2b(repr((paths, inner)).encode(), digest_size=8).hexdigest()
        named = f" of {len(paths):,} files, {paths[0]} to {paths[-1]}" if paths else ""
        return f"{self._how}{named}, hash {hashed}"

    def version(self) -> str:
        return f"{self._how} {[part.version() for part in self._parts]}"


def sources_of(variables: Iterable[Variable]) -> list[Source]:
    """Those of their cells and their masks."""
    return [each.source for variable in variables for each in (variable, variable.mask) if each is not None]


def read_valid(variable: Variable, box: Box, nan: bool = True) -> tuple[np.ndarray, np.ndarray | None]:
    """The cells of `box`, and where they are not nodata, masked or, with `nan`, NaN. None stands for everywhere."""
    values, nodata = read_shared(variable.source, box), variable.held_nodata
    valid = None
    if nan and values.dtype.kind == "f" and values.size and np.isnan(values.min()):
        valid = values == values
    if nodata is not None and nodata == nodata:
        valid = values != nodata if valid is None else valid & (values != nodata)
    if (mask := variable.mask) is not None:
        shown = read_shared(Spread(mask, variable) if mask.dims != variable.dims else mask.source, box)
        valid = shown if valid is None else valid & shown
    return values, None if valid is None or valid.all() else valid


class Spread(Derived):
    """`variable` with the dimensions of `like`, repeated along those that it lacks."""

    def __init__(self, variable: Variable, like: Variable) -> None:
        super().__init__(variable.source, variable.source.dtype)
        self._axes = [like.dims.index(dim) for dim in variable.dims]
        # It has no chunks, so that the cache keeps those of its source.
        self.shape, self.chunks, self.origin = like.source.shape, None, ()

    def read(self, box: Box) -> np.ndarray:
        values = read_shared(self.source, tuple(box[axis] for axis in self._axes))
        others = [axis for axis in range(len(box)) if axis not in self._axes]
        return np.broadcast_to(
            np.expand_dims(values.transpose(np.argsort(self._axes)), others), box_shape(box)
        )


class _Everywhere(Source):
    overhead, dtype = 1, np.dtype(bool)

    def __init__(self, shape: Sequence[int]) -> None:
        self.shape = tuple(shape)

    def read(self, box: Box) -> np.ndarray:
        return np.broadcast_to(True, box_shape(box))


def mask_over(variable: Variable, dims: Sequence[Hashable]) -> Variable:
    """Its mask on these of its dimensions, as a variable whose nodata is False. Without a mask, all is true."""
    shape = [variable.source.shape[variable.dims.index(dim)] for dim in dims]
    everywhere = Variable(_Everywhere(shape), tuple(dims), nodata=False)
    if (mask := variable.mask) is None:
        return everywhere
    return replace(everywhere, source=mask.source if mask.dims == tuple(dims) else Spread(mask, everywhere))


def mask_dims(variables: Sequence[Variable], needed: Iterable[Hashable]) -> list[Hashable]:
    """The dimensions of any of their masks, and those `needed`."""
    dims = {*needed, *(dim for variable in variables if variable.mask for dim in variable.mask.dims)}
    return [dim for dim in variables[0].dims if dim in dims]


def nodata_for_gaps(variable: Variable) -> Any:
    """What marks the cells that a view lacks. Integers that declare no nodata have None, and get a mask."""
    nodata, dtype = variable.held_nodata, variable.source.dtype
    if dtype.kind == "b" and variable.nodata is None:
        return None
    return dtype.type(np.nan) if nodata is None and dtype.kind == "f" else nodata


def store(values: np.ndarray, nodata: Any, out: np.ndarray, may_overshoot: bool = False) -> None:
    """Put computed floats in `out`, rounded if need be, with NaN as `nodata` or 0. `values` is used up."""
    missing = values != values if np.isnan(values.min()) else None
    if out.dtype.kind != "f":
        if missing is not None:
            values[missing] = 0
        low, high = (0, 1) if out.dtype.kind == "b" else (np.iinfo(out.dtype).min, np.iinfo(out.dtype).max)
        if (
            may_overshoot or out.dtype.itemsize == 8
        ):  # The largest 64-bit integers round up to a float beyond them.
            values.clip(low, high if out.dtype.itemsize < 8 else np.nextafter(float(high), 0), out=values)
        np.rint(values, out=values)
    np.copyto(out, values, "unsafe")
    if nodata is not None and out.dtype.kind in "iu" and (taken := out == nodata).any():
        out[taken] = nodata + 1 if nodata < high else nodata - 1  # A valid cell must not turn into nodata.
    if missing is not None and nodata is not None:
        out[missing] = nodata


def dressed(variable: Variable, frame: Frame, name: Hashable) -> xr.DataArray:
    coords, attrs = dict(frame.only(variable.dims).coords), dict(variable.attrs)
    if variable.mask is not None:
        coords[MASK] = lazy_variable(variable.mask.source, variable.mask.dims)
    nodata, declared = variable.held_nodata, [key for key in NODATA_KEYS if key in attrs]
    attrs = {key: value for key, value in attrs.items() if key not in declared}
    if nodata is not None and (declared or nodata == nodata):
        attrs |= dict.fromkeys(declared or ["_FillValue"], nodata)
    array = lazy_array(variable.source, variable.dims, coords, attrs, name)
    if nodata != nodata and not declared:  # Where xarray keeps it, for cells that it has decoded.
        array.encoding["_FillValue"] = np.nan
    return array
