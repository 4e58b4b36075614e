"""Shuffling windows in an order that storage can serve: a few cells of blocks at a time."""

import math
from dataclasses import dataclass, replace

import numpy as np

from tilewise.geometry.boxes import ceil_div
from tilewise.geometry.shuffle import BlockShuffle, grouped_shuffle
from tilewise.jobs.batches.passes import Order
from tilewise.jobs.windows.reading import decodes
from tilewise.jobs.windows.reading.footprint import Footprint

# Larger cells waste fewer reads on windows that straddle their borders, but fewer of them mix.
_USUAL_CELLS, _FEWEST_CELLS = 16, 3


@dataclass(frozen=True)
class Mixing:
    """The windows that start in a `cell` are read together, from as many random cells as `cache` holds."""

    footprint: Footprint
    cache: int
    cell: tuple[int, ...]

    @classmethod
    def of(cls, footprint: Footprint, cache: int) -> "Mixing":
        mixing = cls(footprint, cache, tuple(footprint.sides()))
        while (larger := mixing.larger()) and larger.fitting >= _USUAL_CELLS:
            mixing = larger
        return mixing

    def within(self, most: float, n: int) -> "Mixing | None":
        """With the smallest larger cells that decode a chunk at most `most` times, if enough of them still mix."""
        mixing = self
        while (larger := mixing.larger()) and larger.fitting >= _FEWEST_CELLS:
            if decodes.worst((mixing := larger).decodes(n)) <= most:
                return mixing
        return None

    def __str__(self) -> str:
        return f"{max(self.fitting, 1)} cells of {self.cell} at a time"

    @property
    def _spills(self) -> list[int]:
        """The cells that a window reaches beyond its cell's blocks, on both sides together."""
        placement, spills = self.footprint.placement, []
        axes = zip(self.footprint.sides(), placement.spans, placement.halo, placement.grid.axes, strict=True)
        for side, span, halo, axis in axes:
            step = math.gcd(axis.stride, side) if placement.scattered is None else 1
            spills.append(side * (ceil_div(halo, side) + ceil_div(max(span - halo - step, 0), side)))
        return spills

    @property
    def fitting(self) -> int:
        """How many cells mix. A third of the cache is left for the next group, which arrives before this one ends."""
        extents = [side + spill for side, spill in zip(self.cell, self._spills, strict=True)]
        return self.cache * 2 // 3 // self.footprint.all_held(extents, [True] * len(extents))

    def larger(self) -> "Mixing | None":
        """With cells twice as long on the axis where most is wasted; None if little is."""
        cell, spills, axes = list(self.cell), self._spills, self.footprint.placement.grid.axes
        if not (
            wasteful := [a for a, spill in enumerate(spills) if cell[a] < min(8 * spill, axes[a].length)]
        ):
            return None
        cell[max(wasteful, key=lambda a: spills[a] / cell[a])] *= 2
        return replace(self, cell=tuple(cell))

    def _edges(self) -> list[np.ndarray]:
        axes = zip(self.footprint.placement.grid.axes, self.cell, strict=True)
        return [np.unique(axis.before(np.arange(0, axis.length + side, side))) for axis, side in axes]

    def order(self, key: int) -> Order:
        placement, per_group = self.footprint.placement, max(self.fitting, 1)
        if placement.full:
            return BlockShuffle(self._edges(), per_group, key)
        at = np.maximum(placement.origins(np.arange(len(placement))), 0) // self.cell
        return grouped_shuffle(np.ravel_multi_index(at.T, at.max(axis=0) + 1), per_group, key).__getitem__

    def decodes(self, n: int) -> decodes.Decodes:
        placement = self.footprint.placement
        if not placement.full:
            return decodes.simulated(
                self.footprint, self.cache, n, [self.order(0)(np.arange(len(placement)))]
            )
        if not self.fitting:  # Not even one cell stays in the cache.
            return decodes.in_groups(self.footprint, [None] * len(self.cell))
        return decodes.in_groups(self.footprint, [(edges[:-1], edges[1:]) for edges in self._edges()])
