"""Sharing a prediction's memory among its tasks' buffers and caches, and shaping the tasks by the source's chunks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tilewise.engine.copying import BEARABLE_DECODES, MOST_DECODES
from tilewise.engine.results import Result
from tilewise.jobs.predict.dense.tasks import OwnedBoxes, TaskGrid
from tilewise.jobs.predict.stitching.assembly import StitchedOutput
from tilewise.jobs.windows.reading.decodes import Decodes, worst
from tilewise.jobs.windows.reading.footprint import Footprint
from tilewise.jobs.windows.reading.gathering import INDEX_BYTES
from tilewise.jobs.windows.reading.routes import copyable
from tilewise.runtime.budget import DEFAULT_MEMORY, settle_budget
from tilewise.runtime.prefetch import read_ahead

# The allocator keeps freed memory, in an arena for each thread. The buffers that every task needs have one size
# each, and are mostly used again. Cached blocks and wider strips come and go, and leave more behind.
_SLACK, _SLACK_OF_THE_REST = 1.25, 1.5
#: Source bytes in a task for other processes, so that a lost worker loses little.
_LARGEST_REMOTE_TASK = 2**32


@dataclass(frozen=True)
class Schedule:
    """Each task has `memory` bytes. `cache` of them hold blocks, of which `ahead` are for later batches."""

    groups: list[TaskGrid]
    cache: int
    ahead: int
    mask_cache: int

    memory: int
    decodes: Decodes

    @property
    def merged(self) -> bool:
        """Whether one task does everything."""
        return all(len(grid) == 1 and grid.only is None for grid in self.groups)

    @property
    def count(self) -> int:
        return 1 if self.merged else sum(map(len, self.groups))

    def tasks(self) -> Iterator[OwnedBoxes]:
        tasks = (task for grid in self.groups for task in grid)
        return iter([{name: box for task in tasks for name, box in task.items()}]) if self.merged else tasks


class Scheduler:
    """Cuts one prediction into tasks. `batches` is the bytes of the inputs and outputs that a task holds.

    Args:
        mask_bytes: Of a lazy mask, which gets a cache of its own.
        only: For a sparse result, the positions of the shards that windows touch. Each is then a task.
    """

    def __init__(
        self,
        stitched: Sequence[StitchedOutput],
        result: Result,
        batch_size: int,
        batches: int,
        mask_bytes: int,
        only: list[list[int]] | None = None,
    ) -> None:
        self._result, self._batch_size, self._fixed = result, batch_size, batches + result.overhead
        self._mask_bytes = mask_bytes
        self._remote = remote = not result.options.executor.shares_memory
        kinds = [[p for p in stitched if p.geometry.per_point == kind] for kind in (False, True)]
        self._whole = [TaskGrid(kind, result.sinks) for kind in kinds if kind]
        self._smallest = [
            TaskGrid(grid.stitched, result.sinks, (1,) * len(grid.most)) for grid in self._whole
        ]
        if only is not None:
            self._whole = self._smallest = [TaskGrid(stitched, result.sinks, self._smallest[0].counts, only)]
        self._buffers = min(sum(t.buffers(remote) for t in some) for some in (self._smallest, self._whole))

    def least(self, footprint: Footprint) -> int:
        return int(_SLACK * (self._fixed + footprint.least + self._buffers)) + 1

    def budget(self, footprint: Footprint) -> int:
        """It refuses one that is too small for reading so."""
        memory = self._result.options.memory
        budget = settle_budget(memory, max(self.least(footprint), self._result.at_end))
        # Where a model's batches take most of the default, narrow tasks would run it twice on most windows.
        return (
            budget if memory is not None else max(budget, int(_SLACK * self._fixed) + DEFAULT_MEMORY * 3 // 4)
        )

    def schedule(self, footprint: Footprint, budget: int) -> Schedule:
        """Tasks with a cache that holds their band. Failing that, any that decode a chunk about once."""
        usual = self._schedule(footprint, budget, by_chunks=False, for_cache=True)
        # Reading a copy again costs little, and much less than running the model again at more borders.
        if footprint.blocks and not copyable(footprint):
            widest = self._schedule(footprint, budget, by_chunks=False, for_cache=False)
            return widest if worst(widest.decodes) <= BEARABLE_DECODES else usual
        best = usual
        for by_chunks, for_cache in ((True, True), (True, False)):
            if worst(best.decodes) > MOST_DECODES:
                other = self._schedule(footprint, budget, by_chunks, for_cache)
                best = min(best, other, key=lambda schedule: worst(schedule.decodes))
        return best

    def _schedule(self, footprint: Footprint, budget: int, by_chunks: bool, for_cache: bool) -> Schedule:
        """Split the tasks until their buffers fit, and with `for_cache` their band of the source too.

        With `by_chunks`, they are split first along the axes where that spares them some of the source's chunks.
        """
        remote, least, groups = self._remote, self.least(footprint), list(self._whole)
        # On threads the model takes one batch at a time, so one task gets the whole budget.
        together, slots = self._result.options.slots(least) if remote else (1, 1)
        free = max(budget // together - least, 0)
        gathered = footprint.placement is not groups[0].lead.geometry.placement
        # The index of gathered windows stays in memory. However large it is, the cache keeps some room.
        index = min(INDEX_BYTES * len(footprint.placement), free // 2) if gathered else 0
        spare = int((free - index) / _SLACK_OF_THE_REST)
        mask_cache = min(self._mask_bytes, spare // 4)
        spare -= mask_cache
        ahead, decoding = read_ahead(spare if footprint.blocks else 0)
        room = self._buffers + spare - decoding

        def cache_for(grid: TaskGrid) -> int:
            if gathered:
                return min(footprint.everything, spare // 2)
            return footprint.all_held(grid.band(self._batch_size))

        def needed(grid: TaskGrid) -> int:
            return grid.buffers(remote) + (cache_for(grid) if for_cache else min(cache_for(grid), spare // 3))

        def preferred(grid: TaskGrid, axes: Sequence[int]) -> Sequence[int]:
            return grid.narrowing(axes, footprint) if by_chunks and not grid.lead.geometry.per_point else axes

        for i, grid in enumerate(groups):
            whole, everywhere = grid, range(len(grid.most))
            share = room - sum(other.buffers(remote) for other in (*groups[:i], *self._smallest[i + 1 :]))
            while needed(grid) > share and (axes := _worth_splitting(grid, remote, share)):
                axis = grid.longest(preferred(grid, axes))
                if axis is None and (grid.buffers(remote) <= share or (axis := grid.longest(axes)) is None):
                    break
                grid = grid.split(axis)
            if grid.buffers(remote) > share:
                grid = min(whole, self._smallest[i], key=lambda t: t.buffers(remote))
            ground = footprint.window * len(footprint.placement)
            wanted = max(2 * slots if slots > 1 else 1, ground // _LARGEST_REMOTE_TASK) if remote else 1
            while len(grid) < wanted:
                if (axis := grid.longest(preferred(grid, everywhere))) is None:
                    break
                grid = grid.split(axis)
            groups[i] = grid
        buffers = sum(grid.buffers(remote) for grid in groups)
        cache = max(min(cache_for(groups[0]), room - buffers), 0)
        rest = buffers - self._buffers + cache + decoding + mask_cache
        memory = least + index + int(_SLACK_OF_THE_REST * rest)
        # `least` has room for one block of each variable.
        cache = max(cache + ahead, sum(map(footprint.block, footprint.blocks)))
        plan = Schedule(groups, cache, ahead, mask_cache, memory, dict.fromkeys(footprint.blocks, 1.0))
        if gathered:
            return plan
        passes = [
            grid.decodes(footprint, cache, self._batch_size, remote)
            for grid in groups[: 1 if plan.merged else 2]
        ]
        return replace(
            plan, decodes={name: sum(found[name] for found in passes) for name in footprint.blocks}
        )


def _worth_splitting(grid: TaskGrid, remote: bool, share: int) -> list[int]:
    """The axes along which shorter tasks need less. The slide axis is free, unless all of it is held."""
    if grid.lead.geometry.per_point and grid.buffers(remote) <= share:
        return []  # Scattered points are no closer together in a shorter task.
    holds_all = not grid.lead.blend.ordered or (remote and not grid.stored)
    across = [axis for axis in range(len(grid.most)) if axis != grid.slide]
    return [*across, grid.slide] if holds_all else across
