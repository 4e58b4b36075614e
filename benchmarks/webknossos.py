"""Beside webknossos: its Numba kernels on one thread, and its store-to-store job on two processes."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import rich
import webknossos as wk
from cluster_tools import get_executor
from webknossos.dataset.layer._downsampling_utils import InterpolationModes, downsample_cube

import tilewise as tw
from benchmarks.data import flyem
from benchmarks.harness import timed
from benchmarks.reducing import CUBE, FLAT, compare, require_agreement


def kernel(volume, factors, method):
    return downsample_cube(volume, list(factors), InterpolationModes[method.upper()])


def one_level(report, folder, name, method):
    volume = flyem(name).T
    category = "segmentation" if method == "mode" else "color"
    layer = wk.Dataset(folder / "start", voxel_size=(1, 1, 1)).add_layer(name, category, dtype=volume.dtype)
    layer.add_mag(1, chunk_shape=32, shard_shape=128).write(volume, allow_resize=True)

    def theirs(path):
        layer = wk.Dataset.open(path).get_layer(name)
        layer.downsample_mag(wk.Mag(1), wk.Mag(2), interpolation_mode=method, executor=pool)

    def ours(path):
        tw.pyramid(path / name, method=method, levels=2)

    times = {ours: [], theirs: []}
    with get_executor("multiprocessing", max_workers=2) as pool:
        for extend in (ours, theirs) * 3:
            path = shutil.copytree(folder / "start", folder / "copy")
            times[extend].append(timed(lambda extend=extend, path=path: extend(path))[0])
            require_agreement(volume, CUBE, method, np.asarray(tw.open(path, level=1)[0, :32, :32, :32]))
            shutil.rmtree(path)
    report.faster(f"adding mag 2 to a layer, {method}, {name}", "webknossos", *map(min, times.values()), 4)


def run(report):
    report.uses("webknossos")
    rich.reconfigure(quiet=True)
    for name in ("bodies", "supervoxels", "noise", "image"):
        volume, method = flyem(name).T, "median" if name == "image" else "mode"
        compare(report, name, volume, CUBE, method, {"webknossos": (kernel, 1 if method == "mode" else None)})
        compare(report, name, volume, FLAT, method, {"webknossos": (kernel, 2)})
    for name, method in (("bodies", "mode"), ("image", "median")):
        with tempfile.TemporaryDirectory() as folder:
            one_level(report, Path(folder), name, method)
