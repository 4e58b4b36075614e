"""What reading a set of windows holds, in bytes."""

import copy
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from tilewise.engine.inputs import Input
from tilewise.geometry.boxes import ceil_div, grow
from tilewise.jobs.windows.layout.placement import Placement, scaled
from tilewise.jobs.windows.reading.cutter import Cutter
from tilewise.storage.sources.base import Source
from tilewise.storage.sources.cache import BlockCache, block_shape

_LARGEST_JOINED, _FEWEST_JOINED = 2**21, 16


class Footprint:
    """The blocks in which each lazy variable is read, and the bytes of one window."""

    def __init__(self, data: Input, placement: Placement) -> None:
        self.data, self.placement = data, placement
        self.variables, self.several = data.variables, data.several
        self.columns, self.blocks, self.window = {}, {}, 0
        for name, variable in data.variables.items():
            source = variable.source
            columns = [placement.dims.index(d) if d in placement.dims else -1 for d in variable.dims]
            self.columns[name] = columns
            own = self.in_cells_of(name, placement.spans)
            spans = [n if c < 0 else own[c] for c, n in zip(columns, source.shape, strict=True)]
            self.window += math.prod(spans) * source.dtype.itemsize
            if source.array is None:
                self.blocks[name] = block_shape(source, [axis for axis, c in enumerate(columns) if c < 0])

    def in_cells_of(self, name: Hashable, extents: Sequence[int]) -> Sequence[int]:
        """Lengths along the windowed dimensions, for a member that may be on a finer or coarser grid."""
        if name not in self.placement.nested:
            return extents
        return [math.ceil(n * rate) for n, rate in zip(extents, self.placement.rates(name), strict=True)]

    def starts_in(self, name: Hashable, starts: np.ndarray) -> np.ndarray:
        return scaled(starts, self.placement.rates(name)) if name in self.placement.nested else starts

    def side(self, name: Hashable, column: int) -> int:
        """Of a variable's blocks along a windowed dimension, in the reference's cells."""
        side = self.blocks[name][self.columns[name].index(column)]
        return math.ceil(side / self.placement.rates(name)[column]) if name in self.placement.nested else side

    def cutter(self, name: Hashable, cache: BlockCache | None = None, share: float = 1.0) -> Cutter:
        spans, pads = self.in_cells_of(name, self.placement.spans), self.placement.used_pad
        source, block = self.variables[name].source, self.blocks.get(name)
        return Cutter(source, self.columns[name], spans, pads, cache, share, block)

    def joined(self) -> "Footprint":
        """The same windows in longer blocks, where each window goes through many, as a time series does.

        Blocks grow only along the axes that a window takes whole, so nothing more is decoded. There are fewer
        reads and fewer pieces to a window, and still enough blocks to keep the decoders busy.
        """
        other, one_cell = copy.copy(self), [1] * len(self.placement.dims)
        other.blocks = dict(self.blocks)
        for name, block in self.blocks.items():
            source = self.variables[name].source
            if source.chunks and not source.waits:
                whole_axes = [axis for axis, column in enumerate(self.columns[name]) if column < 0]
                nbytes = min(_LARGEST_JOINED, self.held(name, one_cell) // _FEWEST_JOINED)
                longer = grow(block, source.shape, nbytes // source.dtype.itemsize, whole_axes)
                other.blocks[name] = tuple(
                    max(1, min(pair)) for pair in zip(longer, source.shape, strict=True)
                )
        return other

    @property
    def everything(self) -> int:
        return self.all_held([axis.length for axis in self.placement.grid.axes])

    @property
    def lazy_bytes(self) -> int:
        return sum(
            math.ceil(self.size(name) * (1 + self.variables[name].source.shares)) for name in self.blocks
        )

    def size(self, name: Hashable) -> int:
        source = self.variables[name].source
        return math.prod(source.shape) * source.dtype.itemsize

    def sources(self, names: Iterable[Hashable]) -> list[Source]:
        return [self.variables[name].source for name in names]

    def reading(self, sources: Mapping[Hashable, Source]) -> "Footprint":
        """The same windows, with other sources for some variables."""
        variables = {
            name: replace(v, source=sources.get(name, v.source)) for name, v in self.variables.items()
        }
        return Footprint(replace(self.data, variables=variables), self.placement)

    def block(self, name: Hashable) -> int:
        """With the blocks that a view keeps of its own sources to make it."""
        source = self.variables[name].source
        return math.ceil(math.prod(self.blocks[name]) * source.dtype.itemsize * (1 + source.shares))

    @property
    def least(self) -> int:
        """For reading one block at a time."""
        sources = zip(self.sources(self.blocks), self.blocks.values(), strict=True)
        return sum((1 + s.overhead) * math.prod(block) * s.dtype.itemsize for s, block in sources)

    def sides(self) -> list[int]:
        """The longest block along each windowed dimension."""
        sides = [1] * len(self.placement.dims)
        for name in self.blocks:
            for column in self.columns[name]:
                if column >= 0:
                    sides[column] = max(sides[column], self.side(name, column))
        return sides

    def held(self, name: Hashable, extents: Sequence[int], aligned: Sequence[bool] | None = None) -> int:
        """The most that the blocks under a box of these extents come to."""
        counts, extents = [], self.in_cells_of(name, extents)
        shape = self.variables[name].source.shape
        for column, side, n in zip(self.columns[name], self.blocks[name], shape, strict=True):
            extra = 0 if column < 0 or (aligned and aligned[column]) else side - 1
            reach = n if column < 0 else extents[column] + extra
            counts.append(ceil_div(min(n, reach), side))
        return math.prod(counts) * self.block(name)

    def all_held(self, extents: Sequence[int], aligned: Sequence[bool] | None = None) -> int:
        return sum(self.held(name, extents, aligned) for name in self.blocks)
