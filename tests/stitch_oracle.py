"""Stitching done the slow, plain way, and random cases to try it on."""

from itertools import product

import numpy as np
from hypothesis import strategies as st

BLENDS = ["mean", "hann", "gaussian", "max", "nearest"]


def origins(length, size, stride, edge):
    found = list(range(0, length - size + 1, stride))
    if edge == "shift" and found[-1] + size < length:
        found.append(length - size)
    while edge == "pad" and (not found or (found[-1] + size < length and found[-1] + stride < length)):
        found.append(found[-1] + stride if found else 0)
    return found


def taper(blend, n):
    centres = np.arange(n) + 0.5
    if blend == "hann":
        return np.sin(np.pi * centres / n) ** 2
    return np.exp(-0.5 * ((centres - n / 2) / (n / 8)) ** 2) if blend == "gaussian" else np.ones(n)


def stitch(shape, starts, tiles, blend, fill=np.nan):
    """`tiles[i]`, with any channels first, starts at `starts[i]` on the last axes. Cell by cell, in float64."""
    size = tiles.shape[-len(shape) :]
    result = np.full((*tiles.shape[1 : -len(shape)], *shape), fill, float)
    tapers = [taper(blend, n) for n in size]
    for cell in product(*map(range, shape)):
        inside = np.array(cell) - np.reshape(starts, (-1, len(shape)))
        covering = np.flatnonzero(((inside >= 0) & (inside < size)).all(axis=1))
        if not len(covering):
            continue
        values = np.array([tiles[(i, ..., *inside[i])] for i in covering], float)
        if blend == "max":
            result[(..., *cell)] = values.max(axis=0)
        elif blend == "nearest":
            distances = ((inside[covering] + 0.5 - np.array(size) / 2) ** 2).sum(axis=1)
            result[(..., *cell)] = values[distances.argmin()]
        else:
            weights = [np.prod([t[i] for t, i in zip(tapers, inside[w], strict=True)]) for w in covering]
            result[(..., *cell)] = np.average(values, axis=0, weights=weights)
    return result


@st.composite
def grids(draw, gaps=False, edges=("shift", "drop", "pad")):
    """A shape, and keywords for `tw.windows` over all of its axes."""
    ndim, edge = draw(st.integers(1, 3)), draw(st.sampled_from(edges))
    shape = tuple(draw(st.integers(1, (23, 13, 7)[ndim - 1])) for _ in range(ndim))
    size = tuple(draw(st.integers(1, n + 2 * (edge == "pad"))) for n in shape)
    stride = tuple(draw(st.integers(1, n + 2 * gaps)) for n in size)
    return shape, {"size": size, "stride": stride, "edge": edge}


def all_origins(shape, size, stride, edge):
    return np.array(list(product(*(origins(*axis, edge) for axis in zip(shape, size, stride, strict=True)))))
