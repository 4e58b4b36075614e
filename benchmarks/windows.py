"""Batches of windows beside a plain copy, a plain read and xbatcher. Each time includes `tw.windows`.

xbatcher is quickest with one window a batch and `np.stack`, so it runs that way. Its `MapDataset` runs with dask, and
without on 0 and 2 workers. That shuffles all windows at once; tilewise mixes as many chunks as its budget holds.
"""

import itertools
import os
import tempfile
import tracemalloc
import warnings
from collections import deque
from functools import partial

import numpy as np
import tensorstore as ts
import torch
import xarray as xr
import xbatcher
import xbatcher.loaders.torch
import zarr
from numpy.lib.stride_tricks import sliding_window_view

import tilewise as tw
import tilewise.torch
from benchmarks.data import raster, stored, terrain
from benchmarks.harness import counting, first_call, peak_above_idle, race, timed

PATCH = {"y": 64, "x": 64}


def last(batches):
    return deque(batches, maxlen=1)[0]


def all_batches(data, overlap=0, **how):
    return last(tw.windows(data, PATCH, overlap=overlap, edge="drop").batches(100, **how))


def check(batch, values):
    view = sliding_window_view(np.asarray(values), batch.data.shape[1:])
    np.testing.assert_array_equal(batch.data, view[tuple(batch.origins.T)], strict=True)


def xbatcher_batches(scene):
    windows = (window.values for window in xbatcher.BatchGenerator(scene, PATCH))
    return last(map(np.stack, iter(lambda: list(itertools.islice(windows, 100)), [])))


def scene_in_batches(report):
    scene, case = raster(8172, 8082), "8172×8082, 64² in batches of 100"
    check(all_batches(scene), scene)
    np.testing.assert_array_equal(xbatcher_batches(scene), all_batches(scene).data)
    ours, shuffled, copy, peer = race(
        partial(all_batches, scene),
        partial(all_batches, scene, shuffle=True),
        scene.values.copy,
        partial(xbatcher_batches, scene),
    )
    report.within(case, "one copy", ours, copy, 1.5)
    report.faster(case, "xbatcher", ours, peer, 300)
    report.within("the same, shuffled", "one copy", shuffled, copy)

    lazy = scene.chunk(1024)
    check(all_batches(lazy), scene)
    from_dask, values, ours = race(
        partial(all_batches, lazy), lambda: lazy.values, partial(all_batches, scene)
    )
    report.within(
        "the same, dask in 1024² chunks", ".values plus the case in memory", from_dask, values + ours, 1.5
    )


def first_of_many(report):
    scene = raster(8172, 8082)

    def first(shuffle):
        return next(iter(tw.windows(scene, 64, overlap=63).batches(100, shuffle=shuffle)))

    for shuffle in (False, True):
        case = f"first of 65 million windows{', shuffled' * shuffle}"
        check(first(shuffle), scene)
        report.within(case, "one copy", *race(partial(first, shuffle), scene.values.copy), 0.25)
        tracemalloc.start()
        first(shuffle)
        report.figure(
            case, "allocated at the peak", tracemalloc.get_traced_memory()[1] / 1e6, " MB", at_most=50
        )
        tracemalloc.stop()


def stencils(report):
    ocean, case = (
        xr.Dataset({"u": raster(300, 250), "v": raster(300, 250, seed=1)}),
        "two 300×250, 3×3, one batch",
    )

    def ours():
        windows = tw.windows(ocean, 3, overlap=2)
        return windows.batches(len(windows))[0].data

    def rolling():
        views = ocean.rolling(y=3, x=3).construct(y="j", x="i").isel(y=slice(2, None), x=slice(2, None))
        return {name: np.ascontiguousarray(view).reshape(-1, 3, 3) for name, view in views.items()}

    def theirs():
        windows = list(xbatcher.BatchGenerator(ocean, {"y": 3, "x": 3}, {"y": 2, "x": 2}))
        return {name: np.stack([window.variables[name].values for window in windows]) for name in ocean}

    batch = ours()
    peer, expected = timed(theirs)
    for name, values in rolling().items():
        np.testing.assert_array_equal(batch[name], values, strict=True)
        np.testing.assert_array_equal(batch[name], expected[name], strict=True)
    del expected
    mine, copy, rolled = race(ours, lambda: [a.copy() for a in batch.values()], rolling, rounds=25)
    report.within(case, "one copy of the batch", mine, copy, 1.5)
    report.faster(case, "rolling.construct", mine, rolled, 2)
    report.faster(case, "xbatcher", mine, peer, 5000)


