"""Reading batches of windows within a budget, and shuffling them in an order that storage can serve."""

import copy
import math
from collections.abc import Hashable, Sequence
from functools import partial

import numpy as np

from tilewise.engine.inputs import Input
from tilewise.geometry.boxes import ceil_div
from tilewise.geometry.permutation import Permutation
from tilewise.geometry.shuffle import BlockShuffle, grouped_shuffle
from tilewise.jobs.batches.batch import Batch, index_array
from tilewise.jobs.batches.passes import Order
from tilewise.jobs.windows.cutter import Cutter, Started
from tilewise.jobs.windows.placement import Placement
from tilewise.runtime.budget import require_fits, settle_budget
from tilewise.storage.sources.cache import block_shape

_MOST_AHEAD = 2**25
# Larger cells waste fewer reads on windows that straddle their borders, but fewer of them mix.
_FEWEST_CELLS = 16


class Footprint:
    """What reading windows costs, in bytes."""

    def __init__(self, data: Input, placement: Placement) -> None:
        self._placement, self.variables = placement, data.variables
        self.columns, self.blocks, self.window = {}, {}, 0
        for name, variable in data.variables.items():
            source = variable.source
            columns = self.columns[name] = [
                placement.dims.index(d) if d in placement.dims else -1 for d in variable.dims
            ]
            spans = [n if c < 0 else placement.spans[c] for c, n in zip(columns, source.shape, strict=True)]
            self.window += math.prod(spans) * source.dtype.itemsize
            if source.array is None:
                self.blocks[name] = block_shape(source, [axis for axis, c in enumerate(columns) if c < 0])

    def block(self, name: Hashable) -> int:
        return math.prod(self.blocks[name]) * self.variables[name].source.dtype.itemsize

    @property
    def least(self) -> int:
        """For reading one block at a time."""
        return sum((1 + self.variables[name].source.overhead) * self.block(name) for name in self.blocks)

    def sides(self) -> list[int]:
        """The longest block along each windowed dimension."""
        sides = [1] * len(self._placement.dims)
        for name, block in self.blocks.items():
            for column, side in zip(self.columns[name], block, strict=True):
                if column >= 0:
                    sides[column] = max(sides[column], side)
        return sides

    def held(self, name: Hashable, extents: Sequence[int], aligned: Sequence[bool] | None = None) -> int:
        """The most that the blocks under a box of these extents come to."""
        counts = []
        for column, side, n in zip(
            self.columns[name], self.blocks[name], self.variables[name].source.shape, strict=True
        ):
            extra = 0 if column < 0 or (aligned and aligned[column]) else side - 1
            counts.append(
                min(ceil_div(n, side), ceil_div((n if column < 0 else extents[column]) + extra, side))
            )
        return math.prod(counts) * self.block(name)

    def all_held(self, extents: Sequence[int], aligned: Sequence[bool] | None = None) -> int:
        return sum(self.held(name, extents, aligned) for name in self.blocks)


