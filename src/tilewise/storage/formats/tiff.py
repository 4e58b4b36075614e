"""Plain TIFF, as tifffile reads it."""

import struct
import weakref
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
import zarr

from tilewise.runtime.extras import require
from tilewise.storage.formats.pyramids.levels import require_level
from tilewise.storage.sources.arrays import IndexedSource, MappedSource
from tilewise.storage.sources.base import Source
from tilewise.storage.sources.lazy import lazy_variable

#: A pixel scale, a transformation, and GDAL's metadata and nodata.
_GDAL_TAGS = (33550, 34264, 42112, 42113)


def is_georeferenced(path: Path) -> bool:
    """Whether GDAL should read it. A truncated file is refused here, for both readers."""
    with require("tifffile", "tiff").TiffFile(path) as file:
        _require_whole(file)
        tagged = file.is_geotiff or any(tag in file.pages.first.tags for tag in _GDAL_TAGS)
    return tagged or any(path.with_suffix(suffix).exists() for suffix in (".tfw", ".TFW", ".tifw", ".wld"))


def _require_whole(file: Any) -> None:
    """tifffile only logs a broken chain of pages, and gives those before the break."""
    handle, size = file.filehandle, file.filehandle.size
    if not len(file.pages):
        raise OSError("it is truncated: it has no image")
    handle.seek(file.pages.next_page_offset)
    link = handle.read(file.tiff.offsetsize)
    ends = [np.add(page.dataoffsets, page.databytecounts) for page in (file.pages.first, file.pages[-1])]
    end = max(max(some, default=size + 1) for some in ends)
    if file.is_imagej and len(file.pages) == 1:  # Above 4 GB, ImageJ lists only the first image.
        images = file.imagej_metadata.get("images", 1)
        end = file.pages.first.dataoffsets[0] + file.pages.first.nbytes * images
    cut = len(link) < file.tiff.offsetsize or struct.unpack(file.tiff.offsetformat, link)[0] >= size
    if cut or end > size:
        raise OSError(f"it is truncated: its images go on past its {size} bytes")


def first_image(path: Path) -> tuple[Source | None, int]:
    """Its bands, rows and columns, if they lie uncompressed in one run; and the rows of a compressed strip."""
    with require("tifffile", "tiff").TiffFile(path) as file:
        page = file.pages.first
        # GDAL converts the other colour models.
        if not page.is_final or page.photometric > 3 or page.imagedepth > 1 or page.dtype is None:
            return None, 0 if page.is_tiled or page.compression == 1 else min(
                page.rowsperstrip, page.imagelength
            )
        size, (planes, _, rows, columns, samples) = page.dtype.itemsize, page.shaped
        band = size if planes == 1 else rows * columns * size
        strides = band, columns * samples * size, samples * size
        dtype = np.dtype(file.byteorder + page.dtype.char)
        return MappedSource(
            str(path), page.dataoffsets[0], (planes * samples, rows, columns), dtype, strides
        ), 0


def _open_pages(path: Path, level: int) -> zarr.Array:
    store = require("tifffile", "tiff").imread(path, aszarr=True, series=0, level=level)
    pages = zarr.open_array(store, mode="r")
    weakref.finalize(pages, store.close)
    return pages


def read(path: Path, level: int) -> xr.DataArray:
    with require("tifffile", "tiff").TiffFile(path) as file:
        levels = file.series[0].levels
        require_level(path, level, len(levels))
        series = levels[level]
        if series.dataoffset is not None:
            dtype = np.dtype(file.byteorder + series.dtype.char)
            source: Source = MappedSource(str(path), series.dataoffset, series.shape, dtype)
        else:
            pages = _open_pages(path, level)
            source = IndexedSource(pages, pages.chunks, partial(_open_pages, path, level), path)
        axes = series.axes.lower()
    dims = [axis if axes.count(axis) == 1 else f"{axis}{i}" for i, axis in enumerate(axes)]
    return xr.DataArray(lazy_variable(source, dims))
