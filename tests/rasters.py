"""Small rasters that GDAL writes, and the jobs that halve them."""

import warnings
from contextlib import contextmanager

import numpy as np
import rasterio

import tilewise as tw

UTM = {"crs": "EPSG:32618", "transform": rasterio.Affine(30, 0, 500_000, 0, -30, 4_000_000)}
CELLS = np.random.default_rng(0).integers(1, 250, (3, 40, 56)).astype("u1")


@contextmanager
def gdal(path, *how, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        file = rasterio.open(path, *how, **options)
    with file:
        yield file


@contextmanager
def writing(path, cells=CELLS, driver="GTiff", **profile):
    count, height, width = cells.shape
    with gdal(path, "w", driver, width, height, count, dtype=cells.dtype, **profile) as file:
        file.write(cells)
        yield file


def write(path, cells=CELLS, driver="GTiff", **profile):
    with writing(path, cells, driver, **profile):
        return path


def halved(job, source, folder, out=None, method="max"):
    """The source at half its resolution, as each job makes it. A pyramid's second level is then saved to `out`."""
    source, out = source if hasattr(source, "dims") else tw.open(source), out and folder / out
    if job == "downsample":
        return tw.downsample(source, 2, method=method, out=out)
    if job == "pyramid":
        store = folder / "levels.ome.zarr"
        level = tw.pyramid(source, store, method=method, levels=2)[1]
        return level if out is None else tw.save(level, out)
    w = tw.windows(source, 8, edge="pad")
    return tw.predict(lambda b: b[..., ::2, ::2], w, scale=1 / 2, dims=source.dims, out=out)
