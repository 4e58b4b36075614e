"""Stitching in memory, beside MONAI's sliding window. Each time includes `tw.windows`.

MONAI's scores go through NumPy's argmax or torch's, whichever is quicker. In 2-D it takes batches of 4 and of 32.
"""

import time
import tracemalloc
from collections import deque
from functools import partial

import numpy as np
import torch
from monai.inferers import sliding_window_inference

import tilewise as tw
from benchmarks.data import raster
from benchmarks.harness import first_call, peak_of, race, timed


def ours(image, model, overlap):
    return tw.predict(model, tw.windows(image, (256, 256), overlap=overlap), blend="gaussian")


def monai(image, model, overlap, batch=32):
    with torch.inference_mode():
        tensor = torch.from_numpy(image)[None]
        return sliding_window_inference(tensor, (256, 256), batch, model, overlap / 256, "gaussian")[
            0
        ].numpy()


def identity(batch):
    return batch


class Timed(torch.nn.Sequential):
    spent = 0.0

    def forward(self, batch):
        start = time.perf_counter()
        output = super().forward(batch)
        self.spent += time.perf_counter() - start
        return output


def many_classes(report):
    """The model hands back the same scores for every batch."""
    volume, scores = np.zeros((1, 192, 256, 256), "f4"), torch.rand(4, 14, 96, 96, 96)

    def mine(blend="gaussian"):
        w = tw.windows(volume, (96,) * 3, overlap=48)
        return tw.predict(lambda b: scores[: len(b)].numpy(), w, batch_size=4, blend=blend, finish="argmax")

    @torch.inference_mode()
    def theirs(mode="gaussian", argmax=np.argmax):
        tensor = torch.from_numpy(volume)[None]
        blended = sliding_window_inference(tensor, (96,) * 3, 4, lambda b: own[: len(b)], 0.5, mode)
        return argmax(blended[0].numpy(), 0)

    def by_torch():
        return theirs(argmax=lambda blended, axis: torch.from_numpy(blended).argmax(axis))

    # MONAI weights its scores in place. Those of zero stay zero, where others would sink to slow, subnormal numbers.
    own = scores.clone()

    # MONAI's Gaussian has a floor, so only the plain means agree.
    assert (mine("mean") == theirs("constant")).mean() > 0.9999
    case = "192 × 256 × 256, 96³ windows, overlap 48, 14 classes, gaussian, argmax"
    own.zero_()
    times = race(mine, theirs, by_torch, rounds=3)
    report.faster(case, "MONAI", times[0], min(times[1:]), 3.3)
    peak = peak_of(mine)
    for library, peer in {"NumPy": theirs, "torch": by_torch}.items():
        its = peak_of(peer)
        measure, detail = (
            f"the memory of MONAI with {library}'s argmax",
            f"{peak / 1e6:,.0f} MB against {its / 1e6:,.0f} MB",
        )
        report.figure("the same", measure, peak / its, "×", at_most=0.25, detail=detail)


def run(report):
    report.uses("monai", "torch")
    image = raster(4096, 4096).values[None]
    conv = partial(torch.nn.Conv2d, kernel_size=3, padding=1)
    net = Timed(conv(1, 8), torch.nn.ReLU(), conv(8, 8), torch.nn.ReLU(), conv(8, 1))
    many_classes(report)
    for overlap, target in {64: 3.2, 128: 5}.items():
        case = f"4096², 256² windows, overlap {overlap}, gaussian"
        both = [partial(stitch, image, identity, overlap) for stitch in (ours, monai)]
        for stitch in both:
            np.testing.assert_allclose(stitch(), image, rtol=1e-5)
        batches = tw.windows(image, (256, 256), overlap=overlap).batches(32)
        mine, *peers, cut = race(*both, partial(both[1], 4), partial(deque, batches, 0), rounds=15)
        report.faster(f"{case}, identity", "MONAI", mine, min(peers), target)
        report.within("the same", "only cutting the windows", mine, cut)
        net.spent = 0
        took, _ = timed(partial(ours, image, net, overlap))
        report.figure(
            "the same, a 3-layer CNN", "of the time in the model", 100 * net.spent / took, "%", at_least=95
        )

    tracemalloc.start()
    result = ours(image, identity, 128)
    extra = (tracemalloc.get_traced_memory()[1] - result.nbytes) / (32 * 256 * 256 * 4)
    tracemalloc.stop()
    report.figure("the same, identity", "allocated beside the result", extra, " batches")
    larger = np.tile(image, (1, 5, 2))
    times = race(partial(ours, larger, identity, 64), partial(ours, image, identity, 64), rounds=5)
    report.within("ten times the cells", "4096²", *times, 12)
    setup = "w, predict = tw.windows(np.ones((512, 512), 'f4'), 64, overlap=8), tw.predict"
    first_call(report, "prediction", setup, "predict(abs, w)", 3)
    first_call(report, "prediction of 4096²", setup.replace("512", "4096"), "predict(abs, w)", 3)