class WindowReader:
    """`cache` bytes of decoded blocks, of which `ahead` may be for batches still to come."""

    def __init__(
        self, data: Input, placement: Placement, cache: int, ahead: int, pads: Sequence[object] | None
    ) -> None:
        self._placement, self._several = placement, data.several
        self._footprint = Footprint(data, placement)
        self._lengths = [axis.length for axis in placement.grid.axes]
        self._cutters = {
            name: Cutter(variable.source, self._footprint.columns[name], placement.spans, pads)
            for name, variable in data.variables.items()
        }
        self.resize(cache, ahead)
        self._halo = np.array(placement.halo) if any(placement.halo) else None

    @classmethod
    def within(
        cls, data: Input, placement: Placement, pads: Sequence[object] | None, n: int, memory: int | None
    ) -> "WindowReader":
        footprint = Footprint(data, placement)
        batch = n * footprint.window
        require_fits(batch, f"A batch of {n} windows", "Ask for fewer windows in a batch.")
        budget = settle_budget(memory, batch + footprint.least)
        lazy = [data.variables[name].source for name in footprint.blocks]
        if sum(math.prod(source.shape) * source.dtype.itemsize for source in lazy) <= budget:
            cache = footprint.all_held([axis.length for axis in placement.grid.axes])
            return cls(data, placement, cache, _MOST_AHEAD, pads)
        ahead = min((budget - batch) // 16, _MOST_AHEAD)
        return cls(data, placement, budget - batch - 3 * ahead, ahead, pads)

    def resize(self, cache: int, ahead: int, extents: Sequence[int] | None = None) -> None:
        """Share `cache` among the variables, by what each holds of a box of `extents` (default: everything)."""
        footprint, extents = self._footprint, extents or self._lengths
        self._cache, self.ahead = cache, ahead if footprint.blocks else 0
        for name in footprint.blocks:
            self._cutters[name].resize(
                cache * footprint.held(name, extents) // max(footprint.all_held(extents), 1)
            )

    def with_own_cache(self) -> "WindowReader":
        other = copy.copy(self)
        other._cutters = {name: copy.copy(cutter) for name, cutter in self._cutters.items()}
        return other

    def start(self, index: np.ndarray | range) -> Started:
        placement, cutters = self._placement, self._cutters.values()
        if (
            isinstance(index, range)
            and placement.full
            and all(c.suits_stencil(placement.grid, len(index)) for c in cutters)
        ):
            parts = [Started(partial(c.cut_run, placement.grid, index.start, len(index))) for c in cutters]
        else:
            starts = placement.origins(index_array(index))
            parts = [
                cutter.start(starts if self._halo is None else starts - self._halo) for cutter in cutters
            ]
        return Started(partial(self._finish, parts, index), sum(part.cost for part in parts))

    def _finish(self, parts: list[Started], index: np.ndarray | range) -> Batch:
        arrays = [part.finish() for part in parts]
        return Batch(
            dict(zip(self._cutters, arrays, strict=True)) if self._several else arrays[0],
            index,
            self._placement,
        )

    def zeros(self) -> object:
        """The data of a batch of one window of zeros."""
        arrays = {name: np.zeros((1, *cutter.shape), cutter.dtype) for name, cutter in self._cutters.items()}
        return arrays if self._several else next(iter(arrays.values()))

    def shuffle(self, key: int) -> Order:
        placement = self._placement
        if self._footprint.all_held(self._lengths) <= self._cache:
            return Permutation(len(placement), key)
        cell, per_group = self._cells()
        if placement.full:
            cuts = [
                np.arange(0, axis.length + side, side)
                for axis, side in zip(placement.grid.axes, cell, strict=True)
            ]
            return BlockShuffle(
                [a.before(cut) for a, cut in zip(placement.grid.axes, cuts, strict=True)], per_group, key
            )
        at = np.maximum(placement.origins(np.arange(len(placement))), 0) // cell
        return grouped_shuffle(np.ravel_multi_index(at.T, at.max(axis=0) + 1), per_group, key).__getitem__

    def _cells(self) -> tuple[list[int], int]:
        """The shape of a cell of the shuffle, and how many cells mix at a time."""
        placement, footprint = self._placement, self._footprint
        sides = footprint.sides()
        # Cells that a window reaches beyond its cell's blocks, on both sides together.
        spills = [
            side * (ceil_div(halo, side) + ceil_div(max(span - halo - step, 0), side))
            for side, span, halo, axis in zip(
                sides, placement.spans, placement.halo, placement.grid.axes, strict=True
            )
            for step in [math.gcd(axis.stride, side) if placement.scattered is None else 1]
        ]

        def fitting(cell: list[int]) -> int:
            # A third of the cache is left for the next group, which starts arriving before this one ends.
            extents = [side + spill for side, spill in zip(cell, spills, strict=True)]
            return self._cache * 2 // 3 // footprint.all_held(extents, [True] * len(cell))

        cell = list(sides)
        while wasteful := [a for a, spill in enumerate(spills) if 8 * spill > cell[a] < self._lengths[a]]:
            axis = max(wasteful, key=lambda a: spills[a] / cell[a])
            larger = [*cell[:axis], 2 * cell[axis], *cell[axis + 1 :]]
            if fitting(larger) < _FEWEST_CELLS:
                break
            cell = larger
        return cell, max(1, fitting(cell))
