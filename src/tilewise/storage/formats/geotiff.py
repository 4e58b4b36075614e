"""GeoTIFF, as rioxarray reads it. A TIFF that is not georeferenced is left to `tiff`."""

import math
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from tilewise.coords.affine import transform_of
from tilewise.coords.frame import Frame
from tilewise.geometry.boxes import Box, Tiling, ceil_div, whole
from tilewise.runtime.extras import require
from tilewise.runtime.forks import delaying_fork
from tilewise.storage.formats import journal, tiff
from tilewise.storage.formats.pyramids.levels import require_level
from tilewise.storage.formats.zarr.groups import ResultGroup
from tilewise.storage.sources.base import Source
from tilewise.storage.sources.lazy import lazy_variable
from tilewise.storage.sources.zarr import ZarrArray
from tilewise.storage.stores.location import Location

NAME = "GeoTIFF"
#: Bytes that GDAL itself holds while writing.
MEMORY = 2**25
_TILE = 256
_FILTERS = threading.RLock()


def recognises(location: Location) -> bool:
    return location.starts_with(b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


@contextmanager
def _quietly() -> Iterator[None]:
    """rasterio warns whenever it opens a raster that has no place. Threads take turns, as they share the filters."""
    with delaying_fork(), _FILTERS, warnings.catch_warnings():
        warnings.simplefilter("ignore", require("rasterio.errors", "geo").NotGeoreferencedWarning)
        yield


def _open(path: Path, *how: str, **options: Any) -> Any:
    with _quietly():
        return require("rasterio", "geo").open(path, *how, **options)


class _Raster(Source):
    """Each read opens the file anew. That is safe after a fork, and frees GDAL's cache, which knows no budget."""

    batched = True

    def __init__(self, path: Path, like: xr.DataArray, options: Mapping[str, Any], strip: int) -> None:
        self.path, self.shape, self.dtype, self._options = path, like.shape, like.dtype, options
        with _open(path, **options) as file:
            self._placed = not file.transform.is_identity
            bands = file.count if file.profile.get("interleave") == "pixel" else 1
            rows, columns = file.block_shapes[0]
        # GDAL shows one long strip as single rows, but decodes it from its start for each of them.
        self.chunks = (bands, max(rows, strip), columns)

    def locations(self) -> list[Location]:
        return [Location.of(self.path)]

    def read_many(self, boxes: Sequence[Box]) -> list[np.ndarray]:
        rasterio = require("rasterio", "geo")
        window = rasterio.windows.Window.from_slices
        open_file = rasterio.open if self._placed else _open
        try:
            with delaying_fork(), open_file(self.path, **self._options) as file:
                return [file.read(range(b.start + 1, b.stop + 1), window=window(y, x)) for b, y, x in boxes]
        except rasterio.errors.RasterioIOError as error:
            raise OSError(f"{self.path} cannot be read: {error.__cause__ or error}") from error


def open(location: Location, level: int) -> xr.DataArray:
    path = location.path
    if not tiff.is_georeferenced(path):
        return tiff.read(path, level)
    rioxarray = require("rioxarray", "geo")
    options = {"overview_level": level - 1} if level else {}
    with _quietly():
        with _open(path) as file:
            require_level(path, level, 1 + len(file.overviews(1)))
        # Without a lock, rioxarray stays out of xarray's cache of open files. There it could push out a
        # NetCDF file, which would then be closed while another thread is in that library.
        with rioxarray.open_rasterio(path, cache=False, lock=False, **options) as like:
            mapped, strip = (None, 0) if level else tiff.first_image(path)
            plain = mapped is not None and (mapped.shape, mapped.dtype) == (like.shape, like.dtype)
            source = mapped if mapped is not None and plain else _Raster(path, like, options, strip)
            variable = lazy_variable(source, like.dims, like.attrs)
    variable.attrs.pop(journal.ATTRIBUTE, None)
    array = xr.DataArray(variable, like.coords, name=like.name)
    array.encoding = like.encoding | variable.encoding
    return array


def read_record(location: Location) -> str | None:
    with _open(location.path) as file:
        return file.tags().get(journal.ATTRIBUTE)


def _axes(frame: Frame) -> tuple[list[int], int, int]:
    """The axes that become the bands, the rows and the columns."""
    rows, columns = map(frame.dims.index, frame.plane or frame.dims[-2:])
    return [axis for axis in range(len(frame.dims)) if axis not in (rows, columns)], rows, columns


def check(group: ResultGroup) -> None:
    arrays = group.arrays
    require("rioxarray", "geo")
    if len(arrays) > 1:
        raise ValueError(f"A GeoTIFF holds one array, not {list(arrays)}. Write Zarr or NetCDF, or keep one.")
    (array,) = arrays.values()
    frame = array.frame
    if len(frame.dims) < 2 or 0 in frame.shape or sum(frame.shape[axis] > 1 for axis in _axes(frame)[0]) > 1:
        raise ValueError(f"A GeoTIFF holds rows, columns and bands, not {frame.sizes}. Write Zarr or NetCDF.")
    if math.prod(frame.shape[axis] for axis in _axes(frame)[0]) > 65535:
        raise ValueError(f"A GeoTIFF holds at most 65535 bands, not {frame.sizes}. Write Zarr or NetCDF.")
    placed = frame.grid_mapping is not None or any(frame.index(dim) is not None for dim in frame.plane or ())
    if placed and transform_of(frame) is None:
        raise ValueError(
            f"The result {frame.sizes} is not on evenly spaced x and y coordinates, as a GeoTIFF must be. For one "
            'value per window use edge="drop" or edge="pad", or expand=True; otherwise write Zarr or NetCDF.'
        )


def write(out: Location, group: ResultGroup, cells: Mapping[Any, ZarrArray], record: str) -> None:
    ((name, array),) = group.arrays.items()
    source, frame, path = cells[name], array.frame, out.path
    others, rows, columns = _axes(frame)
    dtype = {"bool": "uint8", "float16": "float32"}.get(array.dtype.name, array.dtype.name)
    bands = math.prod(frame.shape[axis] for axis in others)
    rasterio = require("rasterio", "geo")
    with rasterio.Env(GDAL_CACHEMAX=2**23):
        profile = {"height": frame.shape[rows], "width": frame.shape[columns], "count": bands, "dtype": dtype}
        if (transform := transform_of(frame)) is not None:
            profile["transform"] = rasterio.Affine.from_gdal(*transform.flat)
        if frame.grid_mapping is not None:
            profile["crs"] = frame.only(()).dress(0).rio.crs
        profile |= {"tiled": True, "blockxsize": _TILE, "blockysize": _TILE, "interleave": "band"}
        profile |= {"nodata": array.nodata, "compress": "deflate", "zlevel": 1, "bigtiff": "IF_SAFER"}
        with _open(path, "w", "GTiff", **profile) as file:
            file.update_tags(**{journal.ATTRIBUTE: record})
            if "scale_factor" in array.attrs or "add_offset" in array.attrs:
                file.scales = [array.attrs.get("scale_factor", 1)] * bands
                file.offsets = [array.attrs.get("add_offset", 0)] * bands
            for box in _blocks(source, others):
                values = source.read(box).transpose(*others, rows, columns)
                values = values.reshape(-1, *values.shape[-2:]).astype(dtype, copy=False)
                first = 1 + sum(box[axis].start for axis in others)
                window = tuple((box[axis].start, box[axis].stop) for axis in (rows, columns))
                file.write(values, list(range(first, first + len(values))), window=window)
    _require_written(path)


def _blocks(source: ZarrArray, others: list[int]) -> Tiling:
    """Boxes of whole tiles, each about a shard in size."""
    block = [s if axis in others else ceil_div(s, _TILE) * _TILE for axis, s in enumerate(source.shard)]
    for axis in others:
        block[axis] = max(1, block[axis] * math.prod(source.shard) // math.prod(block))
    return Tiling(whole(source.shape), tuple(block))


def _require_written(path: Path) -> None:
    """GDAL only logs a write that fails while the file is being closed."""
    with require("tifffile", "geo").TiffFile(path) as file:
        page, size = file.pages.first, file.filehandle.size
        tiles = zip(page.dataoffsets, page.databytecounts, strict=True)
        if not all(0 < count <= size - offset for offset, count in tiles):
            raise OSError(f"{path} was not written whole. Is the disk full?")
