"""Timing a downsampling kernel beside its peers, on one thread each."""

from functools import partial

import numpy as np

import tilewise as tw
from benchmarks.harness import race, timed

CUBE, FLAT = (2, 2, 2), (2, 2, 1)


def ours(volume, factors, method):
    return tw.downsample(volume, factors, method=method, workers=1)


def read(volume):
    """One pass over the bytes, at the speed of memory."""
    return volume.ravel("K").view("uint64").max()


def require_agreement(volume, factors, method, theirs):
    """Peers break ties and round in their own ways, so on a corner each value must be as good as ours."""
    corner = volume[:64, :64, :64]
    split = corner.reshape([k for f in factors for k in (64 // f, f)]).transpose(0, 2, 4, 1, 3, 5)
    blocks = split.reshape(*split.shape[:3], -1)
    mine, theirs = ours(corner, factors, method), theirs[tuple(map(slice, blocks.shape[:3]))]
    if method == "mode":
        np.testing.assert_array_equal(*((blocks == found[..., None]).sum(-1) for found in (mine, theirs)))
    else:
        middle = np.sort(blocks)[..., blocks.shape[-1] // 2 - 1 :][..., :2]
        slack = 1 if method == "mean" else np.diff(middle)[..., 0]
        assert (np.abs(mine.astype(int) - theirs) <= slack).all()


def compare(report, name, volume, factors, method, peers, read_at_most=None):
    """`peers` gives each peer's function and our target against it."""
    case = f"{method} {'×'.join(map(str, factors))}, {name}, {volume.dtype}"
    mine, floor = race(partial(ours, volume, factors, method), partial(read, volume))
    for peer, (reduce, target) in peers.items():
        took, theirs = timed(call := partial(reduce, volume, factors, method))
        require_agreement(volume, factors, method, theirs)
        report.faster(case, peer, mine, min(took, *race(call, rounds=1 if took > 1 else 4)), target)
    if read_at_most:
        report.within(case, "one read", mine, floor, read_at_most)
