"""The series has 300 slices of 512², uncompressed or in lossless JPEG, and SimpleITK's time includes sorting them.
The free model returns 25 scores that it holds ready, for windows of 96³ that overlap by a quarter. Both sides get the
scan in memory at 1.5 mm, and MONAI runs once. The slide is Aperio's format with 12,000² pixels, of which a quarter are
tissue. OpenSlide reads the same patches and halves them with Pillow; finding the tissue is timed for neither side.
"""

import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

import numpy as np
import openslide
import SimpleITK
import torch
import xarray as xr
from monai.data import MetaTensor
from monai.inferers import sliding_window_inference
from monai.transforms import SpatialResample
from pydicom import uid

import tilewise as tw
from benchmarks.data import terrain
from benchmarks.harness import peak_of, race, timed
from tests.scans import series, slide
from tilewise.storage.formats.tiff.segments import Segments


def dicom(report, folder):
    plane = (terrain(512, 512).values % 4096).astype("u2")
    stored = np.stack([np.roll(plane, z, 0) for z in range(300)])
    for name, syntax in (("plain", None), ("compressed", uid.JPEGLosslessSV1)):
        path = str(series(folder / name, stored, syntax=syntax))

        def ours(path=path):
            return tw.open(path).values

        def theirs(path=path):
            reader = SimpleITK.ImageSeriesReader()
            reader.SetFileNames(reader.GetGDCMSeriesFileNames(path))
            return reader.Execute()

        np.testing.assert_array_equal(ours(), SimpleITK.GetArrayFromImage(theirs()))
        report.faster(f"300 {name} DICOM slices", "SimpleITK", *race(ours, theirs, rounds=3), 1.5)


def back_to_the_scan(report, folder):
    steps, shape = (1.25, 0.75, 0.75), (300, 512, 512)
    coords = {dim: np.arange(n) * step for dim, n, step in zip("zyx", shape, steps, strict=True)}
    scan = xr.DataArray(np.zeros(shape, "f4"), coords, list("zyx"))
    coarse = tw.resample(scan, spacing=1.5).load()
    waves = np.random.default_rng(0).uniform(0.02, 0.12, (25, 3))
    scores = np.sin(np.tensordot(waves, np.indices((96,) * 3), 1), dtype="f4")[None]
    windows = tw.windows(coarse, 96, overlap=24)

    def ours():
        how = {"blend": "mean", "finish": "argmax", "batch_size": 1, "memory": "1GB"}
        return tw.predict(lambda batch: scores, windows, like=scan, **how).values

    def affine(array):
        found = np.diag([*(float(array[dim][1] - array[dim][0]) for dim in "zyx"), 1])
        found[:3, 3] = [array[dim][0] for dim in "zyx"]
        return torch.from_numpy(found)

    def theirs():
        cells, ready = torch.from_numpy(coarse.values)[None, None], torch.from_numpy(scores)
        blended = sliding_window_inference(cells, (96,) * 3, 1, lambda batch: ready.clone(), 0.25)
        back = SpatialResample(dtype=torch.float32)(
            MetaTensor(blended[0], affine(coarse)), affine(scan), shape
        )
        return back.as_tensor().max(0).indices.numpy()

    case = "25 classes at 1.5 mm, back to 512 × 512 × 300 as labels"
    labels, peak = ours(), peak_of(ours)
    took, expected = timed(theirs)
    assert np.mean(labels != expected) < 1e-3, np.mean(labels != expected)
    report.faster(case, "MONAI", *race(ours, rounds=2), took, 5)
    report.figure(case, "a budget of 1 GB", peak / 1e9, "×", at_most=1.25)


def patches(report, folder):
    slide(path := folder / "slide.svs", (12_000, 12_000))
    view = tw.resample(path, spacing="0.5um", method="mean")
    windows, own = tw.windows(view, 224, where="tissue", min_fraction=0.5), threading.local()

    def ours():
        return [batch.data.copy() for batch in windows.batches(32)]

    def patch_at(origin):
        own.slide = getattr(own, "slide", None) or openslide.OpenSlide(path)
        return np.asarray(own.slide.read_region(2 * origin[::-1], 0, (448, 448)).convert("RGB").reduce(2))

    def theirs():
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(patch_at, windows.origins))

    decoded, decode = [], Segments._decoded
    with patch.object(Segments, "_decoded", lambda s, *a: decoded.append(a[2]) or decode(s, *a)):
        assert np.abs(np.concatenate(ours()).astype(int) - theirs()).mean() < 1
    corners = 2 * windows.origins[:, None] + np.array([(y, x) for y in (0, 224, 447) for x in (0, 224, 447)])
    needed = set((corners // 240 @ (50, 1)).ravel().tolist())
    case = f"{len(windows)} tissue patches of 224² at 0.5 µm"
    report.faster(case, "OpenSlide on two threads", *race(ours, theirs, rounds=5), 2)
    report.figure(case, "decoded tiles that lie under no patch", len(set(decoded) - needed), at_most=0)


def run(report):
    report.uses("SimpleITK", "pydicom", "monai", "openslide-python")
    for cases in (dicom, patches, back_to_the_scan):
        with tempfile.TemporaryDirectory() as folder:
            cases(report, Path(folder))
