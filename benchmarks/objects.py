"""Connected components, tables of objects, and instances.

The masks are booleans: the FlyEM image above its median, after a Gaussian of 3 cells ("smooth") or as it is
("speckled"), and noise that is half true. The stores have zstd chunks of 128³. dask-image runs on blocks
of 256³, and on one of 512³.
"""

import tempfile
from functools import partial
from pathlib import Path

import cc3d
import dask.array
import dask_image.ndmeasure
import numpy as np
from scipy import ndimage
from skimage.measure import regionprops_table

import tilewise as tw
from benchmarks.data import bulk, flyem, stored, write_like
from benchmarks.harness import peak_above_idle, race, race_writing


def masks():
    image = flyem("image")
    smooth = np.pad(
        ndimage.gaussian_filter(image[:128, :192, :192], 3, mode="wrap"),
        [(0, 384), (0, 320), (0, 320)],
        "wrap",
    )
    yield from (
        (name, cells > np.median(cells[:128]))
        for name, cells in {"smooth": smooth, "speckled": image}.items()
    )
    yield "noise", np.random.default_rng(0).integers(0, 2, image.shape, bool)


def in_memory(report, name, mask):
    for connectivity, neighbours in {1: 6, 3: 26}.items():
        one, two = (partial(tw.label, mask, connectivity=connectivity, workers=n) for n in (1, 2))
        theirs = partial(cc3d.connected_components, mask, connectivity=neighbours, out_dtype=np.uint32)
        assert two().max() == theirs().max()
        case, times = f"label, 512³ {name}, connectivity {connectivity}", race(one, two, theirs, rounds=2)
        report.faster(f"{case}, one thread", "cc3d", times[0], times[2], 2 if name == "smooth" else 1)
        report.figure(f"{case}, two threads", "as fast as on one", times[0] / times[1], "×", at_least=1)


def store_to_store(report, name, mask, folder):
    source, large = (
        stored(folder / "in", mask, 128),
        stored(folder / "large", np.tile(mask, (1, 2, 2)), 128, None, (1024,) * 3),
    )
    ids = tw.label(source, out=folder / "like").values

    def floor(out):
        bulk(source).read().result()
        write_like(out, folder / "like/labels", ids)

    def by_dask(side, out):
        found = dask_image.ndmeasure.label(dask.array.from_zarr(source, chunks=side))[0]
        found.to_zarr(out)

    case = f"label, 512³ {name}, store to store"
    ours, plain = race_writing(lambda out: tw.label(source, out=out), floor, rounds=2)
    report.within(case, "tensorstore's read and write", ours, plain, 2.5)
    if name == "smooth":  # On the others, it takes many minutes.
        report.faster(
            case,
            "dask-image",
            ours,
            min(race_writing(partial(by_dask, 256), partial(by_dask, 512), rounds=1)),
            30,
        )
    times = race_writing(
        *(lambda out, s=s: tw.label(s, out=out, memory="256MB") for s in (large, source)), rounds=1
    )
    case = f"label, 1024³ {name}, in 256 MB"
    report.within(case, "512³", *times, 10)
    warm = f"import tilewise as tw; tw.label(tw.open({str(source)!r})[:99, :99], out={str(folder / 'w')!r})"
    peak = peak_above_idle(warm, f"tw.label({str(large)!r}, out={str(folder / 'p')!r}, memory='256MB')")
    report.figure(case, "its budget, resident", peak / 256e6, "×", at_most=1.25)


def measures(report, name, mask):
    ids, case = tw.label(mask), f"objects, 512³ {name}"
    np.testing.assert_array_equal(tw.objects(ids)["cells"], cc3d.statistics(ids)["voxel_counts"][1:])
    ours, theirs = race(
        lambda: tw.objects(ids), lambda: cc3d.statistics(ids, no_slice_conversion=True), rounds=2
    )
    report.faster(case, "cc3d.statistics", ours, theirs, 2)
    if name != "noise":  # Its million objects take minutes.
        report.faster(
            case,
            "regionprops_table",
            ours,
            *race(lambda: regionprops_table(ids, properties=("area", "centroid", "bbox")), rounds=1),
            10,
        )


def instances(report):
    rng, pitch = np.random.default_rng(0), 25
    disc = np.hypot(*np.indices((pitch, pitch)) - 12) < 9
    ids = np.zeros(327**2, "int32")
    ids[rng.choice(len(ids), 100_000, replace=False)] = np.arange(100_000) + 1
    w = tw.windows(np.pad(np.kron(ids.reshape(327, 327), disc), (0, 17)), 256, overlap=64)
    ours, nearest = (
        partial(tw.predict, lambda batch: batch, w, blend=blend) for blend in ("instances", "nearest")
    )
    assert ours().max() == 100_000
    report.within(
        'blend="instances", 8192², 100,000 objects, overlap 64',
        '"nearest"',
        *race(ours, nearest, rounds=5),
        3,
    )


def run(report):
    report.uses("connected-components-3d", "dask-image", "scikit-image")
    instances(report)
    for name, mask in masks():
        in_memory(report, name, mask)
        measures(report, name, mask)
        with tempfile.TemporaryDirectory() as folder:
            store_to_store(report, name, mask, Path(folder))
