"""Finding the few boxes, of many, that a box touches."""

import numpy as np

_FANOUT = 32


class BoxIndex:
    """A packed R-tree. `lows` and `highs` are `(n, k)`; boxes that only share a border do not touch."""

    def __init__(self, lows: np.ndarray, highs: np.ndarray) -> None:
        self._order = _along_a_curve((lows + highs) / 2)
        self._levels = [(lows[self._order], highs[self._order])]
        while len(self._levels[-1][0]) > _FANOUT**2:
            lows, highs = self._levels[-1]
            firsts = np.arange(0, len(lows), _FANOUT)
            self._levels.append((np.minimum.reduceat(lows, firsts), np.maximum.reduceat(highs, firsts)))

    def touching(self, low: np.ndarray | list[int], high: np.ndarray | list[int]) -> np.ndarray:
        """Their numbers, in rising order."""
        found = None
        for lows, highs in reversed(self._levels):
            if found is None:
                found = np.arange(len(lows))
            else:
                found = (found[:, None] * _FANOUT + np.arange(_FANOUT)).ravel()
                found = found[found < len(lows)]
            found = found[((lows[found] < high) & (highs[found] > low)).all(axis=1)]
        return np.sort(self._order[found])


def _along_a_curve(points: np.ndarray) -> np.ndarray:
    """The points in Morton's order, which keeps neighbours together."""
    if len(points) <= _FANOUT**2:
        return np.arange(len(points))
    bits = min(16, 62 // points.shape[1])
    ranks = points.argsort(axis=0).argsort(axis=0) * 2**bits // len(points)
    code = np.zeros(len(points), np.int64)
    for bit in reversed(range(bits)):
        for column in ranks.T:
            code = code * 2 + (column >> bit & 1)
    return np.argsort(code)
