"""Making coarser levels from a source: the tasks, and how many levels the budget holds in each stage.

A task makes one tile of its stage's coarsest level, depth first. It so holds one tile of each level, not
all the source under it, and writes each shard once, when it is whole.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise, product
from typing import Any

import numpy as np

from tilewise.engine.options import Options
from tilewise.engine.plans import Plan
from tilewise.engine.stages import Stage, peak_memory
from tilewise.geometry.boxes import (
    Box,
    Shape,
    Tiling,
    as_view,
    box_shape,
    box_size,
    grow,
    intersect,
    relative,
    shrink,
    whole,
)
from tilewise.geometry.levels import Nesting, magnify
from tilewise.jobs.downsample.reduction import Reduction
from tilewise.kernels.reduce import reduce_blocks, working_bytes
from tilewise.runtime.budget import settle_budget
from tilewise.runtime.receipts import advance
from tilewise.storage.sources.base import Source
from tilewise.storage.stores.bulk import write_overhead

#: Reading less than this at a time costs calls, and reading more spills out of the processor's cache.
_READ_BYTES = 2**23
#: A task with more source than this under it takes no further level, so that little is lost to a crash.
_TASK_BYTES = 2**32


@dataclass(frozen=True)
class Cascade:
    """Levels to make from `source`, each from the one before.

    Attributes:
        cells: The part of the source that holds cells. Blocks are counted from the origin all the same.
        sinks: One for each level, the source's first: None, unless it is to be copied. A level may be
            smaller than its blocks would make it. Unless it is the last, it must be a `Source` too.
        finds_largest: Whether each task that copies the source returns its `largest` value.
    """

    source: Source
    cells: Box
    steps: tuple[Shape, ...]
    sinks: tuple[Any, ...]
    reduction: Reduction
    finds_largest: bool = False

    def part(self, start: int, count: int) -> "Cascade":
        """`count` steps from level `start`, once that is stored."""
        steps, sinks = self.steps[start : start + count], self.sinks[start : start + count + 1]
        if start == 0:
            return replace(self, steps=steps, sinks=sinks)
        cells = self.nesting().reach[start]
        return Cascade(
            sinks[0], intersect(cells, whole(sinks[0].shape)), steps, (None, *sinks[1:]), self.reduction
        )

    def nesting(self, seed: Shape | None = None) -> Nesting:
        ones = (1,) * len(self.cells)
        shards = tuple(sink and sink.shard for sink in self.sinks)
        return Nesting(self.cells, self._grain() or ones, self.steps, shards, seed or ones)

    def _grain(self) -> Shape | None:
        """The source's chunks. In memory, the channels of one pixel are best read together."""
        if self.source.array is None or not self.cells:
            return self.source.chunks
        inner = _memory_order(self.source.array)[-1]
        return tuple(n if axis == inner and 0 < n <= 4 else 1 for axis, n in enumerate(self.source.shape))

    @property
    def in_place(self) -> bool:
        """Whether kernels can go straight from the user's array to the result."""
        return self.source.array is not None and self.sinks[-1].array is not None


def _memory_order(array: np.ndarray) -> list[int]:
    """The axes, outermost first."""
    return sorted(range(array.ndim), key=lambda axis: (array.shape[axis] > 1, -abs(array.strides[axis])))


@dataclass
class _Running:
    """What one task holds: a buffer for each level, and the largest value that it has seen."""

    buffers: dict[int, np.ndarray] = field(default_factory=dict)
    largest: int = 0


