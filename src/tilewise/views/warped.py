"""A raster in another CRS, or turned. GDAL warps it in fixed blocks, so that no cell depends on the box it is in."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tilewise.coords.earth.ground import applied, inverted, nearest_turn, transformer
from tilewise.geometry.boxes import (
    Box,
    Shape,
    Tiling,
    box_shape,
    ceil_div,
    intersect,
    relative,
    shrink,
    whole,
)
from tilewise.geometry.levels import magnify
from tilewise.geometry.taps import BY_AREA
from tilewise.runtime.extras import require
from tilewise.runtime.forks import delaying_fork
from tilewise.storage.formats.rasters.cells import open_raster
from tilewise.storage.variables import Variable
from tilewise.views.base import store
from tilewise.views.regridded import Regridded

_LARGEST_BLOCK, _LEAST_BLOCK, _LARGEST_WINDOW = 512, 16, 1024
_BLOCK_BYTES = 2**23
#: Points along each side of a block that are followed into the source.
_PROBES = 17
#: How far, in cells, GDAL may stray when it interpolates the transformation along a row.
_TOLERANCE = 0.02
_GDAL_METHODS = {"linear": "bilinear", "mean": "average"}
#: GDAL warps only between two CRSs. Rasters that have none share this one.
_ANY_CRS = "EPSG:3857"


@dataclass(frozen=True, eq=False)
class Raster:
    """Where rows and columns lie. `crs` is WKT, and `transform` is as `ground_transform` gives it."""

    crs: str | None
    transform: np.ndarray
    shape: Shape
    geographic: bool

    @classmethod
    def of(cls, crs: Any, transform: np.ndarray, shape: Shape) -> "Raster":
        return cls(crs and crs.to_wkt(), transform, shape, bool(crs and crs.is_geographic))

    def cells_in(self, other: "Raster", columns: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """The rows and columns of `other` at these of its own, as `(2, …)`. They are NaN where it has none."""
        x, y = applied(self.transform, *np.broadcast_arrays(columns, rows))
        if self.crs != other.crs:
            x, y = transformer(self.crs, other.crs).transform(x, y)
        x, y = (np.where(np.isfinite(x) & np.isfinite(y), each, np.nan) for each in (x, y))
        if other.geographic:
            x = nearest_turn(x, float(applied(other.transform, other.shape[1] / 2, other.shape[0] / 2)[0]))
        return np.array(applied(inverted(other.transform), x, y)[::-1])

    def probes(self, box: Box, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Columns and rows of points all over `box`, with its borders."""
        rows, columns = (np.linspace(span.start, span.stop, count) for span in box)
        return columns[None], rows[:, None]

    def gdal(self, box: Box) -> dict[str, Any]:
        """Keywords for a dataset of the cells in `box`."""
        transform = self.transform.copy()
        transform[:, 0] = applied(transform, box[1].start, box[0].start)
        affine = require("rasterio", "geo").Affine.from_gdal(*transform.flat)
        height, width = box_shape(box)
        return {"crs": self.crs or _ANY_CRS, "transform": affine, "width": width, "height": height}


