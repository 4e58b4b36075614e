"""`tw.rasterize`."""

import hashlib
import numbers
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from tilewise.coords.agreement import crs_name
from tilewise.coords.earth.crs import crs_of
from tilewise.coords.earth.ground import applied, bounds_in, has_control, inverted, nearest_turn, transformer
from tilewise.coords.frame import Frame
from tilewise.coords.regrid import bare
from tilewise.coords.values import meaning
from tilewise.geometry.boxes import Box, Shape, Tiling, box_shape, intersect, relative, shrink, whole
from tilewise.geometry.index import BoxIndex
from tilewise.geometry.levels import magnify
from tilewise.runtime.checks import held_by
from tilewise.runtime.extras import require
from tilewise.runtime.types import Data, Path
from tilewise.runtime.warning import warn_user
from tilewise.storage.formats.rasters.cells import quietly
from tilewise.storage.stores.location import Location
from tilewise.storage.variables import Variable
from tilewise.views import grids
from tilewise.views.base import View, dressed
from tilewise.views.parts import Part
from tilewise.views.shapes import Shapes, read_shapes
from tilewise.views.warped import Raster

if TYPE_CHECKING:
    import geopandas

_BLOCK = 512, 512
#: A polygon with more points than this is cut to a block before GDAL, which takes them one by one, is given it.
_MANY_POINTS = 2000
_POLYGON, _FIRST_COLLECTION = 3, 4


