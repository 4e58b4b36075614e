"""Which old cells along one axis a new cell is made from, and with what weights."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

METHODS = ("nearest", "linear", "cubic", "mean", "mode")
#: These take all the old cells under a new one. The others look around its centre.
BY_AREA = ("mean", "mode")


@dataclass(frozen=True, eq=False)
class Taps:
    """`cells` and `weights` are `(new cells, taps)`. Taps of weight 0 come last, and repeat a cell that is used."""

    cells: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(cls, cells: np.ndarray, weights: np.ndarray) -> "Taps":
        order = np.argsort(weights == 0, axis=1, kind="stable")
        order = order[:, : max(np.count_nonzero(weights, axis=1).max(initial=0), 1)]
        cells, weights = np.take_along_axis(cells, order, 1), np.take_along_axis(weights, order, 1)
        return cls(np.where(weights == 0, cells[:, :1], cells), weights)

    @classmethod
    def same(cls, n: int) -> "Taps":
        return cls(np.arange(n)[:, None], np.ones((n, 1)))

    def part(self, span: slice, first: int) -> "Taps":
        """For some new cells, with the old ones counted from `first`."""
        return Taps(self.cells[span] - first, self.weights[span])


@dataclass(frozen=True, eq=False)
class Stretch:
    """Where new cells lie along `length` old ones, of which cell `i` reaches from `i` to `i + 1`.

    Attributes:
        ends: `(new cells, 2)`, the lower first.
        widths: Of the old cells, if they differ.
        period: If the axis closes on itself, after how many old cells. Places and taps may then lie beyond its ends.
        latitudes: Of the old cells' edges, if their areas shrink towards the poles.
        covered: Whether to count every new cell as inside, although the last one's centre may not be.
    """

    length: int
    centres: np.ndarray
    ends: np.ndarray
    widths: np.ndarray | None = None
    period: int = 0
    latitudes: np.ndarray | None = None
    covered: bool = False

    @classmethod
    def even(cls, length: int, count: int, corner: float, step: float, covered: bool = False) -> "Stretch":
        edges = corner + step * np.arange(count + 1)
        ends = np.sort(np.column_stack([edges[:-1], edges[1:]]), axis=1)
        return cls(length, snapped(corner + step * (np.arange(count) + 0.5)), snapped(ends), covered=covered)

    @cached_property
    def step(self) -> float:
        """Old cells for each new one, on average."""
        return max(float(np.diff(self.ends).mean()), 1e-9) if len(self.ends) else 1.0

    @cached_property
    def is_shift(self) -> bool:
        """Whether each new cell is an old one, or outside."""
        return bool((self.ends == self.centres[:, None] + [-0.5, 0.5]).all() and not (self.ends % 1).any())

    @cached_property
    def is_identity(self) -> bool:
        return self.is_shift and np.array_equal(self.centres, np.arange(self.length) + 0.5)

    @cached_property
    def block(self) -> int | None:
        """If the new cells are blocks of equal old ones, in their order, how many each has. The last may be short."""
        plain = self.widths is None and self.latitudes is None and not self.period and len(self.ends)
        if not plain or self.ends[0, 0] < 0 or self.ends[-1, 0] >= self.length or (self.ends % 1).any():
            return None
        edges = self.ends[0, 0] + self.step * np.arange(len(self.ends) + 1)
        return int(self.step) if np.array_equal(self.ends, np.column_stack([edges[:-1], edges[1:]])) else None

    def inside(self, method: str) -> np.ndarray:
        """For each new cell, whether the source has its ground."""
        if self.covered or self.period:
            return np.ones(len(self.centres), bool)
        if method in BY_AREA:
            return (self.ends[:, 1] > 0) & (self.ends[:, 0] < self.length)
        return (self.centres >= 0) & (self.centres < self.length)

    def taps(self, method: str) -> Taps:
        """Past an edge, interpolation repeats the last cell."""
        if method in BY_AREA and not self.is_shift:
            cells, weights = self._by_area(method)
        elif method == "nearest" or self.is_shift:
            cells, weights = np.floor(self.centres)[:, None], np.ones((len(self.centres), 1))
        else:
            cells = np.floor(self.centres - 0.5)[:, None] + ([0, 1] if method == "linear" else [-1, 0, 1, 2])
            away = np.abs(cells + 0.5 - self.centres[:, None])
            weights = 1 - away if method == "linear" else _cubic(away)
        cells = cells if self.period else cells.clip(0, self.length - 1)
        return Taps.of(cells.astype(np.int64), weights)

    def _by_area(self, method: str) -> tuple[np.ndarray, np.ndarray]:
        low, high = np.hsplit(self.ends if self.period else self.ends.clip(0, self.length), 2)
        cells = np.floor(low) + np.arange(max(int((np.ceil(high) - np.floor(low)).max(initial=1)), 1))
        starts, stops = np.clip(cells, low, high), np.clip(cells + 1, low, high)
        weights = stops - starts
        if self.widths is not None:
            weights = weights * self.widths[cells.astype(np.int64) % (self.period or self.length)]
        weights = _as_shares(weights)
        if self.latitudes is None:
            return cells, weights
        ends = np.radians(
            np.interp([starts, stops], np.arange(self.length + 1), self.latitudes).clip(-90, 90)
        )
        areas = _as_shares(np.abs(np.sin(ends[1]) - np.sin(ends[0])))
        # Where the areas are all but equal, a tie between classes stays a tie, and does not go to the equator's side.
        slack = 0.005 if method == "mode" else 0
        same = (np.abs(areas - weights) <= slack * weights).all(axis=1) | ~areas.any(axis=1)
        return cells, np.where(same[:, None], weights, areas)


def _as_shares(weights: np.ndarray) -> np.ndarray:
    totals = weights.sum(axis=1, keepdims=True)
    return np.divide(weights, totals, out=np.zeros_like(weights), where=totals > 0)


def _cubic(away: np.ndarray) -> np.ndarray:
    """Keys's cubic convolution with a = -0.5, as GDAL has it."""
    near, far = (1.5 * away - 2.5) * away**2 + 1, ((2.5 - 0.5 * away) * away - 4) * away + 2
    return np.where(away <= 1, near, far)


def snapped(places: np.ndarray, within: float = 1e-6) -> np.ndarray:
    """Places that miss a cell's border or centre only by rounding are put on it."""
    halves = np.round(places * 2) / 2
    return np.where(np.abs(places - halves) < within, halves, places)
