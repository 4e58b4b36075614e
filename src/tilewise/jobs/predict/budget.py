"""Sharing a prediction's memory among its tasks' buffers and caches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tilewise.engine.results import Result
from tilewise.jobs.predict.assembly import StitchedOutput
from tilewise.jobs.predict.tasks import OwnedBoxes, TaskGrid
from tilewise.jobs.windows.reader import Footprint
from tilewise.runtime.budget import settle_budget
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
    memory: int

    @property
    def merged(self) -> bool:
        """Whether one task does everything."""
        return all(len(grid) == 1 for grid in self.groups)

    @property
    def count(self) -> int:
        return 1 if self.merged else sum(map(len, self.groups))

    def tasks(self) -> Iterator[OwnedBoxes]:
        tasks = (task for grid in self.groups for task in grid)
        return iter([{name: box for task in tasks for name, box in task.items()}]) if self.merged else tasks


def schedule(
    stitched: Sequence[StitchedOutput], result: Result, footprint: Footprint, batch_size: int, batches: int
) -> Schedule:
    """`batches` is the bytes of the inputs and outputs that a task holds."""
    options, sinks, fixed = result.options, result.sinks, batches + result.overhead
    remote = not options.executor.shares_memory
    kinds = [[p for p in stitched if p.geometry.per_point == kind] for kind in (False, True)]
    groups = [TaskGrid(kind, sinks) for kind in kinds if kind]
    smallest = [TaskGrid(grid.stitched, sinks, (1,) * len(grid.most)) for grid in groups]
    least_buffers = min(sum(t.buffers(remote) for t in some) for some in (smallest, groups))
    least = int(_SLACK * (fixed + footprint.least + least_buffers)) + 1
    budget = settle_budget(options.memory, max(least, result.at_end))
    # On threads the model takes one batch at a time, so one task gets the whole budget.
    together, slots = options.slots(least) if remote else (1, 1)
    spare = int((budget // together - least) / _SLACK_OF_THE_REST)
    ahead, decoding = read_ahead(spare if footprint.blocks else 0)
    room = least_buffers + spare - decoding

    def needed(grid: TaskGrid) -> int:
        return grid.buffers(remote) + footprint.all_held(grid.band(batch_size))

    for i, grid in enumerate(groups):
        whole, everywhere = grid, range(len(grid.most))
        share = room - sum(other.buffers(remote) for other in (*groups[:i], *smallest[i + 1 :]))
        across = [axis for axis in everywhere if axis != grid.slide]
        while needed(grid) > share and (axis := _next_axis(grid, across, remote, share)) is not None:
            grid = grid.split(axis)
        if grid.buffers(remote) > share:
            grid = min(whole, smallest[i], key=lambda t: t.buffers(remote))
        ground = footprint.window * len(grid.lead.geometry.placement)
        wanted = max(2 * slots if slots > 1 else 1, ground // _LARGEST_REMOTE_TASK) if remote else 1
        while len(grid) < wanted and (axis := grid.longest(everywhere)) is not None:
            grid = grid.split(axis)
        groups[i] = grid
    buffers = sum(grid.buffers(remote) for grid in groups)
    cache = max(min(footprint.all_held(groups[0].band(batch_size)), room - buffers), 0)
    memory = least + int(_SLACK_OF_THE_REST * (buffers - least_buffers + cache + decoding))
    one_each = sum(map(footprint.block, footprint.blocks))

    return Schedule(groups, max(cache + ahead, one_each), ahead, memory)


def _next_axis(grid: TaskGrid, across: Sequence[int], remote: bool, share: int) -> int | None:
    """The axis to split to save memory. Length along the slide axis is free, unless all of it is held."""
    if grid.lead.geometry.per_point and grid.buffers(remote) <= share:
        return None  # Scattered points are no closer together in a shorter task.
    holds_all = not grid.lead.blend.ordered or (remote and not grid.stored)
    return grid.longest([*across, grid.slide] if holds_all else across)
