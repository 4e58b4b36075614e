"""Downsampling from store to store, on two threads each."""

import tempfile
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


def whole_pyramid(report, folder, source, method, their_method):
    def ours(out):
        return tw.pyramid(source, out, method=method, chunks=64)

    def theirs(out):
        image = ngff_zarr.to_ngff_image(dask.array.from_zarr(source, chunks=128), dims=list("zyx"))
        levels = ngff_zarr.to_multiscales(image, [2, 4, 8], method=their_method, chunks=64, cache=False)
        ngff_zarr.to_ngff_zarr(str(out), levels, version="0.5", chunks_per_shard=2)

    levels = ours(folder / f"ours {method}")
    theirs(path := folder / f"theirs {method}")
    difference = np.abs(levels[1].values.astype(int) - tw.open(path, level=1).values)
    # Its mean rounds in another way. Its label method smooths, so it differs at the labels' borders.
    assert len(levels) == 4 and (difference.max() <= 1 if method == "mean" else np.mean(difference > 0) < 0.1)
    times = race_writing(ours, theirs, rounds=1 if method == "mode" else 3)
    report.faster(f"512³ {source.name}, OME-Zarr pyramid of {method}", f"ngff-zarr's {their_method.value}", *times, 8)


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
        folder, methods = Path(name), ngff_zarr.Methods
        labels, image = one_level(report, folder, "supervoxels", "mode"), one_level(report, folder, "image", "mean")
        whole_pyramid(report, folder, image, "mean", methods.ITKWASM_BIN_SHRINK)
        whole_pyramid(report, folder, labels, "mode", methods.ITKWASM_LABEL_IMAGE)
        memory(report, folder)
