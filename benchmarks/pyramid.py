"""Downsampling from store to store, on two threads each. ngff-zarr reads in blocks of 128³ and of 256³."""

import tempfile
from functools import partial
from pathlib import Path

import dask.array
import ngff_zarr
import numpy as np

import tilewise as tw
from benchmarks.data import bulk, flyem, stored, write_like
from benchmarks.harness import peak_above_idle, race_writing


def one_level(report, folder, name, method):
    source = stored(folder / name, volume := flyem(name), 64, 256)
    ready = tw.downsample(volume, (2, 2, 2), method=method)

    def ours(out):
        return tw.downsample(source, 2, method=method, out=out)

    def floor(out):
        bulk(source).read().result()
        write_like(out, folder / f"{name} half" / "data", ready)

    np.testing.assert_array_equal(ours(folder / f"{name} half"), ready)
    times = race_writing(ours, floor, rounds=7)
    report.within(f"512³ {name}, one level of {method}", "tensorstore's read and write", *times, 1.15)
    return source


def whole_pyramid(report, folder, source):
    """Of means, ngff-zarr's quickest way. Its method for labels takes many minutes on such a volume."""

    def ours(out):
        return tw.pyramid(source, out, method="mean", chunks=64)

    def theirs(side, out):
        image = ngff_zarr.to_ngff_image(dask.array.from_zarr(source, chunks=side), dims=list("zyx"))
        method = ngff_zarr.Methods.ITKWASM_BIN_SHRINK
        levels = ngff_zarr.to_multiscales(image, [2, 4, 8], method=method, chunks=64, cache=False)
        ngff_zarr.to_ngff_zarr(str(out), levels, version="0.5", chunks_per_shard=2)

    levels = ours(folder / "ours")
    theirs(128, folder / "theirs")
    assert len(levels) == 4  # It rounds in another way.
    np.testing.assert_allclose(levels[1].values.astype(int), tw.open(folder / "theirs", level=1), atol=1)
    mine, *peers, copy = race_writing(
        ours,
        partial(theirs, 128),
        partial(theirs, 256),
        lambda out: write_like(out, folder / "ours/0", bulk(source)),
        rounds=4,
    )
    report.faster("512³ image, OME-Zarr pyramid of means", "ngff-zarr", mine, min(peers), 8)
    report.within("the same", "tensorstore's copy of level 0 alone", mine, copy, 1.35)


def memory(report, folder):
    source = stored(folder / "large", np.tile(flyem("supervoxels")[:256], (1, 2, 2)), 64, 256, (1024,) * 3)
    setup = f"""
        import tilewise as tw
        volume = tw.open({str(source)!r})
        tw.pyramid(volume[:65, :64, :64], {str(folder / "warm")!r}, method="mode")
    """
    peak = peak_above_idle(setup, f"tw.pyramid(volume, {str(folder / 'o')!r}, method='mode', memory='256MB')")
    case = '1024³ uint32 pyramid with memory="256MB"'
    report.figure(case, "the budget, resident at the peak", peak / 256e6, "×", at_most=1.25)


def run(report):
    report.uses("ngff-zarr", "dask")
    with tempfile.TemporaryDirectory() as name:
        one_level(report, folder := Path(name), "supervoxels", "mode")
        whole_pyramid(report, folder, one_level(report, folder, "image", "mean"))
        memory(report, folder)
