"""Cutting cascades into stages, each with as many levels as the budget holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tilewise.engine.options import Options
from tilewise.engine.plans import Plan
from tilewise.engine.stages import Stage, peak_memory
from tilewise.geometry.boxes import box_size
from tilewise.jobs.downsample.cascade import Cascade, Pass, memory_order
from tilewise.runtime.budget import settle_budget

#: Reading less than this at a time costs calls, and reading more spills out of the processor's cache.
_READ_BYTES = 2**23
#: A task with more source than this under it takes no further level, so that little is lost to a crash.
_TASK_BYTES = 2**32


@dataclass(frozen=True)
class Work:
    """The stages of some cascades, and the bytes that they decode from the sources."""

    stages: list[Stage]
    bytes_read: int

    def plan(self, name: str, options: Options, written: int, details: Any, at_end: int = 0) -> Plan:
        tasks, memory = sum(stage.count or 0 for stage in self.stages), peak_memory(self.stages, options)
        return Plan(name, tasks, self.bytes_read, written, max(memory, at_end), details)


def plan_work(cascades: Sequence[Cascade], options: Options, name: str, at_end: int = 0) -> Work:
    """Cut each cascade into stages that fit the budget. `at_end` is what finishing the output needs."""
    cascades = [cascade for cascade in cascades if box_size(cascade.cells)]
    single = [c.part(start, 1) for c in cascades for start in range(max(len(c.steps), 1))]
    least = max((Pass.of(c, c.nesting(), 0).memory for c in single), default=0)
    budget = settle_budget(options.memory, max(least, at_end))
    stages, bytes_read = [], 0
    for cascade in cascades:
        start = 0
        while start < max(len(cascade.steps), 1):
            run = _deepest(cascade, start, budget, options)
            title, tasks = f"{name}, from level {start}" if start else name, run.nesting.tasks
            cells = box_size(run.cascade.cells)
            stages.append(Stage(title, tasks, run, len(tasks), cells, "cell", run.memory))
            if start == 0:
                bytes_read += run.nesting.cells_decoded * cascade.source.dtype.itemsize
            start += max(len(run.cascade.steps), 1)
    return Work(stages, bytes_read)


def _deepest(cascade: Cascade, start: int, budget: int, options: Options) -> Pass:
    """The stage from level `start`, with all the levels that fit and still leave tasks for every worker."""
    executor, size = options.executor, cascade.source.dtype.itemsize
    first = cascade.part(start, 1)
    # Fewer tasks at once may be worth it, if each then holds enough to decode its chunks only once.
    counts = {executor.per_machine >> halvings for halvings in range(executor.per_machine.bit_length())}
    choices = [(_widest(first, budget // n, executor.workers), n) for n in counts]
    fitting = [(run, n) for run, n in choices if n == 1 or run.memory * n <= budget]
    run, together = min(fitting, key=lambda choice: choice[0].nesting.cells_decoded * (1 + 1 / choice[1]))
    small = box_size(first.cells) * size <= _READ_BYTES
    enough = 1 if small else min(4 * executor.workers, len(run.nesting.tasks))
    for count in range(2, len(cascade.steps) - start + 1):
        deeper = cascade.part(start, count)
        wider = Pass(deeper, deeper.nesting(run.nesting.seed), run.piece)
        tasks = len(wider.nesting.tasks)
        too_few = tasks < enough and executor.workers > 1
        if wider.memory * together > budget or too_few or box_size(first.cells) * size > _TASK_BYTES * tasks:
            break
        run = wider
    return run


def _widest(cascade: Cascade, budget: int, workers: int) -> Pass:
    """One step, in tiles that are worth a task and cut as few chunks as `budget` allows."""
    nesting, size = cascade.nesting(), cascade.source.dtype.itemsize
    best = Pass.of(cascade, nesting, 0)
    while fitting := [p for p in best.better_aligned() if p.memory <= budget]:
        best = min(fitting, key=lambda p: (p.nesting.cells_decoded, p.memory))
    array = cascade.source.array
    order: Any = [range(len(cascade.cells))] if array is None else [[a] for a in memory_order(array)[::-1]]
    share = box_size(cascade.cells) * size // (4 * workers)
    if cascade.in_place:
        return Pass.of(cascade, best.nesting.grown(min(max(share, _READ_BYTES), 2**27) // size, order), 0)
    read_bytes = _READ_BYTES
    while read_bytes:
        roomy = Pass.of(cascade, best.nesting.grown(min(share, read_bytes) // size, order), read_bytes)
        if roomy.memory <= budget:
            return roomy
        read_bytes //= 2
    return best
