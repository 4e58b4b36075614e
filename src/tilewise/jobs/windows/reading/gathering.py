"""Scattered windows, cut in the order of the source's chunks and stored for reading in the caller's.

The windows are sorted by where they lie, and cut into groups. A group is one shard of a scratch array, which holds
its windows in the caller's order. Reading all windows in that order then goes forward through each shard.
"""

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace

import numpy as np

from tilewise.coords.fingerprint import digest
from tilewise.coords.frame import Frame
from tilewise.engine.copying import MOST_DECODES, Copies
from tilewise.engine.stages import Stage
from tilewise.geometry.boxes import ceil_div, whole
from tilewise.geometry.grid import Grid, WindowAxis
from tilewise.jobs.windows.layout.placement import Placement
from tilewise.jobs.windows.reading import decodes
from tilewise.jobs.windows.reading.footprint import Footprint
from tilewise.jobs.windows.reading.reader import WindowReader
from tilewise.runtime.budget import return_freed_memory
from tilewise.runtime.prefetch import look_ahead, read_ahead
from tilewise.runtime.receipts import advance
from tilewise.storage.sources.cache import BlockCache
from tilewise.storage.sources.raw import RawArray

_ROW = "_window"
_CUT_BYTES, _MOST_CUT = 2**21, 2**13
_LARGEST_BLOCK = 2**20
#: Playing more windows than this through the cache takes a good part of the time of cutting them.
_MOST_SIMULATED = 2**16
#: Bytes for each window: its origin, and its places in both orders. Those of the group being filled have as many again.
INDEX_BYTES = 48


