"""Stacks, resampling and mosaics, from files on disk. Opening is counted, for tilewise and for its peers.

The slices are TIFFs, uncompressed or deflated, and both pyramids are in zstd unless a row says otherwise. Ours has
a budget of 256 MB unless a row says otherwise, and tensorstore writes 1 GB at a time. dask-image
reads a file at a time; with more, it gives blocks of the wrong shape.
The scene has four bands of 5490² at 10 m and two at 20 m, in deflated tiles. The monthly
files hold days of 90 × 180 cells, and the windows step by one day; for xbatcher they are loaded first, which is its
quickest way. Both mosaics are tiled and deflated at level 1,
with the predictor.
"""

import os
import tempfile
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest.mock import patch

import dask_image.imread
import ngff_zarr
import numpy as np
import rasterio
import tifffile
import torch
import xarray as xr
import xbatcher
import zarr
from rasterio.merge import merge
from scipy import ndimage

import tilewise as tw
from benchmarks.data import bulk, terrain
from benchmarks.harness import peak_above_idle, race, race_writing
from tests.scenes import placed, saved
from tilewise.storage.formats.tiff.segments import Segments

TILED = {"tiled": True, "compress": "deflate", "predictor": 2, "zlevel": 1}


def image(side):
    return (terrain(side, side).values + 3000).astype("uint16")


def peak(report, case, warm, work):
    found = peak_above_idle(f"import tilewise as tw; {warm}", work)
    report.figure(case, "its budget of 256 MB, resident", found / 256e6, "×", at_most=1.25)


def slices(report, folder, compression=None):
    plane, pattern = image(2048), f"{folder}/s*.tif"

    def write(z):
        tifffile.imwrite(folder / f"s{z:03}.tif", np.roll(plane, 331 * z, (0, 1)), compression=compression)

    list(ThreadPoolExecutor().map(write, range(512)))

    def ours(out, memory="256MB", **how):
        return tw.pyramid(tw.stack(pattern, "z"), out, method="mean", memory=memory, **how)

    def theirs(out):
        volume = ngff_zarr.to_ngff_image(dask_image.imread.imread(pattern), dims="zyx")
        levels = ngff_zarr.to_multiscales(
            volume, [2, 4, 8, 16, 32], ngff_zarr.Methods.ITKWASM_BIN_SHRINK, cache=False
        )
        ngff_zarr.to_ngff_zarr(str(out), levels)

    decoded, decode = Counter(), Segments._decoded

    def counted(source, data, length, index):
        decoded[source, index] += 1
        return decode(source, data, length, index)

    case = f"512 {'deflated' if compression else 'plain'} slices of 2048² uint16 to OME-Zarr"
    with patch.object(Segments, "_decoded", counted):
        np.testing.assert_array_equal(ours(folder / "o")[0][300], np.roll(plane, 331 * 300, (0, 1)))
    if compression:
        report.figure(case, "decodes of each strip, at most", max(decoded.values()), at_most=1)
    slabs = [level[:128].values for level in ours(folder / "o", if_exists="resume")]

    def floor(out):
        with ThreadPoolExecutor(2) as pool:
            deque(pool.map(tifffile.imread, sorted(folder.glob("s*.tif"))), maxlen=0)
        for level, cells in enumerate(slabs):
            like = zarr.open_array(folder / f"o/{level}")
            zarr.from_array(out / str(level), data=like, write_data=False)
            for z in range(0, like.shape[0], len(cells)):
                target = bulk(out / str(level))[z : z + len(cells)]
                target.write(cells, can_reference_source_data_indefinitely=True).result()

    own, usual, plain = race_writing(ours, partial(ours, memory=None), floor, rounds=1)
    least = "decoding the slices, and tensorstore's write of all levels"
    report.within(f"{case}, with the default budget", least, usual, plain, 1.3)
    report.within(case, least, own, plain)
    blosc, peer = race_writing(partial(ours, compression="blosc"), theirs, rounds=1)
    report.faster(case, "dask-image with ngff-zarr", own, peer)
    report.faster(f'{case}, with `compression="blosc"`', "dask-image with ngff-zarr", blosc, peer)
    job = "tw.pyramid(tw.stack({!r}, 'z'), {!r}, method='mean', memory='256MB', if_exists='replace')"
    peak(report, case, job.format(f"{folder}/s00[01].tif", f"{folder}/w"), job.format(pattern, f"{folder}/p"))


