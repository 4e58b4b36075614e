"""Sharing a prediction's memory among its tasks' buffers and caches."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from tilewise.engine.options import Options
from tilewise.jobs.predict.assembly import Product
from tilewise.jobs.predict.tasks import Task, Tiles
from tilewise.jobs.windows.reader import Footprint
from tilewise.runtime.budget import settle_budget
from tilewise.storage.sources.base import Sink

# The allocator keeps freed blocks, in an arena for each thread: about this much on top of what is in use.
_SLACK = 1.25
# Over a long job that has come to nearly a third, so the plan promises less than tasks are sized for.
_MOST_SLACK = 1.5
_MOST_AHEAD = 2**24
#: Source bytes in a task for other processes, so that a lost worker loses little.
_LARGEST_FAR_TASK = 2**32


@dataclass(frozen=True)
class Schedule:
    """`slots` tasks at a time, each with `cache` bytes of blocks, of which `ahead` are for later batches."""

    groups: list[Tiles]
    slots: int
    cache: int
    ahead: int
    band: list[int]
    memory: int

    @property
    def merged(self) -> bool:
        """Whether one task does everything."""
        return all(len(tiles) == 1 for tiles in self.groups)

    def tasks(self) -> Iterator[Task]:
        tasks = (task for tiles in self.groups for task in tiles)
        return iter([{name: box for task in tasks for name, box in task.items()}]) if self.merged else tasks


def schedule(
    products: Sequence[Product],
    sinks: Mapping[Hashable, Sink],
    footprint: Footprint,
    batch_size: int,
    fixed: int,
    at_end: int,
    options: Options,
) -> Schedule:
    """`fixed` is the bytes of a task's batches and writing, and `at_end` those of finishing the output."""
    executor = options.executor
    far = not executor.shares_memory
    kinds = [[p for p in products if p.output.per_point == kind] for kind in (False, True)]
    groups = [Tiles(kind, sinks) for kind in kinds if kind]
    smallest = [Tiles(tiles.products, sinks, (1,) * len(tiles.most)) for tiles in groups]
    least_buffers = min(sum(t.buffers(far) for t in some) for some in (smallest, groups))
    least = int(_SLACK * (fixed + footprint.least + least_buffers)) + 1
    budget = settle_budget(options.memory, max(least, at_end))
    # On threads the model takes one batch at a time, so one task gets the whole budget.
    together = min(executor.per_machine, budget // least) if far else 1
    slots = executor.workers * together // executor.per_machine if far else 1
    room = int(budget / _SLACK) // together - fixed - footprint.least
    ahead = min((room - least_buffers) // 32, _MOST_AHEAD) if footprint.blocks else 0
    room -= 3 * ahead

    def needed(tiles: Tiles) -> int:
        return tiles.buffers(far) + footprint.all_held(tiles.band(batch_size))

    for i, tiles in enumerate(groups):
        whole, everywhere = tiles, range(len(tiles.most))
        share = room - sum(other.buffers(far) for other in (*groups[:i], *smallest[i + 1 :]))
        across = [axis for axis in everywhere if axis != tiles.slide]
        while needed(tiles) > share and (axis := _next_axis(tiles, across, far, share)) is not None:
            tiles = tiles.split(axis)
        if tiles.buffers(far) > share:
            tiles = min(whole, smallest[i], key=lambda t: t.buffers(far))
        ground = footprint.window * len(tiles.lead.output.placement)
        wanted = max(2 * slots if slots > 1 else 1, ground // _LARGEST_FAR_TASK) if far else 1
        while len(tiles) < wanted and (axis := tiles.longest(everywhere)) is not None:
            tiles = tiles.split(axis)
        groups[i] = tiles
    buffers = sum(tiles.buffers(far) for tiles in groups)
    band = groups[0].band(batch_size)
    cache = max(min(footprint.all_held(band), room - buffers), 0)
    used = fixed + footprint.least + buffers + cache + 3 * ahead
    memory = min(max(int(_MOST_SLACK * used) * together, at_end), budget)
    return Schedule(groups, slots, cache + ahead, ahead, band, memory)


def _next_axis(tiles: Tiles, across: Sequence[int], far: bool, share: int) -> int | None:
    """The axis to split to save memory. Length along the slide axis is free, unless all of it is held."""
    if tiles.lead.output.per_point and tiles.buffers(far) <= share:
        return None  # Scattered points are no closer together in a shorter task.
    holds_all = not tiles.lead.blend.ordered or (far and not tiles.stored)
    return tiles.longest([*across, tiles.slide] if holds_all else across)
