"""Whether two arrays lie on the same cells."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np

from tilewise.coords.frame import Frame
from tilewise.runtime.extras import require


def _same_values(a: np.ndarray, b: np.ndarray) -> bool:
    if a.dtype.kind not in "iuf" or b.dtype.kind not in "iuf" or not a.size:
        return bool(np.array_equal(a, b))
    # Two files of one grid differ by rounding: a thousandth of a cell, or the last digits of a float32.
    step = np.abs(np.diff(a.astype(float))).min() if len(a) > 1 else 0
    rounding = max(float(np.spacing(np.abs(v).max())) if v.dtype.kind == "f" else 0 for v in (a, b))
    return bool(np.allclose(a, b, rtol=0, atol=max(step * 1e-3, 2 * rounding), equal_nan=True))


def _same_crs(a: Frame, b: Frame) -> bool:
    return not (a.has_crs and b.has_crs) or same_crs(a.placing, b.placing)


def same_crs(first: Mapping[Any, Any], second: Mapping[Any, Any]) -> bool:
    """Given the attributes of two CRS coordinates. Libraries spell one CRS in many ways."""
    texts = [attrs.get("crs_wkt") or attrs.get("spatial_ref") for attrs in (first, second)]
    if not all(texts):
        parameters = (first.keys() & second.keys()) - {"GeoTransform"}
        return all(np.array_equal(first[key], second[key]) for key in parameters)
    if texts[0] == texts[1]:
        return True
    crs = require("rasterio.crs", "geo").CRS
    return bool(crs.from_wkt(texts[0]) == crs.from_wkt(texts[1]))


def require_agreement(names: tuple[str, str], a: Frame, b: Frame, dims: Iterable[Hashable]) -> None:
    """Refuse frames that differ along `dims` in size, coordinates or CRS."""
    both = f"{names[0]} and {names[1]}"
    for dim in dims:
        if a.sizes[dim] != b.sizes[dim]:
            raise ValueError(
                f"{both} disagree in the size of {dim!r}: {a.sizes[dim]} and {b.sizes[dim]}. Crop or resample one."
            )
        first, second = a.index(dim), b.index(dim)
        if first is not None and second is not None and not _same_values(first.values, second.values):
            spans = " and ".join(f"{coord.values[0]} to {coord.values[-1]}" for coord in (first, second))
            raise ValueError(
                f"{both} disagree in the coordinates of {dim!r}: {spans}. Put one on the other's grid, "
                "with .reindex_like or .rio.reproject_match."
            )
    if not _same_crs(a, b):
        raise ValueError(
            f"{both} have different CRSs. Put one on the other's grid, with .rio.reproject_match."
        )
