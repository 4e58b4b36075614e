"""Whether two arrays lie on the same cells."""

import re
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np

from tilewise.coords.frame import Frame
from tilewise.runtime.extras import require


def same_values(a: np.ndarray, b: np.ndarray) -> bool:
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


def is_time(frame: Frame, dim: Hashable) -> bool:
    index = frame.index(dim)
    if index is None:
        return str(dim).lower() in ("t", "time")
    dated = index.dtype.kind in "mM" or (index.size > 0 and hasattr(index.values.flat[0], "calendar"))
    return dated or str(dim).lower() in ("t", "time") or index.attrs.get("axis") == "T"


def disagreement(a: Frame, b: Frame, dims: Iterable[Hashable]) -> tuple[Hashable, str] | None:
    """The first of `dims` along which the frames differ, and how. The dimension is None for the CRS or the tilt."""
    dims = list(dims)
    if not _same_crs(a, b):
        return None, f"have different CRSs: {crs_name(a.placing)} and {crs_name(b.placing)}"
    for dim in dims:
        if a.sizes[dim] != b.sizes[dim]:
            return dim, f"disagree in the size of {dim!r}: {a.sizes[dim]} and {b.sizes[dim]}"
        first, second = a.index(dim), b.index(dim)
        if first is not None and second is not None and not same_values(first.values, second.values):
            spans = " and ".join(f"{coord.values[0]} to {coord.values[-1]}" for coord in (first, second))
            return dim, f"disagree in the coordinates of {dim!r}: {spans}"
    return None


def require_agreement(names: tuple[str, str], a: Frame, b: Frame, dims: Iterable[Hashable]) -> None:
    """Refuse frames that differ along `dims` in size, coordinates or CRS."""
    if (found := disagreement(a, b, dims)) is None:
        return
    dim, how = found
    fix = "Put one on the other's grid, with tw.resample(one, like=other)."
    if (
        dim is not None
        and a.sizes[dim] != b.sizes[dim]
        and not max(a.sizes[dim], b.sizes[dim]) % max(min(a.sizes[dim], b.sizes[dim]), 1)
    ):
        fix += " Members on nested grids can keep them, if reference= names one."
    if dim is not None and is_time(a, dim):
        fix = (
            "If one is a target that lies ahead, pair their steps by position: cut both to one length, and use "
            f".drop_vars({dim!r}) on the target. Or window one array over all the steps, and slice each batch."
        )
    raise ValueError(f"{names[0]} and {names[1]} {how}. {fix}")


def crs_name(attrs: Mapping[Any, Any]) -> str | None:
    """Its code, which ends its WKT if it has one; else its text."""
    text = attrs.get("crs_wkt") or attrs.get("spatial_ref") or attrs.get("grid_mapping_name")
    code = re.search(r'(?:AUTHORITY|ID)\["(\w+)", ?"?(\w+)"?\]\]$', text or "")
    return f"{code[1]}:{code[2]}" if code else text
