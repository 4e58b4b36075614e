"""GeoTIFF in and out, beside GDAL on as many threads.

Both COGs have tiles of 256², mode overviews and deflate at level 1. `rio cogeo create` is called in this process, so
its start-up is not counted. The server is on loopback.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import rasterio
from rio_cogeo import cog_profiles, cog_translate, cog_validate

import tilewise as tw
from benchmarks.data import terrain
from benchmarks.harness import peak_above_idle, race, race_writing
from tests import servers

THREADS = os.cpu_count()
BY_GDAL = f"""
import sys, time, rasterio
start = time.perf_counter()
with rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN="EMPTY_DIR"), rasterio.open(sys.argv[1], num_threads={THREADS}) as file:
    file.read()
print(time.perf_counter() - start)
"""


def placed(array):
    rows, columns = array.shape[-2:]
    return array.assign_coords(
        y=4e6 - 10.0 * np.arange(rows), x=5e5 + 10.0 * np.arange(columns)
    ).rio.write_crs(32618)


def to_cog(report, folder):
    classes = placed((terrain(8192, 8192) // 300 + 8).astype("uint8"))
    store, tiff = folder / "in.zarr", folder / "in.tif"
    tw.save(classes, store), tw.save(classes, tiff)
    profile = cog_profiles.get("deflate") | {"zlevel": 1, "blockxsize": 256, "blockysize": 256}

    def ours(out):
        tw.save(store, out.with_suffix(".tif"), overviews="mode", memory="256MB")

    def theirs(out):
        config = {"GDAL_NUM_THREADS": THREADS, "GDAL_TIFF_OVR_BLOCKSIZE": 256}
        cog_translate(
            tiff, out.with_suffix(".tif"), profile, overview_resampling="mode", config=config, quiet=True
        )

    sizes = []
    for write in (ours, theirs):
        write(path := folder / f"{write.__name__}.tif")
        with rasterio.open(path) as file:
            assert (
                cog_validate(path)[0]
                and len(file.overviews(1)) == 5
                and np.array_equal(file.read(1), classes)
            )
        sizes.append(path.stat().st_size)
    case = "8192² uint8 classes, Zarr to a COG"
    report.faster(case, "rio cogeo create", *race_writing(ours, theirs, rounds=3), 1.3)
    report.figure(case, "the size of its file", sizes[0] / sizes[1], "×")
    setup = f"""
        import tilewise as tw
        tw.save(tw.open({str(store)!r})[:600, :600], {str(folder / "warm.tif")!r}, overviews="mode")
    """
    work = f"tw.save({str(store)!r}, {str(folder / 'peak.tif')!r}, overviews='mode', memory='256MB')"
    report.figure(case, "resident at the peak", peak_above_idle(setup, work) / 1e6, " MB", at_most=256)


def all_batches(source):
    return sum(len(batch.data) for batch in tw.windows(source, 128).batches(32))


def from_tiles(report, folder):
    scene = placed((terrain(8192, 8192) + 3000).astype("uint16"))
    scene.rio.to_raster(path := folder / "a.tif", tiled=True, compress="deflate", predictor=2)

    def read():
        with rasterio.open(path, num_threads=THREADS) as file:
            return file.read()

    np.testing.assert_array_equal(tw.windows(path, 128).batches(32)[3].data[0, 0], scene[128:256, 4096:4224])
    ours, plain, in_memory = race(lambda: all_batches(path), read, lambda: all_batches(scene))
    case = "8192² uint16 in deflated tiles, all batches"
    report.within(case, "rasterio's read plus the case in memory", ours, plain + in_memory, 1.3)

    scene[:4096, :4096].rio.to_raster(folder / "b.tif", tiled=True, compress="deflate", predictor=2)
    with servers.Server(servers.files(folder)) as web:
        url, web.delay = f"{web.url}/b.tif", 0.05

        def one_by_one():
            array, corners = tw.open(url).variable, range(0, 4096, 256)
            return [array[0, y : y + 256, x : x + 256].values for y in corners for x in corners]

        np.testing.assert_array_equal(tw.open(url)[0], scene[:4096, :4096])
        times = *race(lambda: all_batches(url), rounds=5), *race(one_by_one, rounds=1)
        case = "256 tiles over HTTP, 50 ms added to each request"
        report.gain(case, "asking for one after another", *times, 8)
        # GDAL keeps what it has fetched, so it is run in new processes, which time themselves.
        peer = min(float(subprocess.check_output([sys.executable, "-c", BY_GDAL, url])) for _ in range(5))
        report.faster(case, "rasterio's read of the whole", times[0], peer)


def run(report):
    import rioxarray  # noqa: F401

    report.uses("rasterio", "rio-cogeo")
    for cases in (to_cog, from_tiles):
        with tempfile.TemporaryDirectory() as folder:
            cases(report, Path(folder))