def rasterize(
    shapes: "Path | geopandas.GeoDataFrame | geopandas.GeoSeries",
    like: Data,
    *,
    field: str | None = None,
    fill: float = 0,
    all_touched: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> xr.DataArray:
    """Burn shapes on a raster's rows and columns. Later shapes win. Cells are burnt only when they are read.

    Args:
        shapes: A vector file, such as GeoJSON, GeoPackage or a Shapefile (zipped too), or a GeoDataFrame; in any CRS.
        like: An array or a path whose grid and CRS to take.
        field: The values to burn; without it, 1. Text gives classes from 1, in sorted order over all the shapes,
            which `attrs["names"]` lists. Shapes where it is null are left out.
        fill: For the cells that no shape covers.
        all_touched: Burn every cell that a shape touches, and not only those whose centre it covers.
        storage_options: For URLs, as in `tw.open`.

    Returns:
        A lazy `DataArray` of rows and columns, in the smallest integer type that holds the values, or of floats.
    """
    if not isinstance(fill, numbers.Real | np.bool_):
        raise TypeError(f"fill must be a number, not {fill!r}.")
    grid, found = grids.like_part(like, storage_options), read_shapes(shapes, field)
    frame, raster = _plane(grid)
    if bool(found.crs) != frame.has_crs:
        raise ValueError(_lacking_crs(found, grid))
    values, known, names = _values(found, field, fill)
    geometries, owners = _in_cells(found, known, raster, frame)
    source = Burnt(geometries, values[owners], values[-1], raster, bool(all_touched), found.files)
    if source.is_empty:
        shapely = require("shapely", "geo")
        own = shapely.total_bounds(found.geometries).round(5).tolist() if len(found.geometries) else "nothing"
        warn_user(
            f"No shape of {found.title} lies on the grid of {grid.title}, so every cell is {fill}. "
            f"They span {own}: check that they are in {crs_name({'crs_wkt': found.crs})}."
        )
    return dressed(Variable(source, frame.dims, {meaning.NAMES: names} if names else {}), frame, field)


def _plane(grid: Part) -> tuple[Frame, Raster]:
    """Its rows and columns. Without coordinates, shapes count cells from the corner."""
    frame = grid.frame
    if has_control(frame):
        grids.require_comparable((grid.title, grid.title), frame, frame)
    if frame.plane is None and len(frame.dims) != 2:
        raise ValueError(f"It is not known which of {frame.sizes} are rows and columns. Name them y and x.")
    plane = frame.only(frame.plane or frame.dims)
    kept = {name: bare(v) for name, v in plane.coords.items() if v.dims or name == frame.grid_mapping}
    plane = Frame(plane.sizes, kept)
    if not kept:
        return plane, Raster(None, np.array([[0.0, 1, 0], [0, 0, 1]]), plane.shape, geographic=False)
    return plane, grids.raster_of(grid.title, plane)


def _lacking_crs(found: Shapes, grid: Part) -> str:
    if not found.crs:
        return (
            f"{found.title} has no CRS, but {grid.title} has {crs_name(grid.frame.placing)}. Give it its own, with a "
            ".prj file or geopandas.read_file(path).set_crs(…)."
        )
    return (
        f"{grid.title} has no CRS, but {found.title} has {crs_name({'crs_wkt': found.crs})}. Give it its own, with "
        ".rio.write_crs. GeoJSON is taken for degrees: if its numbers are the raster's own, pass "
        "geopandas.read_file(path).set_crs(None, allow_override=True)."
    )


def _values(found: Shapes, field: str | None, fill: Any) -> tuple[np.ndarray, np.ndarray, dict[int, str]]:
    """Each shape's value and then `fill`, whether each shape has one, and the names of classes."""
    column = pd.Series(np.ones(len(found.geometries), np.uint8)) if found.values is None else found.values
    column = (
        column.astype(object).infer_objects() if isinstance(column.dtype, pd.CategoricalDtype) else column
    )
    known, names = column.notna().to_numpy(), {}
    if not known.all():
        warn_user(
            f"{(~known).sum()} of the {len(known)} shapes of {found.title} have no {field!r}, and are left out."
        )
    given = column[known].infer_objects()
    if given.dtype.kind in "biuf":
        given = given.to_numpy(getattr(given.dtype, "numpy_dtype", given.dtype))
    else:
        # An accent may be stored with its letter, or after it.
        texts = [unicodedata.normalize("NFC", str(text)) for text in given]
        classes, given = np.unique(np.array(texts, object), return_inverse=True)
        names, given = dict(enumerate(classes.tolist(), 1)), given + 1
        if fill in names:
            raise ValueError(
                f"fill={fill} is the number of the class {names[int(fill)]!r}. Use 0, or one above {len(names)}."
            )
    if given.dtype.kind == "f" or held_by(np.dtype(np.int64), fill) is None:
        dtype = np.promote_types(
            given.dtype if given.dtype.kind == "f" else np.min_scalar_type(given.max(initial=0)), "f4"
        )
    else:
        ends = [int(fill), int(given.min(initial=0)), int(given.max(initial=0))]
        choices = map(np.dtype, ("u1", "i1", "u2", "i2", "u4", "i4", "i8", "u8"))
        dtype = next((d for d in choices if all(held_by(d, end) is not None for end in ends)), np.dtype("f8"))
    values = np.full(len(known) + 1, fill, dtype)
    values[:-1][known] = given
    return values, known, names


def _in_cells(
    found: Shapes, known: np.ndarray, raster: Raster, frame: Frame
) -> tuple[np.ndarray, np.ndarray]:
    """The single points, lines and polygons on the raster, in its columns and rows, and each one's shape."""
    shapely = require("shapely", "geo")
    geometries, owners = found.geometries[known], np.flatnonzero(known)
    while (shapely.get_type_id(geometries) >= _FIRST_COLLECTION).any():
        geometries, index = shapely.get_parts(geometries, return_index=True)
        owners = owners[index]
    least = np.where(shapely.get_type_id(geometries) == _POLYGON, 4, 1)
    kept = shapely.get_num_coordinates(geometries) >= least
    geometries, owners = geometries[kept], owners[kept]
    if found.crs and (own := grids.parsed_crs(found.crs)) != (crs := crs_of(frame)):
        # Far from a projection's own ground, a shape would be torn all over it.
        kept = _near(
            shapely.bounds(geometries), bounds_in(own, crs, raster.transform, raster.shape), own.is_geographic
        )
        project = transformer(own.to_wkt(), crs.to_wkt()).transform
        geometries, owners = shapely.transform(geometries[kept], project, interleaved=False), owners[kept]
        if raster.geographic and not own.is_geographic:  # One that crosses the date line stays in one piece.
            points, index = shapely.get_coordinates(geometries, return_index=True)
            points[:, 0] = nearest_turn(points[:, 0], points[np.searchsorted(index, index), 0])
            geometries = shapely.set_coordinates(geometries, points)
    kept = np.isfinite(shapely.bounds(geometries)).all(axis=1)
    geometries, owners, back = geometries[kept], owners[kept], inverted(raster.transform)
    placed, placed_owners = [], []
    for turn in (-360, 0, 360) if raster.geographic else (0,):
        moved = shapely.transform(
            geometries, lambda x, y, turn=turn: applied(back, x + turn, y), interleaved=False
        )
        kept = _near(shapely.bounds(moved), np.array([0, 0, *raster.shape[::-1]]), False, margin=0)
        placed.append(moved[kept])
        placed_owners.append(owners[kept])
    order = np.argsort(np.concatenate(placed_owners), kind="stable")
    return np.concatenate(placed)[order], np.concatenate(placed_owners)[order]


def _near(bounds: np.ndarray, area: np.ndarray, geographic: bool, margin: float = 0.1) -> np.ndarray:
    """Which `bounds` meet `area`, widened by that share of itself."""
    if not np.isfinite(area).all():
        return np.ones(len(bounds), bool)
    low, high = area[:2] - margin * (area[2:] - area[:2]), area[2:] + margin * (area[2:] - area[:2])
    turns = [np.array([turn, 0]) for turn in ((-360, 0, 360) if geographic else (0,))]
    return np.any(
        [((bounds[:, :2] + t <= high) & (bounds[:, 2:] + t >= low)).all(axis=1) for t in turns], axis=0
    )


class Burnt(View):
    """`geometries` are in columns and rows. GDAL burns fixed blocks, so that no cell depends on the box it is in."""

    def __init__(
        self,
        geometries: np.ndarray,
        values: np.ndarray,
        fill: Any,
        raster: Raster,
        all_touched: bool,
        files: Sequence[Location],
    ) -> None:
        shapely = require("shapely", "geo")
        hashed = hashlib.blake2b(
            shapely.get_coordinates(geometries).tobytes() + values.tobytes(), digest_size=8
        )
        super().__init__([], f"shapes {hashed.hexdigest()} with fill={fill} and all_touched={all_touched}")
        self.shape: Shape = raster.shape
        self.dtype, self.chunks, self.overhead = values.dtype, _BLOCK, 2 + 8 // values.dtype.itemsize
        self._all_touched = all_touched
        self._files = files
        self._values = np.append(np.array([fill], self.dtype), values)
        # GDAL settles a border that runs through cells' centres by which way y points, so that is kept.
        self._sign = float(np.sign(np.linalg.det(raster.transform[:, 1:])))
        bounds = shapely.bounds(geometries)[:, [1, 0, 3, 2]]
        self._index, self.is_empty = BoxIndex(bounds[:, :2] - 1, bounds[:, 2:] + 1), not len(geometries)
        self._geometries = shapely.transform(geometries, lambda points: points * [1, self._sign])
        self._large = (shapely.get_type_id(geometries) == _POLYGON) & (
            shapely.get_num_coordinates(geometries) > _MANY_POINTS
        )
        self._large[self._large] = shapely.is_valid(geometries[self._large])

    def locations(self) -> Iterable[Location]:
        return self._files

    def read(self, box: Box) -> np.ndarray:
        out = np.empty(box_shape(box), self.dtype)
        for block in Tiling(intersect(magnify(shrink(box, _BLOCK), _BLOCK), whole(self.shape)), _BLOCK):
            common = intersect(box, block)
            out[relative(common, box)] = self._values[self._numbers(block)[relative(common, block)]]
        return out

    def _numbers(self, block: Box) -> np.ndarray:
        """For each cell, the number from 1 of the last geometry on it."""
        (top, bottom), (left, right) = ((span.start, span.stop) for span in block)
        numbers = self._index.touching([top, left], [bottom, right])
        geometries = self._geometries[numbers]
        large = self._large[numbers]
        shapely = require("shapely", "geo")
        low, high = sorted((self._sign * (top - 2), self._sign * (bottom + 2)))
        geometries[large] = shapely.clip_by_rect(geometries[large], left - 2, low, right + 2, high)
        burnt = [
            (g.__geo_interface__, n + 1)
            for g, n in zip(geometries, numbers.tolist(), strict=True)
            if not g.is_empty
        ]
        out = np.zeros(box_shape(block), np.int32)
        if burnt:
            transform = require("rasterio", "geo").Affine(1, 0, left, 0, self._sign, self._sign * top)
            with quietly():
                require("rasterio.features", "geo").rasterize(
                    burnt, out=out, transform=transform, all_touched=self._all_touched
                )
        return out
