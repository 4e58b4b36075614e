"""Sources in the awkward layouts that users have, each with its format's usual reader."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import netCDF4
import numpy as np
import rasterio
import tifffile
import zarr

from benchmarks.data import terrain


@dataclass(frozen=True)
class Layout:
    """`shapes` are those of about 40 MB and of ten times that. `windows` makes keywords from the shape."""

    shapes: tuple[tuple[int, ...], tuple[int, ...]]
    dtype: str
    file: str
    write: Callable[[Path, np.ndarray], Any]
    read: Callable[[Path], np.ndarray]
    windows: Callable[[tuple[int, ...]], dict[str, Any]]
    batch_size: int = 16
    pyramid: dict[str, Any] = field(default_factory=dict)

    def values(self, shape):
        rows = int(np.prod(shape[:-1]))
        return (terrain(rows, shape[-1]).values + 2100).astype(self.dtype).reshape(shape)


def as_zarr(*chunks):
    """A chunk length of None is the whole axis."""

    def write(path, values):
        sides = tuple(side or n for side, n in zip(chunks, values.shape, strict=True))
        zarr.create_array(path, data=values, chunks=sides, dimension_names=tuple("zyx"[-values.ndim :]))

    return write


def as_stack(path, values):
    options = {"compression": "zlib", "compressionargs": {"level": 1}, "rowsperstrip": values.shape[1]}
    tifffile.imwrite(path, values, photometric="minisblack", metadata={"axes": "ZYX"}, **options)


def as_geotiff(rows):
    """Pixel-interleaved, in deflated strips of `rows`, or in one."""

    def write(path, values):
        size = dict(zip(("count", "height", "width"), values.shape, strict=True))
        place = {"crs": "EPSG:32618", "transform": rasterio.Affine(30, 0, 0, 0, -30, 0)}
        strips = {"compress": "deflate", "zlevel": 1, "blockysize": rows or size["height"]}
        with rasterio.open(path, "w", "GTiff", dtype=values.dtype, **size, **place, **strips) as file:
            file.write(values)

    return write


def as_netcdf(path, values):
    with netCDF4.Dataset(path, "w") as file:
        dims = [file.createDimension(*dim) for dim in zip(("time", "lat", "lon"), values.shape, strict=True)]
        steps = {"chunksizes": (1, *values.shape[1:]), "compression": "zlib", "complevel": 1}
        file.createVariable("air", values.dtype, dims, **steps)[:] = values


def by_zarr(path):
    return zarr.open_array(path)[:]


def by_rasterio(path):
    with rasterio.open(path) as file:
        return file.read()


def by_netcdf(path):
    with netCDF4.Dataset(path) as file:
        file.set_auto_mask(False)
        return file["air"][:]


def sized(size, **more):
    return lambda shape: {"size": size, **more}


def scattered(shape):
    """A million points in the larger store."""
    return {"size": 3, "at": np.random.default_rng(0).integers(0, shape, (int(np.prod(shape)) // 100, 2))}


VOLUMES = (128, 384, 416), (128, 1280, 1248)
SCENES = (1, 3072, 3328), (1, 10240, 9984)
SQUARES = (3072, 3328), (10000, 10000)
LAYOUTS = {
    "Zarr slices": Layout(VOLUMES, "u2", "a.zarr", as_zarr(1, None, None), by_zarr, sized(64), 4),
    "TIFF stack": Layout(VOLUMES, "u2", "a.tif", as_stack, tifffile.imread, sized(64), 4),
    "one-row strips": Layout(SCENES, "f4", "a.tif", as_geotiff(1), by_rasterio, sized(256)),
    "one strip": Layout(SCENES, "f4", "a.tif", as_geotiff(None), by_rasterio, sized(256)),
    "200 bands": Layout(
        ((200, 320, 320), (200, 1024, 992)), "u2", "a.tif", as_geotiff(1), by_rasterio, sized(32), 8
    ),
    "NetCDF time steps": Layout(
        ((160, 180, 360), (1600, 180, 360)),
        "f4",
        "a.nc",
        as_netcdf,
        by_netcdf,
        sized({"lat": 4, "lon": 4}),
        32,
    ),
    "scattered points": Layout(SQUARES, "f4", "a.zarr", as_zarr(512, 512), by_zarr, scattered, 4096),
    "overlap": Layout(SQUARES, "f4", "a.zarr", as_zarr(512, 512), by_zarr, sized(256, overlap=64)),
}
