"""The ground that equal windows cover, and the places where a box fits inside it."""

import math

import numpy as np

from tilewise.geometry.boxes import Box, box_shape
from tilewise.geometry.index import BoxIndex

_HANDY_PATCHES, _MOST_PATCHES = 2**18, 2**26
#: The first cells and the ends of some boxes, each `(n, k)`.
Boxes = tuple[np.ndarray, np.ndarray]


def fitting(lows: np.ndarray, highs: np.ndarray, size: np.ndarray) -> Boxes:
    """Disjoint boxes of all the origins at which `size` cells lie inside the union of these boxes."""
    if len(lows) < 2:
        return lows, highs - size + 1
    cuts = [np.unique(ends) for ends in np.concatenate([lows, highs]).T]
    if (patches := math.prod(map(len, cuts))) > _HANDY_PATCHES and (groups := _apart(lows, highs)):
        found = [fitting(lows[some], highs[some], size) for some in groups]
        return np.concatenate([low for low, _ in found]), np.concatenate([high for _, high in found])
    if patches > _MOST_PATCHES:
        raise ValueError(
            f"The borders of {len(lows):,} overlapping windows cut the ground into {patches:,} patches, and the most "
            f"is {_MOST_PATCHES:,}. Lay them on a grid, with where= instead of at=."
        )
    places = [
        np.array([np.searchsorted(c, e) for c, e in zip(cuts, ends.T, strict=True)]) for ends in (lows, highs)
    ]
    depth = np.zeros(list(map(len, cuts)), np.int32)
    for corner in np.ndindex(*[2] * len(cuts)):
        np.add.at(depth, tuple(places[side][axis] for axis, side in enumerate(corner)), (-1) ** sum(corner))
    for axis in range(depth.ndim):
        np.cumsum(depth, axis, out=depth)
    inside, starts = depth > 0, []
    for axis, (cut, n) in enumerate(zip(cuts, size.tolist(), strict=True)):
        # Between two of these origins, a box reaches the same patches.
        start = np.unique(np.concatenate([cut, cut - n + 1]).clip(cut[0], cut[-1] - n + 1))
        first, last = (np.searchsorted(cut, start[:-1] + reach, "right") - 1 for reach in (0, n - 1))
        bare = np.cumsum(~inside, axis, np.int32)
        inside = inside.take(first, axis) & (bare.take(last, axis) == bare.take(first, axis))
        starts.append(start)
    edges = np.diff(np.pad(inside, [(0, 0)] * (inside.ndim - 1) + [(1, 1)]))
    begin, end = np.argwhere(edges).reshape(-1, 2, inside.ndim).transpose(1, 2, 0)
    end[:-1] += 1
    low, high = (
        np.column_stack([s[at] for s, at in zip(starts, ends, strict=True)]) for ends in (begin, end)
    )
    return low, high


def _apart(lows: np.ndarray, highs: np.ndarray) -> list[np.ndarray]:
    """The boxes in groups that a gap along one axis keeps apart; nothing if there is no such gap."""
    for low, high in zip(lows.T, highs.T, strict=True):
        order = np.argsort(low, kind="stable")
        if (gaps := np.flatnonzero(low[order][1:] > np.maximum.accumulate(high[order])[:-1])).size:
            return np.split(order, gaps + 1)
    return []


def painted(box: Box, lows: np.ndarray, highs: np.ndarray) -> np.ndarray:
    """True on the cells of `box` that lie in any of these boxes."""
    cells, corner = np.zeros(box_shape(box), bool), [span.start for span in box]
    for low, high in zip(*(np.maximum(ends - corner, 0).tolist() for ends in (lows, highs)), strict=True):
        cells[tuple(map(slice, low, high))] = True
    return cells


class Owners:
    """Gives each cell to the first of the windows whose cores cover it. The first column is the scene's number."""

    def __init__(self, numbers: np.ndarray, lows: np.ndarray, highs: np.ndarray) -> None:
        """`numbers` has each box's window: first all in order, and then those that cover a second box."""
        self._numbers, self._lows, self._highs, self._index = numbers, lows, highs, BoxIndex(lows, highs)

    def owned(self, number: int, box: Box) -> np.ndarray:
        """For the cells of `box`, whether that window owns them."""
        low, high = self._lows[number], self._highs[number]
        earlier = self._index.touching(low, high)
        earlier = earlier[self._numbers[earlier] < number]
        own = painted(box, low[None, 1:], high[None, 1:])
        return own & ~painted(box, self._lows[earlier, 1:], self._highs[earlier, 1:]) if len(earlier) else own
