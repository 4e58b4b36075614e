"""Predicting from store to store, beside tensorstore's copy and dask.

dask runs on blocks of 512², which are the store's chunks, and of 1024² and 2048². It crops their margins, and blends
nothing.
"""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import dask.array
import numpy as np
import rasterio
import zarr

import tilewise as tw
from benchmarks.data import bulk, stored, terrain, write_like
from benchmarks.harness import peak_above_idle, race_writing
from tests.scenes import placed, saved


def store_to_store(report, folder):
    source = stored(folder / "in", scene := terrain(8192, 8192), 512)

    def ours(out):
        return tw.predict(lambda batch: batch, tw.windows(source, 256, overlap=64), out=out)

    def with_dask(side, out):
        blocks = dask.array.from_zarr(source, chunks=side)
        blocks.map_overlap(lambda block: block, depth=32, boundary="reflect").to_zarr(out)

    np.testing.assert_allclose(ours(folder / "ours"), scene, rtol=1e-6)
    with_dask(2048, folder / "dask")
    np.testing.assert_array_equal(zarr.open_array(folder / "dask")[:], scene)
    like = folder / "ours/prediction"
    peers = [partial(with_dask, side) for side in (512, 1024, 2048)]
    mine, copy, *theirs = race_writing(
        ours, lambda out: write_like(out, like, bulk(source)), *peers, rounds=3
    )
    case = "8192², 256² windows, overlap 64, identity"
    report.within(case, "tensorstore's copy", mine, copy, 1.3)
    report.faster(case, "dask's map_overlap", mine, min(theirs), 4)


def archive(report, folder):
    """rasterio writes with the options that tilewise's files have."""
    cells = (terrain(1024, 1024).values + 3000).astype("uint16")
    tiled = {"tiled": True, "compress": "deflate", "predictor": 2}
    paths = [saved(placed(cells + i, 20_000 * i), folder / f"{i}.tif", **tiled) for i in range(100)]

    def ours(out):
        return tw.predict(lambda batch: batch, tw.windows(paths, 256), out=out / "{name}.tif")

    np.testing.assert_array_equal(ours(folder / "ours")[7].squeeze(), cells + 7)
    with rasterio.open(folder / "ours/7.tif") as like:
        layout = {key: like.profile[key] for key in ("tiled", "blockxsize", "blockysize", "compress")}

    def copy(out, path):
        with (
            rasterio.open(path) as old,
            rasterio.open(out / path.name, "w", **old.profile | tiled | layout) as new,
        ):
            new.write(old.read())

    def theirs(out):
        out.mkdir()
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(partial(copy, out), paths))

    times = race_writing(ours, theirs, rounds=3)
    report.within("100 scenes of 1024², GeoTIFF to GeoTIFF", "rasterio's read and write", *times, 1.5)


def memory(report, folder):
    strip = terrain(512, 24576).values
    for name, rows in {"0.25 GB": 2560, "2.5 GB": 25600}.items():
        source = stored(folder / name, strip, 512, shape=(rows, strip.shape[1]))
        how = {"out": f"{source} out", "memory": "256MB"}
        planned = tw.plan(tw.predict, abs, tw.windows(source, 256, overlap=64), **how).memory
        setup = f"""
            import tilewise as tw
            scene = tw.open({str(source)!r})
            tw.predict(abs, tw.windows(scene[:256, :300], 256, overlap=64), out={f"{source} warm"!r})
        """
        peak = peak_above_idle(setup, f"tw.predict(abs, tw.windows(scene, 256, overlap=64), **{how})")
        case = f'{name} with memory="256MB"'
        report.figure(case, "the budget, resident at the peak", peak / 256e6, "×", at_most=1.25)
        report.figure(case, "plan.memory, resident at the peak", peak / planned, "×", at_most=1)


def computed_twice(report, folder):
    scene = zarr.create_array(folder / "large", shape=(32768, 32768), dtype="f4", chunks=(512, 512))
    plan = tw.plan(tw.predict, abs, tw.windows(scene, 256, overlap=64), out=folder / "none")
    share = float(repr(plan).split("(")[1].split("%")[0])
    report.figure("32768², default budget", "of windows computed twice, by the plan", share, "%", at_most=10)


def run(report):
    report.uses("dask", "rasterio")
    for cases in (store_to_store, archive, memory, computed_twice):
        with tempfile.TemporaryDirectory() as folder:
            cases(report, Path(folder))
