"""A small picture of one plane of an array, reading little more than that plane."""

from collections.abc import Hashable

import numpy as np

from tilewise.coords.frame import Frame
from tilewise.geometry.boxes import ceil_div
from tilewise.storage.sources.lazy import lazy_variable
from tilewise.storage.variables import Variable

#: Integers with no more values than this are taken for classes.
_MOST_CLASSES = 16


def plane_of(frame: Frame) -> tuple[Hashable, Hashable]:
    """The rows and columns: y and x, or else the last two axes that are not a pixel's colours."""
    dims = frame.dims[:-1] if len(frame.dims) > 2 and frame.shape[-1] in (1, 3, 4) else frame.dims
    if len(dims) < 2 or 0 in frame.shape:
        raise ValueError(f"A picture needs rows and columns, not {frame.sizes}.")
    return frame.plane or (dims[-2], dims[-1])


def north_is_last(frame: Frame, rows: Hashable) -> bool:
    """Whether these are a map's rows from south to north."""
    index = frame.index(rows)
    if index is None or index.dtype.kind not in "iuf":
        return False
    mapped = frame.has_crs or str(index.attrs.get("units", "")).startswith("degree")
    return (mapped or str(rows).lower() in ("lat", "latitude")) and bool(index[-1] > index[0])


def thumbnail(variable: Variable, frame: Frame, plane: tuple[Hashable, Hashable], side: int) -> np.ndarray:
    """RGBA, at most `side` cells long. An axis of three or four is colour; any other is cut at its middle."""
    if variable.source.dtype.kind not in "biuf":
        raise TypeError(f"A picture needs numbers or booleans, not {variable.source.dtype}.")
    cells = lazy_variable(variable.source, variable.dims)
    step = ceil_div(max(cells.sizes[dim] for dim in plane), side)
    others = [dim for dim in variable.dims if dim not in plane]
    colours = [d for d in others if cells.sizes[d] in (3, 4) and d not in (*frame.spatial, "t", "time")][-1:]
    index = {dim: slice(0, 3) if dim in colours else cells.sizes[dim] // 2 for dim in others}
    values = cells.isel(index | dict.fromkeys(plane, slice(None, None, step))).load().transpose(*plane, ...)
    return coloured(values.values, variable.nodata, variable.is_labels)


def coloured(values: np.ndarray, nodata: object = None, labels: bool = False) -> np.ndarray:
    """`(rows, columns)` or `(rows, columns, 3)` as RGBA. Missing cells are transparent."""
    values = np.atleast_3d(values)
    valid = np.isfinite(values) & (values != nodata)
    whole = values.dtype.kind != "f" and values.shape[2] == 1
    if whole and (labels or 1 < len(np.unique(values)) <= _MOST_CLASSES):
        mixed = values.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) >> np.array([56, 48, 40], np.uint64)
        rgb = np.where(values == 0, 0, 64 + mixed * 3 // 4)
    elif values.dtype == np.uint8 and values.shape[2] == 3:
        rgb = values
    else:
        known = values[valid].astype(float) if valid.any() else np.zeros(1)
        low, high = np.percentile(known, [1, 99])
        low, high = (low, high) if low < high else (known.min(), known.max())
        rgb = np.interp(np.where(valid, values, low).astype(float), [low, high], [0, 255])
    rgb = np.broadcast_to(rgb, (*values.shape[:2], 3))
    return np.dstack([rgb, 255 * valid.any(axis=2)]).astype(np.uint8)
