"""Cutting a prediction into tasks, as large as the budget allows, since windows on a border are computed twice."""

import itertools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from fractions import Fraction

import numpy as np

from tilewise.geometry.boxes import Box, Shape, box_size, ceil_div, whole
from tilewise.jobs.predict.assembly import StitchedOutput
from tilewise.jobs.predict.canvas import PIECE
from tilewise.jobs.windows.placement import Placement
from tilewise.jobs.windows.reader import Footprint
from tilewise.storage.sources.base import Sink

#: The box of each output's output that a task owns, by the output's name.
OwnedBoxes = dict[Hashable, Box]


class TaskGrid:
    """Tasks over stitched that are laid out alike. A task is `counts[column]` of the largest output's shards.

    Every output's shard belongs to the task in whose ground it starts.
    """

    def __init__(
        self, stitched: Sequence[StitchedOutput], sinks: Mapping[Hashable, Sink], counts: Shape | None = None
    ) -> None:
        self.stitched, self._sinks = stitched, sinks
        self.lead = max(stitched, key=lambda p: math.prod(p.geometry.shape))
        self.stored = sinks[self.lead.name].in_storage
        self._placement: Placement = self.lead.geometry.placement
        lead = self.lead.geometry
        self.stitched_axes = list(lead.stitched_axes.values())
        self.units = self._units(self.lead)
        lengths = [max(along.move.count, 1) for along in self.stitched_axes]
        self.most = tuple(map(ceil_div, lengths, self.units))
        self.counts = counts or self.most
        self.shape = tuple(ceil_div(most, count) for most, count in zip(self.most, self.counts, strict=True))
        self.slide = list(lead.stitched_axes).index(lead.dims[self.lead.blend.slide])

    def _units(self, output: StitchedOutput) -> list[int]:
        sink = self._sinks[output.name]
        shard = dict(zip(output.finisher.sizes, sink.shard, strict=True))
        axes = output.geometry.stitched_axes
        return [shard[dim] if self.stored else along.cells.size for dim, along in axes.items()]

    def split(self, axis: int) -> "TaskGrid":
        """With somewhat shorter tasks along `axis`, all about alike."""
        parts = ceil_div(self.most[axis], self.counts[axis] * 4 // 5 or 1)
        counts = (*self.counts[:axis], ceil_div(self.most[axis], parts), *self.counts[axis + 1 :])
        return TaskGrid(self.stitched, self._sinks, counts)

    def ground(self, axis: int) -> Fraction:
        """A task's length in source cells."""
        return self.counts[axis] * self.units[axis] / self.stitched_axes[axis].rate

    def _edges(self, output: StitchedOutput, axis: int, numbers: np.ndarray) -> np.ndarray:
        along, unit = list(output.geometry.stitched_axes.values())[axis], self._units(output)[axis]
        shards = self.ground(axis) * along.rate / unit
        edges = np.minimum(-(-numbers * shards.numerator // shards.denominator) * unit, along.move.count)
        return np.where(numbers >= self.shape[axis], along.move.count, edges)

    def __len__(self) -> int:
        return math.prod(self.shape)

    def __iter__(self) -> Iterator[OwnedBoxes]:
        for position in itertools.product(*map(range, self.shape)):
            task = {}
            for output in self.stitched:
                box = dict(zip(output.geometry.dims, whole(output.geometry.shape), strict=True))
                for axis, (dim, at) in enumerate(zip(output.geometry.stitched_axes, position, strict=True)):
                    box[dim] = slice(*self._edges(output, axis, np.array([at, at + 1])).tolist())
                if box_size(tuple(box.values())):
                    task[output.name] = tuple(box.values())
            yield task

    def _needs(self, axis: int) -> tuple[np.ndarray, np.ndarray]:
        """For each step along `axis`, the range of the origins of the windows that its tasks need."""
        starts, stops = [], []
        for output in self.stitched:
            edges = self._edges(output, axis, np.arange(self.shape[axis] + 1))
            along = list(output.geometry.stitched_axes.values())[axis]
            start, stop = along.needs(self._placement, edges[:-1], edges[1:])
            starts.append(np.where(edges[1:] > edges[:-1], start, 2**62))
            stops.append(np.where(edges[1:] > edges[:-1], stop, -(2**62)))
        start, stop = np.min(starts, axis=0), np.max(stops, axis=0)
        return start[start < stop], stop[start < stop]

    def computed(self) -> int:
        """Windows that go through the model, counted once for each task that needs them."""
        placement = self._placement
        if self.lead.geometry.per_point or len(self) == 1:
            return len(placement)
        needs = [self._needs(axis) for axis in range(len(self.stitched_axes))]
        if placement.full:
            spans = zip(placement.grid.axes, needs, strict=True)
            return math.prod(int((a.before(stop) - a.before(start)).sum()) for a, (start, stop) in spans)
        times = np.ones(len(placement), np.int64)
        for origins, (start, stop) in zip(placement.origins(np.arange(len(placement))).T, needs, strict=True):
            started, stopped = (np.searchsorted(np.sort(ends), origins, "right") for ends in (start, stop))
            times *= started - stopped
        return int(times.sum())

    def bytes_read(self, footprint: Footprint) -> int | None:
        """For a full grid, with a cache that holds the band."""
        placement = self._placement
        if not placement.full:
            return None
        total = 0
        for name, variable in footprint.variables.items():
            cells, shape = 1, variable.source.shape
            columns, block = footprint.columns[name], footprint.blocks.get(name, [1] * len(shape))
            for column, side, n in zip(columns, block, shape, strict=True):
                cells *= n if column < 0 else self._cells_read(column, side)
            repeats = math.prod(steps for column, steps in enumerate(self.shape) if column not in columns)
            total += cells * repeats * variable.source.dtype.itemsize
        return total

    def _cells_read(self, column: int, side: int) -> int:
        axis, halo = self._placement.grid.axes[column], self._placement.halo[column]
        first, last = (axis.before(origin) for origin in self._needs(column))
        first, last = first[first < last], last[first < last]
        start = np.maximum(axis.origins(first) - halo, 0) // side * side
        stop = np.minimum(-(-(axis.origins(last - 1) + axis.size + halo) // side) * side, axis.length)
        # Windows that lie far apart read only the blocks under each of them.
        apart = (last - first) * ceil_div(axis.size + 2 * halo + side - 1, side) * side
        return int(np.minimum(stop - start, apart).sum())

    def _extent(self, output: StitchedOutput) -> Shape:
        """The largest box of `output` that a task owns."""
        extent = dict(zip(output.geometry.dims, output.geometry.shape, strict=True))
        for axis, (dim, along) in enumerate(output.geometry.stitched_axes.items()):
            unit = self._units(output)[axis]
            extent[dim] = min(extent[dim], math.ceil(self.ground(axis) * along.rate / unit) * unit)
        return tuple(extent.values())

    def buffers(self, remote: bool) -> int:
        """Bytes of one task's canvases and strips. `remote` is for workers in other processes."""
        total = 0
        for output in self.stitched:
            sink, extent = self._sinks[output.name], self._extent(output)
            if output.in_place(sink, whole(extent)):
                continue
            rows = max(extent[output.blend.slide], 1)
            row = box_size(output.finisher.box(whole(extent))) // rows * sink.dtype.itemsize
            blended_row = math.prod(extent) // rows * output.blend.canvas_dtype.itemsize
            total += output.blend.memory(extent) + 4 * min(max(PIECE, blended_row), blended_row * rows)
            if sink.in_storage:
                height = output.strip_height(sink)
                total += row * (2 * height if rows > height else rows)  # One fills while one is written.
            elif remote:  # The strip, its copy in the receipt, and that receipt's pickle at both ends.
                total += 5 * row * rows
        return total

    def band(self, batch_size: int) -> list[int]:
        """The extents of the source that must stay cached for a task to decode each chunk once."""
        placement = self._placement
        if self.lead.geometry.per_point:
            return [axis.length for axis in placement.grid.axes]
        extents = [math.ceil(self.ground(axis)) + 2 * span for axis, span in enumerate(placement.spans)]
        if placement.scattered is None:
            axes = placement.grid.axes
            counts = [min(a.count, max(int(self.ground(i)) // a.stride, 1)) for i, a in enumerate(axes)]
            across = math.prod(count for i, count in enumerate(counts) if i != self.slide)
            steps = ceil_div(batch_size, max(across, 1))
            under_batch = placement.spans[self.slide] + steps * axes[self.slide].stride
            extents[self.slide] = min(extents[self.slide], under_batch)
        return extents

    def longest(self, axes: Sequence[int]) -> int | None:
        """Of these axes, the one to split with the fewest windows cut; None if none can be split."""

        def windows_long(axis: int) -> Fraction:
            along = self.stitched_axes[axis]
            shared = 0 if along.coarse else along.cells.size - math.gcd(along.cells.stride, self.units[axis])
            return Fraction(self.counts[axis] * self.units[axis], max(shared, 0) + 1)

        return max((axis for axis in axes if self.counts[axis] > 1), key=windows_long, default=None)