def decoded_per_chunk(work, folder):
    with counting(folder) as seen:
        work()
    return seen.total() / len(seen)


def from_zarr(report, folder, scene):
    def whole():
        return ts.open({"driver": "zarr3", "kvstore": f"file://{folder}"}).result().read().result()

    for overlap in (0, 32):
        case, ours = f"8192² Zarr, zstd in 512², overlap {overlap}", partial(all_batches, folder, overlap)
        check(ours(), scene)
        mine, read, cut = race(ours, whole, partial(all_batches, scene, overlap))
        report.within(case, "tensorstore's read plus the case in memory", mine, read + cut, 1.25)
        report.figure(case, "decodes of each chunk", decoded_per_chunk(ours, folder), at_most=1)


def shuffled_from_zarr(report, folder, scene):
    case, how = "the same shuffled, store 10× the budget", {"shuffle": True, "memory": scene.nbytes // 10}
    ours, count = partial(all_batches, folder, **how), (8192 // 64) ** 2
    check(ours(), scene)

    def loader(dataset, **keywords):
        return torch.utils.data.DataLoader(dataset, 100, **keywords)

    def through_torch(workers):
        dataset = tilewise.torch.IterableDataset(tw.windows(folder, 64), **how)
        assert sum(map(len, loader(dataset, num_workers=workers))) == count

    def theirs(chunks, workers):
        """An epoch, from the time of its first 2,000 windows: each costs the same, one chunk's decoding."""
        stored = xr.open_zarr(os.path.dirname(folder), chunks=chunks, consolidated=False)["a"]
        dataset = xbatcher.loaders.torch.MapDataset(xbatcher.BatchGenerator(stored, PATCH))
        np.testing.assert_array_equal(dataset[129], tw.windows(folder, 64)[129])
        return (
            timed(lambda: last(itertools.islice(loader(dataset, shuffle=True, num_workers=workers), 20)))[0]
            * count
            / 2000
        )

    torched, forked = race(partial(through_torch, 0), partial(through_torch, 2), rounds=4)
    # dask's thread pool hangs in a forked worker.
    peer = min(theirs({}, 0), theirs(None, 0), theirs(None, 2))
    note = "extrapolated from 2,000 of the 16,384 windows"
    report.faster(f"{case}, in a DataLoader", "xbatcher's MapDataset", torched, peer, 100, note)
    report.within("the same, two forked workers", "no workers", forked, torched)

    def chunks_in_a_batch(**how):
        batches = tw.windows(folder, 64).batches(100, seed=0, **how)
        return np.mean([len(np.unique(batch.origins // 512, axis=0)) for batch in batches])

    detail = f"{chunks_in_a_batch(shuffle=True):.0f} when all windows mix"
    report.figure(case, "chunks in a batch of 100", round(chunks_in_a_batch(**how)), detail=detail)
    report.figure(case, "decodes of each chunk", decoded_per_chunk(ours, folder), at_most=1.5)
    overlapping = partial(all_batches, folder, 32, **how)
    report.figure(
        "the same, overlap 32", "decodes of each chunk", decoded_per_chunk(overlapping, folder), at_most=2
    )
    peak = peak_above_idle(
        f"import tilewise as tw; w = tw.windows({folder!r}, 64); w.batches(1)[0]",
        f"for batch in w.batches(100, **{how}): pass",
    )
    report.figure(case, "the budget, resident at the peak", peak / how["memory"], "×")


def stores(report):
    with tempfile.TemporaryDirectory() as parent:
        zarr.create_group(parent)
        stored(folder := f"{parent}/a", scene := terrain(8192, 8192), 512)
        from_zarr(report, folder, scene)
        shuffled_from_zarr(report, folder, scene)


def run(report):
    report.uses("xbatcher", "dask", "torch")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        for cases in (scene_in_batches, first_of_many, stencils, stores):
            cases(report)
    padded = "windows(np.ones((250, 250)), 64, edge='pad').batches(16)[0]"
    first_call(report, "batch with padding", "windows = tw.windows", padded)