def band_files(report, folder):
    sizes = {"B02": 10, "B03": 10, "B04": 10, "B08": 10, "B11": 20, "B12": 20}
    paths = [
        saved(placed(image(54900 // s), size=s, nodata=0), folder / f"{n}.tif", **TILED)
        for n, s in sizes.items()
    ]

    def ours():
        scene = tw.stack(folder, "band", like="finest", method="linear")
        return sum(len(batch.data) for batch in tw.windows(scene, 128).batches(32))

    def decode(path):
        with rasterio.open(path) as file:
            return file.read().size

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        times = race(ours, lambda: list(pool.map(decode, paths)), rounds=5)
    report.within("Six band files at 10 m and 20 m, all batches", "decoding them", *times, 2)


def opening(report, folder):
    cells = image(64)
    for kind, step in {"stack": 0, "mosaic": 640}.items():
        paths = [folder / kind / f"{i}.tif" for i in range(1000)]
        for i, path in enumerate(paths):
            saved(
                placed(cells, i % 32 * step, 10**6 - i // 32 * step, nodata=0).assign_attrs(taken=i),
                path,
                **TILED,
            )

        def ours(kind=kind):
            return tw.stack(folder / kind, "time") if kind == "stack" else tw.mosaic(folder / kind)

        times = race(ours, lambda paths=paths: [rasterio.open(path).close() for path in paths], rounds=3)
        report.within(f"Opening 1,000 GeoTIFFs as a {kind}", "rasterio.open on each", *times, 2)


def months(report, folder):
    days = xr.date_range("2001-01-01", "2010-12-31")
    cells = np.random.default_rng(0).random((len(days), 90, 180), "float32")
    data = xr.DataArray(cells, {"time": days, "lat": np.arange(90.0), "lon": np.arange(180.0)}, name="t2m")
    for start, month in data.resample(time="MS"):
        month.to_netcdf(folder / f"{str(start)[:7]}.nc")

    def ours():
        return sum(float(batch.data[:, -1, 0, 0].sum()) for batch in batches())

    def batches():
        return tw.windows(tw.stack(folder, "time"), {"time": 12}, stride=1).batches(8)

    def theirs():
        with xr.open_mfdataset(f"{folder}/*.nc") as joined:
            windows = xbatcher.BatchGenerator(
                joined.t2m.load(), {"time": 12, "lat": 90, "lon": 180}, {"time": 11}
            )
            return sum(float(window.values[-1, 0, 0]) for window in windows)

    np.testing.assert_allclose(ours(), cells[11:, 0, 0].sum(), rtol=1e-5)
    times = race(ours, theirs, rounds=3)
    report.faster("120 monthly NetCDF files, all 12-step windows", "open_mfdataset with xbatcher", *times, 5)


def resampling(report, folder):
    cells, steps = np.random.default_rng(0).random((300, 512, 512), "float32"), (1.25, 0.7, 0.7)
    scan = xr.DataArray(
        cells, {d: step * np.arange(n) for d, step, n in zip("zyx", steps, cells.shape, strict=True)}
    )
    for spacing in (1.5, 1.0):
        shape = tw.resample(scan, spacing=spacing).shape

        def ours(spacing=spacing):
            return tw.resample(scan, spacing=spacing).values

        def by_torch(shape=shape):
            return torch.nn.functional.interpolate(
                torch.from_numpy(cells)[None, None], shape, mode="trilinear"
            )

        def by_scipy(shape=shape):
            return ndimage.zoom(cells, np.divide(shape, cells.shape), order=1, mode="nearest", grid_mode=True)

        case, (own, theirs) = (
            f"512×512×300 float32 at 0.7×0.7×1.25 mm to {spacing} mm",
            race(ours, by_torch, rounds=5),
        )
        report.faster(case, "scipy.ndimage.zoom", own, *race(by_scipy, rounds=1), 10)
        report.faster(case, "torch's interpolate", own, theirs, 1)


def mosaic(report, folder):
    cells = np.stack([np.roll(image(2048), 331 * band, (0, 1)) for band in range(3)])
    cells[:, :40] = 0
    corners = [(19_000 * (i % 5), 10**6 - 19_000 * (i // 5)) for i in range(25)]
    paths = [
        saved(placed(cells, *at, nodata=0), folder / "in" / f"{i}.tif", **TILED)
        for i, at in enumerate(corners)
    ]

    def ours(out):
        return tw.save(tw.mosaic(paths), out.with_suffix(".tif"), memory="256MB")

    def theirs(out):
        how = {"compress": "deflate", "zlevel": 1, "predictor": 2, "num_threads": os.cpu_count()}
        merge(paths, dst_path=out.with_suffix(".tif"), dst_kwds=how)

    theirs(folder / "theirs")
    np.testing.assert_array_equal(ours(folder / "ours")[0], tw.open(folder / "theirs.tif")[0])
    case = "25 scenes of 3 × 2048² uint16 to one GeoTIFF"
    report.faster(case, "rasterio.merge", *race_writing(ours, theirs, rounds=4), 1.2)
    job = "tw.save(tw.mosaic({!r}), {!r}, memory='256MB')"
    peak(
        report,
        case,
        job.format([str(paths[0])], f"{folder}/w.tif"),
        job.format(f"{folder}/in", f"{folder}/p.tif"),
    )


def run(report):
    report.uses("rasterio", "dask-image", "ngff-zarr", "xbatcher", "scipy", "torch")
    for cases in (
        band_files,
        opening,
        months,
        resampling,
        mosaic,
        slices,
        partial(slices, compression="zlib"),
    ):
        with tempfile.TemporaryDirectory() as folder:
            cases(report, Path(folder))
