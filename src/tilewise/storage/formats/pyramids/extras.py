"""The labels of a source that a pyramid's layout has no place for, kept in an attribute of our own.

Other readers see canonical axis names and positive scales. With these, `tw.open` gives back the source's
names, a raster's falling y, its CRS and nodata, and the coordinates of its bands and times.
"""

import json
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from tilewise.coords.frame import NODATA_KEYS, SPATIAL_ATTRIBUTE, Frame
from tilewise.coords.regrid import bare

ATTRIBUTE = "tilewise_source"
FORMAT = 1

_NOT_KEPT = (*NODATA_KEYS, "actual_range", "coordinates", "grid_mapping", SPATIAL_ATTRIBUTE)


def pack(
    frame: Frame, names: Mapping[str, Hashable], flipped: list[str], attrs: Mapping[Any, Any], nodata: Any
) -> dict[str, Any]:
    """`names` gives the dimension of `frame` for each stored axis. The `flipped` axes' coordinates fall."""
    shrinking = {names[axis] for axis in "zyx" if axis in names}
    kept = {name: coord for name, coord in frame.coords.items() if not shrinking & set(coord.dims)}
    extras = {
        "format": FORMAT,
        "dims": names,
        "flipped": flipped,
        "nodata": None if nodata is None else str(nodata),
        "attrs": {str(key): value for key, value in attrs.items() if key not in _NOT_KEPT},
        "axis_attrs": {str(dim): bare(frame.coords[dim]).attrs for dim in shrinking & set(frame.coords)},
        "coords": {str(name): _packed(bare(coord)) for name, coord in kept.items()},
    }
    # JSON has no NaN, and NumPy reads it back from text.
    text = json.dumps(
        extras, default=lambda v: v.tolist() if isinstance(v, np.generic | np.ndarray) else str(v)
    )
    return dict(json.loads(text, parse_constant=str))


def of_labels(image: Mapping[str, Any]) -> dict[str, Any]:
    """For labels on an image's grid: its names, directions and CRS, but not its bands or its nodata."""
    coords = {name: coord for name, coord in image.get("coords", {}).items() if not coord["dims"]}
    grid = {key: image[key] for key in ("dims", "flipped", "axis_attrs") if key in image}
    return {"format": FORMAT, **grid, "coords": coords}


def _packed(coord: xr.Variable) -> dict[str, Any]:
    dates = coord.dtype.kind == "O" and coord.size and hasattr(coord.values.flat[0], "calendar")
    coord = xr.coders.CFDatetimeCoder().encode(coord) if dates else coord
    stored = {"m": np.int64, "M": np.int64, "S": str, "c": str}.get(coord.dtype.kind, coord.dtype)
    packed = {"dims": coord.dims, "dtype": coord.dtype.str, "data": coord.values.astype(stored)}
    return packed | {"attrs": coord.attrs, "cftime": bool(dates)}


def read(attributes: Mapping[str, Any], where: object) -> dict[str, Any]:
    extras = attributes.get(ATTRIBUTE) or {}
    if extras.get("format", FORMAT) > FORMAT:
        raise ValueError(
            f"{where} has format {extras['format']}, and this tilewise knows up to {FORMAT}. Upgrade tilewise."
        )
    return dict(extras)


def coordinates(extras: Mapping[str, Any]) -> dict[Hashable, xr.Variable]:
    coords: dict[Hashable, xr.Variable] = {}
    for name, packed in extras.get("coords", {}).items():
        coord = xr.Variable(packed["dims"], np.array(packed["data"], packed["dtype"]), packed["attrs"])
        coder = xr.coders.CFDatetimeCoder(use_cftime=True)
        coords[name] = coder.decode(coord).load() if packed["cftime"] else coord
    return coords


def attributes(extras: Mapping[str, Any], dtype: np.dtype) -> dict[str, Any]:
    attrs = dict(extras.get("attrs", {}))
    if (text := extras.get("nodata")) not in (None, "nan") and dtype.kind != "b":
        attrs["nodata"] = dtype.type(text)
    return attrs
