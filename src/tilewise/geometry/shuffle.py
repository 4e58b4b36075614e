"""Shuffles that keep to a few storage blocks at a time, for data larger than memory.

Items lie in cells (a cell is what one read brings in). Cells come in random order, `per_group` at a time,
and the items of a group are mixed.
"""

import math
from collections.abc import Sequence

import numpy as np

from tilewise.geometry.permutation import Permutation, derive_key

_SLAB = 2**18


class BlockShuffle:
    """For items on a grid, numbered in C order. `edges[axis]` runs from 0 to the count, cutting it into cells."""

    def __init__(self, edges: Sequence[np.ndarray], per_group: int, key: int) -> None:
        self._edges = [np.unique(e) for e in edges]
        self._cells = tuple(len(e) - 1 for e in self._edges)
        self._count = math.prod(self._cells)
        self._key = key
        self._order = Permutation(self._count, key)
        # Groups of even size: a last group of one cell would hardly be shuffled.
        groups = -(-self._count // per_group)
        self._bounds = np.arange(groups + 1) * (self._count // groups)
        self._bounds += np.minimum(np.arange(groups + 1), self._count % groups)
        sizes = []
        step = max(1, _SLAB // per_group)
        for first in range(0, groups, step):
            bounds = self._bounds[first : first + step + 1]
            _, shapes = self._boxes(bounds[0], bounds[-1])
            sizes.append(np.add.reduceat(shapes.prod(axis=0), bounds[:-1] - bounds[0]))
        self._starts = np.concatenate([[0], *sizes]).cumsum()
        self._current: tuple[int, Permutation] | None = None

    def _boxes(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """The corners and shapes, `(k, cells)` each, of the cells drawn at `start:stop`."""
        at = np.unravel_index(self._order(np.arange(start, stop)), self._cells)
        corners = np.array([e[i] for e, i in zip(self._edges, at, strict=True)])
        return corners, np.array([e[i + 1] for e, i in zip(self._edges, at, strict=True)]) - corners

    def __call__(self, positions: np.ndarray) -> np.ndarray:
        groups = np.searchsorted(self._starts, positions, side="right") - 1
        items = np.empty(len(positions), np.int64)
        for group in np.unique(groups):
            chosen = groups == group
            items[chosen] = self._items(int(group), positions[chosen] - self._starts[group])
        return items

    def _items(self, group: int, positions: np.ndarray) -> np.ndarray:
        corners, shapes = self._boxes(self._bounds[group], self._bounds[group + 1])
        starts = np.concatenate([[0], shapes.prod(axis=0)]).cumsum()
        current = self._current
        if current is None or current[0] != group:
            current = self._current = group, Permutation(int(starts[-1]), derive_key(self._key, group))
        drawn = current[1](positions)
        cell = np.searchsorted(starts, drawn, side="right") - 1
        rest, items, weight = drawn - starts[cell], np.zeros_like(drawn), 1
        for axis in reversed(range(len(self._edges))):
            rest, at = np.divmod(rest, shapes[axis, cell])
            items += (corners[axis, cell] + at) * weight
            weight *= int(self._edges[axis][-1])
        return items


def grouped_shuffle(cells: np.ndarray, per_group: int, key: int) -> np.ndarray:
    """The same kind of order for scattered items, given each item's cell."""
    used, cell = np.unique(cells, return_inverse=True)
    groups = -(-len(used) // per_group)
    group = Permutation(len(used), key)(np.arange(len(used))) % groups
    mixed = Permutation(len(cells), derive_key(key, 0))(np.arange(len(cells)))
    return mixed[np.argsort(group[cell[mixed]], kind="stable")]
