"""Results as an xarray group in Zarr."""

import re
import warnings
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xarray as xr
import zarr
from xarray.backends.zarr import FillValueCoder

from tilewise.coords.frame import Frame
from tilewise.storage.formats.zarr.layout import compressors


@dataclass(frozen=True)
class ResultArray:
    """One array of a result, before it has cells.

    Attributes:
        nodata: The value to declare as missing, if any.
        order: Groups of axes, for `choose_layout`.
        like: An array whose memory order a result in memory takes, so that nothing is transposed.
    """

    frame: Frame
    dtype: np.dtype
    attrs: dict[Any, Any] = field(default_factory=dict)
    nodata: Any = None
    order: list[list[int]] | None = None
    like: np.ndarray | None = None

    @property
    def nbytes(self) -> int:
        return int(np.prod(self.frame.shape, dtype=object)) * self.dtype.itemsize

    def stored_attrs(self) -> dict[str, Any]:
        """CF attributes for a file.

        Nodata other than NaN goes under `nodata`, which rioxarray reads: under `_FillValue`, xarray would
        turn classes into floats.
        """
        attrs = {key: self.attrs[key] for key in self.attrs if key not in ("_FillValue", "missing_value")}
        # rioxarray gives every raster a scale of 1 and an offset of 0, which xarray would decode to floats.
        packed = np.any(attrs.get("scale_factor", 1) != 1) or np.any(attrs.get("add_offset", 0) != 0)
        if not packed:
            attrs = {key: value for key, value in attrs.items() if key not in ("scale_factor", "add_offset")}
        if self.nodata is not None and self.dtype.kind != "b":
            masked = packed or self.nodata != self.nodata
            attrs["_FillValue" if masked else "nodata"] = self.dtype.type(self.nodata)
        if others := [str(name) for name in self.frame.coords if name not in self.frame.dims]:
            attrs["coordinates"] = " ".join(others)
        if self.frame.grid_mapping is not None:
            attrs["grid_mapping"] = self.frame.grid_mapping
        return attrs


def check_name(name: Hashable) -> None:
    """A variable's name becomes a folder's."""
    if not isinstance(name, str) or name in ("", "zarr.json") or re.search(r"^\.|^__|[/\\\0]", name):
        raise ValueError(f"{name!r} cannot name a stored array. Use text with no slash and no leading dot.")


@dataclass(frozen=True)
class ResultGroup:
    """The arrays of a result by name, and the attributes of the whole."""

    arrays: Mapping[Any, ResultArray]
    attrs: Mapping[Any, Any]

    def coordinates(self) -> xr.Dataset:
        coords = {name: coord for array in self.arrays.values() for name, coord in array.frame.coords.items()}
        for name in (*self.arrays, *coords):
            check_name(name)
        return xr.Dataset(coords=coords, attrs=dict(self.attrs)).compute()


def describe_group(
    template: zarr.Group,
    group: ResultGroup,
    layouts: Mapping[Any, Any],
    compression: str | None,
    fills: Mapping[Any, Any] | None = None,
) -> None:
    """Fill `template` with the coordinates and the arrays' metadata. `layouts` has their chunks and shards.

    `fills` has the value of the shards that are not stored, for arrays that leave some out.
    """
    version = template.metadata.zarr_format
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*does not have a Zarr V3 specification")
        group.coordinates().to_zarr(template.store, mode="a", zarr_format=version, consolidated=False)
    for name, array in group.arrays.items():
        dims = [str(dim) for dim in array.frame.dims]
        stored = array.stored_attrs()
        stored |= {key: v.tolist() for key, v in stored.items() if isinstance(v, np.generic | np.ndarray)}
        # xarray takes a v2 fill value for nodata, and wants a v3 `_FillValue` encoded.
        fill = stored.pop("_FillValue", None)
        if version == 2:
            stored["_ARRAY_DIMENSIONS"] = dims
        elif fill is not None:
            stored["_FillValue"] = FillValueCoder.encode(fill, array.dtype)
        template.create_array(
            name,
            shape=array.frame.shape,
            dtype=array.dtype,
            chunks=layouts[name][0],
            shards=layouts[name][1],
            compressors=compressors(compression, version),
            fill_value=fill if fills is None else fills[name],
            overwrite=True,
            attributes=stored,
            dimension_names=dims if version == 3 else None,
        )
