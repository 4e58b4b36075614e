"""A frame's CRS as GDAL takes it, and its transform in that CRS's units."""

from functools import lru_cache
from typing import Any

import numpy as np

from tilewise.coords.axes.units import METERS, unit_name
from tilewise.coords.earth.affine import transform_of
from tilewise.coords.frame import Frame
from tilewise.runtime.extras import require


def crs_of(frame: Frame) -> Any:
    """A `rasterio.crs.CRS`, or None."""
    if not frame.has_crs:
        return None
    if text := frame.placing.get("spatial_ref") or frame.placing.get("crs_wkt"):
        return parsed(str(text))
    pyproj = require("pyproj", "geo")
    try:
        return parsed(pyproj.CRS.from_cf(dict(frame.placing)).to_wkt())
    except (KeyError, pyproj.exceptions.CRSError):
        return None


@lru_cache(64)
def parsed(text: str) -> Any:
    """A `rasterio.crs.CRS`."""
    return require("rasterio.crs", "geo").CRS.from_user_input(text)


def units_per_coordinate(frame: Frame, crs: Any) -> np.ndarray:
    """For x and y, the CRS's units in one of the coordinate's. CF allows kilometres under a CRS in metres."""
    factors = np.ones(2)
    if crs is None or not crs.is_projected:
        return factors
    for row, dim in enumerate(reversed(frame.plane or ())):
        units = getattr(frame.index(dim), "attrs", {}).get("units")
        if (name := unit_name(units, "space")) is not None:
            factor = METERS[name] / crs.linear_units_factor[1]
            # "foot" is also said for the US survey foot, which is two millionths longer.
            factors[row] = 1 if abs(factor - 1) < 1e-5 else factor
        elif str(units) in ("rad", "radian", "radians") and "perspective_point_height" in frame.placing:
            factors[row] = frame.placing[
                "perspective_point_height"
            ]  # A geostationary satellite's scan angles.
    return factors


def ground_transform(frame: Frame, crs: Any) -> np.ndarray | None:
    """`transform_of`, in the units of `crs`, which is the frame's own."""
    if (transform := transform_of(frame)) is None:
        return None
    assert frame.plane is not None
    columns = frame.plane[1]
    if (values := frame.along(columns)) is not None and frame.is_longitude(columns):
        wraps = not np.array_equal(values, frame.coords[columns].values)
        if wraps and values.max() > 360:
            transform[0, 0] -= 360
    return transform * units_per_coordinate(frame, crs)[:, None]