class Warped(Regridded):
    """`axes` are the rows and columns of `variable`, which lie on `old`."""

    def __init__(
        self, variable: Variable, axes: tuple[int, int], old: Raster, new: Raster, method: str
    ) -> None:
        self._axes, self._old, self._new = axes, old, new
        source, step = variable.source, _typical_step(old, new)
        steps = self._with_plane([1.0] * len(source.shape), (step, step))
        super().__init__(variable, method, self._with_plane(source.shape, new.shape), steps)
        side = min(max(2 ** int(math.log2(_LARGEST_WINDOW / step)), _LEAST_BLOCK), _LARGEST_BLOCK)
        slab = list(self._with_plane([1] * len(source.shape), (side, side)))
        room = _BLOCK_BYTES // (8 * math.ceil(side * max(step, 1)) ** 2)
        for axis in reversed(range(len(slab))):  # Bands that are warped together share the transformation.
            if axis not in axes:
                slab[axis] = max(min(source.shape[axis], room), 1)
                room //= slab[axis]
        self._slab, self._block = tuple(slab), (side, side)
        chunks = zip(self.chunks or slab, slab, strict=True)
        self.chunks = tuple(ceil_div(c, n) * n if c > 2 * n else n for c, n in chunks)
        self._windows: dict[Shape, Box | None] = {}

    def _with_plane(self, values: Any, plane: Any) -> tuple[Any, ...]:
        by_axis = dict(zip(self._axes, plane, strict=True))
        return tuple(by_axis.get(axis, value) for axis, value in enumerate(values))

    @cached_property
    def has_gaps(self) -> bool:
        cells = self._new.cells_in(self._old, *self._new.probes(whole(self._new.shape), 8 * _PROBES))
        return not all(
            ((at >= 1) & (at <= n - 1)).all() for at, n in zip(cells, self._old.shape, strict=True)
        )

    @property
    def is_empty(self) -> bool:
        """Whether neither raster has a point in the other, as far as probes tell."""
        for one, other in ((self._new, self._old), (self._old, self._new)):
            cells = one.cells_in(other, *one.probes(whole(one.shape), 8 * _PROBES))
            if ((cells >= 0) & (cells <= np.reshape(other.shape, (2, 1, 1)))).all(axis=0).any():
                return False
        return True

    def _blocks(self, box: Box) -> Tiling:
        plane = magnify(shrink(tuple(box[axis] for axis in self._axes), self._block), self._block)
        return Tiling(intersect(plane, whole(self._new.shape)), self._block)

    def _window(self, block: Box) -> Box | None:
        """The rows and columns of the source under a block, with a margin for interpolating."""
        if (key := (block[0].start, block[1].start)) not in self._windows:
            cells = self._new.cells_in(self._old, *self._new.probes(block, _PROBES))
            known, window = ~np.isnan(cells[0]), None
            if known.any():
                low, high = cells[:, known].min(axis=1), cells[:, known].max(axis=1)
                # At the rim of a projection, the source may go on far past the last probe that has a place.
                margin = 4 + (high - low) / 64 if known.all() else np.maximum(high - low, 64)
                low, high = (np.clip(end, 0, self._old.shape) for end in (low - margin, high + margin))
                if (high > low).all():
                    window = tuple(slice(int(a), math.ceil(b)) for a, b in zip(low, high, strict=True))
            self._windows[key] = window
        return self._windows[key]

    def _needs(self, box: Box) -> Box | None:
        if not (windows := list(filter(None, map(self._window, self._blocks(box))))):
            return None
        spans = zip(*windows, strict=True)
        return self._with_plane(
            box, [slice(min(s.start for s in some), max(s.stop for s in some)) for some in spans]
        )

    def _make(
        self, slab: Box, values: np.ndarray, valid: np.ndarray | None, needs: Box, out: np.ndarray
    ) -> None:
        (block,), window = self._blocks(slab), tuple(needs[axis] for axis in self._axes)
        wanted: Any = (..., *relative(tuple(slab[axis] for axis in self._axes), block))

        def warp(cells: np.ndarray, method: str, nodata: float) -> np.ndarray:
            warped = _warp(
                cells.reshape(-1, *cells.shape[-2:]),
                self._old.gdal(window),
                self._new.gdal(block),
                method,
                nodata,
            )
            return warped.reshape(*cells.shape[:-2], *warped.shape[-2:])[wanted]

        values, out = (np.moveaxis(array, self._axes, (-2, -1)) for array in (values, out))
        valid = None if valid is None else np.moveaxis(valid, self._axes, (-2, -1))
        if self._method not in ("nearest", "mode") and values.dtype.kind == "f":
            valid = values == values if valid is None else valid & (values == values)
        if self._method == "mode":  # GDAL would lose the last digits of long ids.
            kinds, ranks = np.unique(values, return_inverse=True)
            ranks = np.where(True if valid is None else valid, ranks.reshape(values.shape), -1)
            found = warp(ranks.astype(np.int32), "mode", -1)
            out[...] = np.where(found < 0, self._gap, kinds[found])
            return
        if self._method in BY_AREA:
            return store(warp(self._as_floats(values, valid), self._method, np.nan), self._nodata, out)
        # Warping the cells' numbers serves every band and dtype.
        numbers = warp(
            np.arange(math.prod(box_shape(window)), dtype=np.int32).reshape(box_shape(window)), "nearest", -1
        )
        nearest, shown = values.reshape(*values.shape[:-2], -1).take(numbers, -1), numbers >= 0
        if valid is not None:
            shown = shown & valid.reshape(*valid.shape[:-2], -1).take(numbers, -1)
        if self._method == "nearest":
            out[...] = np.where(shown, nearest, self._gap)
            return
        made = warp(self._as_floats(values, valid), self._method, np.nan)
        made = np.where(shown, np.where(made == made, made, nearest), np.nan).astype(self._work, copy=False)
        store(made, self._nodata, out, self._method == "cubic")


def _typical_step(old: Raster, new: Raster) -> float:
    """Old cells along the side of a new one."""
    columns, rows = new.probes(whole(new.shape), _PROBES)
    here, right, below = (new.cells_in(old, columns + x, rows + y) for x, y in ((0, 0), (1, 0), (0, 1)))
    areas = np.abs((right - here)[0] * (below - here)[1] - (right - here)[1] * (below - here)[0])
    return math.sqrt(np.median(areas[areas > 0])) if (areas > 0).any() else 1.0


def _warp(
    cells: np.ndarray, old: dict[str, Any], new: dict[str, Any], method: str, nodata: float
) -> np.ndarray:
    """`cells` are bands, rows and columns."""
    resampling = require("rasterio.enums", "geo").Resampling[_GDAL_METHODS.get(method, method)]
    # Left to itself, GDAL widens its interpolation by the ratio of each block's sizes, which would show as seams.
    how: dict[str, Any] = {"tolerance": _TOLERANCE, "XSCALE": 1, "YSCALE": 1, "UNIFIED_SRC_NODATA": "NO"}
    profile = {
        "count": len(cells),
        "dtype": cells.dtype,
        "nodata": nodata,
        "interleave": "band",
        **old,
        "crs": None,
    }
    with delaying_fork(), require("rasterio", "geo").MemoryFile() as memory:
        with open_raster(memory.name, "w", driver="GTiff", **profile) as file:
            file.write(cells)
        # A GeoTIFF cannot hold every CRS, so that is given apart.
        how |= {"src_crs": old["crs"], "src_transform": old["transform"], "resampling": resampling}
        with (
            open_raster(memory.name) as file,
            require("rasterio.vrt", "geo").WarpedVRT(file, **new, **how) as warped,
        ):
            return warped.read()