@dataclass(frozen=True)
class _Pass:
    """One stage. Calling it runs a task."""

    cascade: Cascade
    nesting: Nesting
    #: The tile in which the source is read.
    piece: Shape

    @classmethod
    def of(cls, cascade: Cascade, nesting: Nesting, read_bytes: int) -> "_Pass":
        piece = nesting.span
        if nesting.first and cascade.source.array is None:
            piece = grow(nesting.tiles[0], piece, read_bytes // cascade.source.dtype.itemsize)
        return cls(cascade, nesting, piece)

    @property
    def memory(self) -> int:
        """The most that one running task holds."""
        cascade, nesting, size = self.cascade, self.nesting, self.cascade.source.dtype.itemsize
        blocks = [
            math.prod(map(min, nesting.steps[j], box_shape(box))) for j, box in enumerate(nesting.reach[:-1])
        ]
        total = working_bytes(cascade.reduction.method, max(blocks, default=1))
        if cascade.in_place:
            return total
        if cascade.source.array is None or not nesting.first:
            decoded = max(nesting.largest(0, self.piece), nesting.largest(0, nesting.chunk))
            total += decoded * size * cascade.source.overhead
        total += sum(nesting.largest(level) for level in range(1, len(cascade.sinks))) * size
        stored = [nesting.largest(j, s.shard) for j, s in enumerate(cascade.sinks) if s and s.in_storage]
        if stored:
            return total + write_overhead(max(stored) * size)
        sent = cascade.sinks[-1].array is None  # The tile's copy in the receipt, and its pickle at both ends.
        return total + (4 * nesting.largest(len(cascade.steps)) * size if sent else 0)

    def __call__(self, tile: Box) -> dict[str, int]:
        top, task = len(self.cascade.steps), _Running()
        if self._is_stored(top, tile):
            self._skip(top, tile, task)
        else:
            self._make(top, tile, task)
        return {"largest": task.largest}

    def _is_stored(self, level: int, tile: Box) -> bool:
        sink = self.cascade.sinks[level]
        if sink is None or not sink.has(intersect(tile, whole(sink.shape))):
            return sink is None
        return level == 0 or self._is_stored(level - 1, self._under(level, tile))

    def _under(self, level: int, tile: Box) -> Box:
        return intersect(magnify(tile, self.cascade.steps[level - 1]), self.nesting.reach[level - 1])

    def _skip(self, level: int, tile: Box, task: _Running) -> None:
        for finer in range(level, 0, -1):
            tile = self._under(finer, tile)
        if self.cascade.finds_largest:
            copy = self.cascade.sinks[0]
            task.largest = max(task.largest, *(int(copy.read(box).max()) for box in Tiling(tile, copy.shard)))
        advance(box_size(tile))

    def _make(self, level: int, tile: Box, task: _Running) -> tuple[Box, np.ndarray]:
        """Store a tile of `level` and all under it. Returns the part that the level has, and its values."""
        sink = self.cascade.sinks[level]
        cells = tile if sink is None else intersect(tile, whole(sink.shape))
        if sink is not None and level < len(self.cascade.steps) and self._is_stored(level, tile):
            self._skip(level, tile, task)
            return cells, sink.read(cells)
        if level == 0:
            return cells, self._read(cells, task)
        # The shards at the near edges may start before the cells do.
        box = intersect(magnify(shrink(cells, sink.shard), sink.shard), whole(sink.shape))
        values = None if sink.array is None else sink.array[as_view(box)]
        step, reduction = self.cascade.steps[level - 1], self.cascade.reduction
        inner_tile = self.nesting.tiles[level - 1] if level > 1 else self.piece
        for inner in Tiling(self._under(level, tile), inner_tile):
            finer, source = self._make(level - 1, inner, task)
            if values is None:
                values = self._buffer(level, box, source, task.buffers)
                if box != cells:
                    values[...] = 0
            for part in _from_block_starts(intersect(finer, magnify(cells, step)), step):
                out = values[as_view(relative(shrink(part, step), box))]
                reduce_blocks(
                    source[as_view(relative(part, finer))], step, reduction.method, reduction.ignore, out
                )
            del source
        assert values is not None
        if sink.array is None and box_size(cells):
            sink.write(box, values)
        return cells, values[as_view(relative(cells, box))]

    def _read(self, cells: Box, task: _Running) -> np.ndarray:
        source, sink = self.cascade.source, self.cascade.sinks[0]
        values = source.read(cells) if source.array is None or sink else source.array[as_view(cells)]
        if self.cascade.finds_largest:
            task.largest = max(task.largest, int(values.max(initial=0)))
        if sink is not None:
            before = [(s.start % n, 0) for s, n in zip(cells, sink.shard, strict=True)]
            box = tuple(slice(s.start - n, s.stop) for s, (n, _) in zip(cells, before, strict=True))
            sink.write(box, values if box == cells else np.pad(values, before))
        advance(box_size(cells))
        return values

    def _buffer(self, level: int, box: Box, like: np.ndarray, buffers: dict[int, np.ndarray]) -> np.ndarray:
        """Room for `box`, in the memory order of `like`. A task reuses it for each tile of a level."""
        if level not in buffers:
            buffers[level] = np.empty(self.nesting.largest(level), self.cascade.source.dtype)
        order, shape = _memory_order(like), box_shape(box)
        cells = buffers[level][: math.prod(shape)]
        return cells.reshape([shape[a] for a in order]).transpose(np.argsort(order))


def _from_block_starts(box: Box, step: Shape) -> list[Box]:
    """`box` in parts for the kernels, which count blocks from their first cell: a short first block goes apart."""
    cuts = [
        sorted({s.start, min(s.start + -s.start % f, s.stop), s.stop}) for s, f in zip(box, step, strict=True)
    ]
    return list(product(*([slice(*pair) for pair in pairwise(points)] for points in cuts)))


@dataclass(frozen=True)
class Work:
    """The stages of some cascades, and the bytes that they decode from the sources."""

    stages: list[Stage]
    bytes_read: int

    def plan(
        self, name: str, options: Options, written: int, details: dict[str, Any], at_end: int = 0
    ) -> Plan:
        tasks, memory = sum(stage.count or 0 for stage in self.stages), peak_memory(self.stages, options)
        return Plan(name, tasks, self.bytes_read, written, max(memory, at_end), details)


def plan_work(cascades: Sequence[Cascade], options: Options, name: str, at_end: int = 0) -> Work:
    """Cut each cascade into stages that fit the budget. `at_end` is what finishing the output needs."""
    cascades = [cascade for cascade in cascades if box_size(cascade.cells)]
    single = [c.part(start, 1) for c in cascades for start in range(max(len(c.steps), 1))]
    budget = settle_budget(
        options.memory, max([at_end, *(_Pass.of(c, c.nesting(), 0).memory for c in single)])
    )
    stages, bytes_read = [], 0
    for cascade in cascades:
        start = 0
        while start < max(len(cascade.steps), 1):
            run = _deepest(cascade, start, budget, options)
            title, tasks = f"{name}, from level {start}" if start else name, run.nesting.tasks
            stages.append(
                Stage(title, tasks, run, len(tasks), box_size(run.cascade.cells), "cell", run.memory)
            )
            if start == 0:
                bytes_read += run.nesting.cells_decoded * cascade.source.dtype.itemsize
            start += max(len(run.cascade.steps), 1)
    return Work(stages, bytes_read)


def _deepest(cascade: Cascade, start: int, budget: int, options: Options) -> _Pass:
    """The stage from level `start`, with all the levels that fit and still leave tasks for every worker."""
    executor, size = options.executor, cascade.source.dtype.itemsize
    first = cascade.part(start, 1)
    # Fewer tasks at once may be worth it, if each then holds enough to decode its chunks only once.
    counts = {executor.per_machine >> halvings for halvings in range(executor.per_machine.bit_length())}
    choices = [(_widest(first, budget // n, executor.workers), n) for n in counts]
    run, together = min(
        ((run, n) for run, n in choices if n == 1 or run.memory * n <= budget),
        key=lambda choice: choice[0].nesting.cells_decoded * (1 + 1 / choice[1]),
    )
    small = box_size(first.cells) * size <= _READ_BYTES
    enough = 1 if small else min(4 * executor.workers, len(run.nesting.tasks))
    for count in range(2, len(cascade.steps) - start + 1):
        deeper = cascade.part(start, count)
        wider = _Pass(deeper, deeper.nesting(run.nesting.seed), run.piece)
        tasks = len(wider.nesting.tasks)
        too_few = tasks < enough and executor.workers > 1
        if wider.memory * together > budget or too_few or box_size(first.cells) * size > _TASK_BYTES * tasks:
            break
        run = wider
    return run


def _widest(cascade: Cascade, budget: int, workers: int) -> _Pass:
    """One step, in tiles that are worth a task and cut as few chunks as `budget` allows."""
    nesting, size = cascade.nesting(), cascade.source.dtype.itemsize
    best = _Pass.of(cascade, nesting, 0)
    while fitting := [
        p for n in best.nesting.better_aligned() if (p := _Pass.of(cascade, n, 0)).memory <= budget
    ]:
        best = min(fitting, key=lambda p: (p.nesting.cells_decoded, p.memory))
    array = cascade.source.array
    order: Any = [range(len(cascade.cells))] if array is None else [[a] for a in _memory_order(array)[::-1]]
    share = box_size(cascade.cells) * size // (4 * workers)
    if cascade.in_place:
        return _Pass.of(cascade, best.nesting.grown(min(max(share, _READ_BYTES), 2**27) // size, order), 0)
    read_bytes = _READ_BYTES
    while read_bytes:
        roomy = _Pass.of(cascade, best.nesting.grown(min(share, read_bytes) // size, order), read_bytes)
        if roomy.memory <= budget:
            return roomy
        read_bytes //= 2
    return best
