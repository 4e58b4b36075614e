"""Reading batches of windows within a budget, and shuffling them in an order that storage can serve."""

import math
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tilewise.engine.inputs import Input
from tilewise.geometry.boxes import ceil_div
from tilewise.geometry.permutation import Permutation
from tilewise.geometry.shuffle import BlockShuffle, grouped_shuffle
from tilewise.jobs.batches.batch import Batch, index_array
from tilewise.jobs.batches.passes import Order
from tilewise.jobs.windows.cutter import Cutter
from tilewise.jobs.windows.placement import Placement
from tilewise.runtime.budget import require_fits, settle_budget
from tilewise.runtime.prefetch import Pending, read_ahead
from tilewise.storage.sources.cache import BlockCache, block_shape

# Larger cells waste fewer reads on windows that straddle their borders, but fewer of them mix.
_FEWEST_CELLS = 16


class Footprint:
    """What reading windows costs, in bytes."""

    def __init__(self, data: Input, placement: Placement) -> None:
        self.placement, self.variables, self.several = placement, data.variables, data.several
        self.columns, self.blocks, self.window = {}, {}, 0
        for name, variable in data.variables.items():
            source = variable.source
            columns = [placement.dims.index(d) if d in placement.dims else -1 for d in variable.dims]
            self.columns[name] = columns
            spans = [n if c < 0 else placement.spans[c] for c, n in zip(columns, source.shape, strict=True)]
            self.window += math.prod(spans) * source.dtype.itemsize
            if source.array is None:
                self.blocks[name] = block_shape(source, [axis for axis, c in enumerate(columns) if c < 0])

    @property
    def everything(self) -> int:
        return self.all_held([axis.length for axis in self.placement.grid.axes])

    def block(self, name: Hashable) -> int:
        return math.prod(self.blocks[name]) * self.variables[name].source.dtype.itemsize

    @property
    def least(self) -> int:
        """For reading one block at a time."""
        return sum((1 + self.variables[name].source.overhead) * self.block(name) for name in self.blocks)

    def sides(self) -> list[int]:
        """The longest block along each windowed dimension."""
        sides = [1] * len(self.placement.dims)
        for name, block in self.blocks.items():
            for column, side in zip(self.columns[name], block, strict=True):
                if column >= 0:
                    sides[column] = max(sides[column], side)
        return sides

    def held(self, name: Hashable, extents: Sequence[int], aligned: Sequence[bool] | None = None) -> int:
        """The most that the blocks under a box of these extents come to."""
        counts = []
        shape = self.variables[name].source.shape
        for column, side, n in zip(self.columns[name], self.blocks[name], shape, strict=True):
            extra = 0 if column < 0 or (aligned and aligned[column]) else side - 1
            reach = n if column < 0 else extents[column] + extra
            counts.append(ceil_div(min(n, reach), side))
        return math.prod(counts) * self.block(name)

    def all_held(self, extents: Sequence[int], aligned: Sequence[bool] | None = None) -> int:
        return sum(self.held(name, extents, aligned) for name in self.blocks)


class WindowReader:
    """Reads through `cache`, and keeps `ahead` bytes of reads under way for batches still to come."""

    def __init__(self, footprint: Footprint, cache: BlockCache, ahead: int) -> None:
        self.footprint, self.cache, self.ahead = footprint, cache, ahead if footprint.blocks else 0
        placement = self._placement = footprint.placement
        self._cutters, pads = {}, placement.used_pad
        for name, variable in footprint.variables.items():
            own = footprint.held(name, placement.spans) if name in footprint.blocks else 0
            share = own / max(footprint.all_held(placement.spans), 1)
            columns = footprint.columns[name]
            self._cutters[name] = Cutter(variable.source, columns, placement.spans, pads, cache, share)
        self._halo = np.array(placement.halo) if any(placement.halo) else None

    @classmethod
    def within(cls, footprint: Footprint, n: int, memory: int | None) -> "WindowReader":
        """For batches of `n` windows."""
        batch = n * footprint.window
        require_fits(batch, f"A batch of {n} windows", "Use a smaller batch_size.")
        budget = settle_budget(memory, batch + footprint.least)
        ahead, decoding = read_ahead(budget - batch)
        lazy = [footprint.variables[name].source for name in footprint.blocks]
        if sum(math.prod(source.shape) * source.dtype.itemsize for source in lazy) <= budget:
            return cls(footprint, BlockCache(footprint.everything), ahead)
        return cls(footprint, BlockCache(budget - batch - decoding), ahead)

    def start(self, index: np.ndarray | range) -> Pending[Any]:
        placement, cutters = self._placement, self._cutters.values()
        small = placement.full and all(c.suits_stencil(placement.grid, len(index)) for c in cutters)
        if small and isinstance(index, range):
            parts = [Pending(partial(c.cut_run, placement.grid, index.start, len(index))) for c in cutters]
        else:
            starts = placement.origins(index_array(index))
            starts = starts if self._halo is None else starts - self._halo
            parts = [cutter.start(starts) for cutter in cutters]
        return Pending(partial(self._finish, parts, index), sum(part.cost for part in parts))

    def _finish(self, parts: list[Pending[Any]], index: np.ndarray | range) -> Batch:
        return Batch(self._as_data([part.finish() for part in parts]), index, self._placement)

    def _as_data(self, arrays: list[np.ndarray]) -> Any:
        return dict(zip(self._cutters, arrays, strict=True)) if self.footprint.several else arrays[0]

    def zeros(self) -> Any:
        """The data of a batch of one window of zeros."""
        return self._as_data([np.zeros((1, *c.shape), c.dtype) for c in self._cutters.values()])

    def shuffle(self, key: int) -> Order:
        placement = self._placement
        if self.footprint.everything <= self.cache.memory:
            return Permutation(len(placement), key)
        cell, per_group = self._cells()
        if placement.full:
            axes = zip(placement.grid.axes, cell, strict=True)
            edges = [axis.before(np.arange(0, axis.length + side, side)) for axis, side in axes]
            return BlockShuffle(edges, per_group, key)
        at = np.maximum(placement.origins(np.arange(len(placement))), 0) // cell
        return grouped_shuffle(np.ravel_multi_index(at.T, at.max(axis=0) + 1), per_group, key).__getitem__

    def _cells(self) -> tuple[list[int], int]:
        """The shape of a cell of the shuffle, and how many cells mix at a time."""
        placement, footprint = self._placement, self.footprint
        sides = footprint.sides()
        # Cells that a window reaches beyond its cell's blocks, on both sides together.
        axes, spills = placement.grid.axes, []
        for side, span, halo, axis in zip(sides, placement.spans, placement.halo, axes, strict=True):
            step = math.gcd(axis.stride, side) if placement.scattered is None else 1
            spills.append(side * (ceil_div(halo, side) + ceil_div(max(span - halo - step, 0), side)))

        def fitting(cell: list[int]) -> int:
            # A third of the cache is left for the next group, which starts arriving before this one ends.
            extents = [side + spill for side, spill in zip(cell, spills, strict=True)]
            return self.cache.memory * 2 // 3 // footprint.all_held(extents, [True] * len(cell))

        cell = list(sides)
        while wasteful := [a for a, spill in enumerate(spills) if cell[a] < min(8 * spill, axes[a].length)]:
            worst = max(wasteful, key=lambda a: spills[a] / cell[a])
            larger = [*cell[:worst], 2 * cell[worst], *cell[worst + 1 :]]
            if fitting(larger) < _FEWEST_CELLS:
                break
            cell = larger
        return cell, max(1, fitting(cell))
