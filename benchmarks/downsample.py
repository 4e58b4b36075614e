"""Kernels on 512³ volumes in memory, on one thread each, in Fortran order as tinybrain needs."""

from functools import partial

import tensorstore as ts
import tinybrain

from benchmarks.data import flyem
from benchmarks.harness import first_call, race
from benchmarks.reducing import CUBE, FLAT, compare, ours


def tensorstore(volume, factors, method):
    context = ts.Context({"data_copy_concurrency": {"limit": 1}})
    return (
        ts.downsample(ts.array(volume, copy=False, context=context), factors, method).read(order="F").result()
    )


def brain(volume, factors, method):
    reduce = tinybrain.downsample_segmentation if method == "mode" else tinybrain.downsample_with_averaging
    return reduce(volume, factors)[0]


def run(report):
    report.uses("tinybrain")
    for name in ("bodies", "supervoxels", "noise"):
        labels = flyem(name).T
        for volume, target in ((labels, 2), (labels.astype("uint64"), 1.2)):
            peers = {"tinybrain": (brain, 4 if name == "noise" else target), "tensorstore": (tensorstore, 3)}
            compare(report, name, volume, CUBE, "mode", peers, 2.5 if name == "bodies" else None)
        compare(
            report, name, labels, FLAT, "mode", {"tinybrain": (brain, 2), "tensorstore": (tensorstore, 2)}
        )
    times = race(partial(ours, labels.T, CUBE, "mode"), partial(ours, labels, CUBE, "mode"))
    report.within("mode 2×2×2, noise, C order", "Fortran order", *times)
    image = flyem("image").T
    compare(report, "image", image, CUBE, "mean", {"tinybrain": (brain, 1)}, 1.6)
    compare(report, "image", image, CUBE, "median", {"tensorstore": (tensorstore, 20)})
    compare(report, "image", image, FLAT, "median", {"tensorstore": (tensorstore, 2)})
    setup = "volume, downsample = np.ones((64, 64, 64), 'u4'), tw.downsample"
    first_call(report, "mode", setup, "downsample(volume, (2, 2, 2), method='mode')")