class Gathering:
    """A plan to gather the windows of `footprint`, which adds nothing to `copies` until `finish`."""

    def __init__(self, footprint: Footprint, copies: Copies) -> None:
        self._footprint, self._copies = footprint, copies
        executor, count = copies.options.executor, len(footprint.placement)
        self._together = 1 if executor.shares_memory else executor.per_machine
        # A sixth is for the group being filled and a half for the cache. The allocator keeps the rest.
        room = max(copies.options.budget - INDEX_BYTES * count, copies.options.budget // 4) // self._together
        self._rows = min(max(1, room // 6 // (footprint.window + INDEX_BYTES)), count)
        self._cache = room // 2
        self._n = min(max(1, min(_CUT_BYTES, room // 64) // footprint.window), _MOST_CUT, self._rows)
        self._widths, self._row_fits = self._strips()
        self._sorted = self._by_place()
        return_freed_memory()
        groups = ceil_div(count, self._rows)
        # Each task elsewhere starts with an empty cache, so it takes many groups.
        step = self._rows * (1 if executor.shares_memory else ceil_div(groups, 2 * executor.workers))
        self._tasks = [(first, self._sorted[first : first + step]) for first in range(0, count, step)]

    def _strips(self) -> tuple[list[int], bool]:
        """The widths, in blocks, of strips so narrow that the cache holds a row of one; and whether it does."""
        footprint, placement = self._footprint, self._footprint.placement
        sides, lengths = footprint.sides(), [axis.length for axis in placement.grid.axes]
        widths = list(map(ceil_div, lengths, sides))

        def row_bytes() -> int:
            extents = [w * side + span for w, side, span in zip(widths, sides, placement.spans, strict=True)]
            return footprint.all_held([sides[0] + placement.spans[0], *extents[1:]], [True] * len(sides))

        while row_bytes() > self._cache and max(widths[1:], default=1) > 1:
            widest = max(range(1, len(widths)), key=widths.__getitem__)
            widths[widest] = ceil_div(widths[widest], 2)
        return widths, row_bytes() <= self._cache

    def _by_place(self) -> np.ndarray:
        """The windows strip by strip, and within one in C order of their blocks."""
        placement, sides, widths = self._footprint.placement, self._footprint.sides(), self._widths
        lengths = [axis.length for axis in placement.grid.axes]
        origins = placement.scattered

        origins = placement.origins(np.arange(len(placement))) if origins is None else origins
        strips = [
            ceil_div(length, side * width) for length, side, width in zip(lengths, sides, widths, strict=True)
        ]
        key = np.zeros(len(placement), np.min_scalar_type(math.prod(strips) * math.prod(widths)))
        within = np.zeros_like(key)
        for column, (side, width, count) in enumerate(zip(sides, widths, strips, strict=True)):
            strip, block = np.divmod((np.maximum(origins[:, column], 0) // side).astype(key.dtype), width)
            key, within = key * count + strip, within * width + block
        order = np.argsort(key * math.prod(widths) + within, kind="stable")
        return order.astype(np.min_scalar_type(-len(order)))

    def decodes(self) -> decodes.Decodes:
        footprint, placement = self._footprint, self._footprint.placement
        one_cache = self._copies.options.executor.shares_memory and len(footprint.blocks) == 1
        if one_cache and self._row_fits and len(placement) > _MOST_SIMULATED:
            # Only the blocks that windows reach into from the strip before are decoded again.
            axes = zip(placement.grid.axes, footprint.sides(), placement.spans, self._widths, strict=True)
            most = math.prod(1 + ceil_div(span, side) / w for a, side, span, w in axes if w * side < a.length)
            if most <= MOST_DECODES:
                return dict.fromkeys(footprint.blocks, most)
        tasks = (index for _, index in self._tasks)
        return decodes.simulated(
            self._footprint, self._cache, self._n, tasks, self._copies.options.executor.shares_memory
        )

    def finish(self) -> Footprint:
        """Add the stage, and return the footprint of reading the gathered windows."""
        footprint, copies, rows = self._footprint, self._copies, self._rows
        placement, count = footprint.placement, len(footprint.placement)
        position = np.empty((count, 1), np.int64)
        for first in range(0, count, rows):
            group = np.sort(self._sorted[first : first + rows])
            position[group, 0] = np.arange(first, first + len(group))
        # The cache must hold a block of each group.
        block_bytes = min(copies.options.budget // 16 // ceil_div(count, rows), _LARGEST_BLOCK)
        block = min(max(1, block_bytes // footprint.window), rows)
        arrays, variables = {}, {}
        holds = placement.settings(), digest(position), copies.options.tag
        for name, variable in footprint.variables.items():
            columns, source = footprint.columns[name], variable.source
            shape = tuple(
                n if c < 0 else placement.spans[c] for c, n in zip(columns, source.shape, strict=True)
            )
            layout = (count, *shape), source.dtype, (rows, *shape), (block, *shape), (block, *shape)
            arrays[name] = copies.scratch.array((name, holds, source.version()), *layout)
            variables[name] = replace(variable, source=arrays[name], dims=(_ROW, *variable.dims))
        run = _Gather(
            footprint, arrays, BlockCache(self._cache), self._n, rows, copies.options.executor.shares_memory
        )
        memory = (
            rows * (footprint.window + INDEX_BYTES)
            + min(self._cache, footprint.everything)
            + footprint.least
            + 4 * self._n * footprint.window
        )
        stage = Stage("gather windows", self._tasks, run, len(self._tasks), count, "windows", memory * 5 // 4)
        serial = copies.options.executor.shares_memory
        copies.stages.append(
            replace(stage, fills=tuple(arrays.values()), serial=serial, reserved=INDEX_BYTES * count)
        )
        grid = Grid((WindowAxis(count, 1, 1),))
        laid = Placement(Frame({_ROW: count}), (_ROW,), grid, (0,), ("edge",), {}, scattered=position)
        return Footprint(replace(footprint.data, variables=variables), laid)


@dataclass(frozen=True)
class _Gather:
    """A task is the first row of some groups, and their windows in the order of the chunks."""

    footprint: Footprint
    arrays: dict[Hashable, RawArray]
    cache: BlockCache
    n: int
    rows: int
    shares_cache: bool

    def __call__(self, task: tuple[int, np.ndarray]) -> None:
        start, index = task
        cache = self.cache if self.shares_cache else BlockCache(self.cache.memory)
        reader = WindowReader(self.footprint, cache, read_ahead(cache.memory)[0])
        for first in range(0, len(index), self.rows):
            self._group(reader, start + first, index[first : first + self.rows].astype(np.int64))
            return_freed_memory()
        if start + len(index) == len(self.footprint.placement):
            cache.clear()

    def _group(self, reader: WindowReader, start: int, index: np.ndarray) -> None:
        boxes = {
            name: (slice(start, start + len(index)), *whole(a.shape[1:])) for name, a in self.arrays.items()
        }
        if all(array.stored(boxes[name]).all() for name, array in self.arrays.items()):
            return advance(len(index))
        cut = {name: np.empty((len(index), *a.shape[1:]), a.dtype) for name, a in self.arrays.items()}
        rows = np.empty(len(index), np.int64)
        rows[np.argsort(index)] = np.arange(len(index))
        firsts = range(0, len(index), self.n)
        batches = look_ahead((reader.start(index[first : first + self.n]) for first in firsts), reader.ahead)
        for first, batch in zip(firsts, batches, strict=True):
            for name, values in cut.items():
                values[rows[first : first + self.n]] = (
                    batch.data[name] if self.footprint.several else batch.data
                )
            advance(len(batch))
        for name, array in self.arrays.items():
            array.write(boxes[name], cut[name])
