"""Stages of tasks, and the one loop that runs them."""

import hashlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import numpy as np

from tilewise.engine.options import Options
from tilewise.runtime.progress import progress_bar
from tilewise.runtime.receipts import advance, units_done
from tilewise.storage.outputs.base import Output
from tilewise.storage.outputs.memory import MemoryOutput
from tilewise.storage.outputs.scratch import Scratch


@dataclass(frozen=True)
class Stage:
    """A lazy sequence of picklable tasks, each owning whole shards, and the function that runs one.

    Attributes:
        count: The number of tasks, if it is known.
        run: Calls `runtime.receipts.advance` as it goes, so that `done` comes to `units`. It may return a value.
        memory: The most bytes that one running task holds.
        reserved: Bytes that the driver holds meanwhile.
        serial: Whether only one task may run at a time.
        collect: Is given the tasks' values on the driver, as they come. It may return stages to run next.
        ordered: Whether values come in the order of the tasks.
        keep: Whether values survive a kill. Each is then a small dict of arrays, and a resumed job gets it back
            without running its task. A task is known by its `repr`, so one that a new budget cuts differently
            runs again, and must give its value although its shards may exist.
    """

    name: str
    tasks: Iterable[Any]
    run: Callable[[Any], Any]
    count: int | None
    units: int | None
    unit: str
    memory: int
    _: KW_ONLY
    done: int = 0
    reserved: int = 0
    serial: bool = False
    collect: Callable[[Iterator[Any]], Sequence["Stage"] | None] | None = None
    ordered: bool = False
    keep: bool = False

    def at_once(self, options: Options) -> tuple[int, int]:
        """How many of the tasks run at a time: on one machine, and on all together."""
        here, everywhere = options.slots(self.memory, self.reserved)
        most = 1 if self.serial else self.count or everywhere
        return min(here, most), min(everywhere, most)


def peak_memory(stages: Iterable[Stage], options: Options) -> int:
    """The most bytes that the stages hold on one machine."""
    return max((stage.reserved + stage.memory * stage.at_once(options)[0] for stage in stages), default=0)


@dataclass(frozen=True)
class _Keeping:
    """Runs a task and stores its value, unless an earlier run has. Workers do this, so the driver never waits."""

    stage: str
    run: Callable[[Any], Any]
    scratch: Scratch

    def __call__(self, task: Any) -> dict[str, np.ndarray]:
        key = hashlib.blake2b(repr((self.stage, task)).encode(), digest_size=16).hexdigest()
        value: dict[str, Any] | None = self.scratch.kept(key)
        if value is None:
            value = {**self.run(task), "_units": units_done()}
            self.scratch.keep(key, value)
        else:
            advance(int(value["_units"]))
        return {name: np.asarray(array) for name, array in value.items() if name != "_units"}


def run_stages(stages: Sequence[Stage], options: Options, output: Output | MemoryOutput) -> None:
    """Run the stages in turn, and commit `output`. It is not touched until they are known to pickle."""
    if output.finished:
        return
    executor = options.executor
    receive = output.receive if isinstance(output, MemoryOutput) else None

    def prepared(stage: Stage) -> tuple[Stage, Callable[[Any], Any]]:
        keeps = stage.keep and output.scratch.durable
        run = _Keeping(stage.name, stage.run, output.scratch) if keeps else stage.run
        return stage, executor.prepare(run)

    waiting = list(map(prepared, stages))
    with output.writing():
        while waiting:
            stage, fn = waiting.pop(0)
            _, slots = stage.at_once(options)
            values = partial(executor.map, fn, stage.tasks, slots=slots, ordered=stage.ordered)
            bar = progress_bar(options.progress, stage.name, stage.units, stage.unit, stage.done)
            with bar, closing(values(report=bar.update, receive=receive)) as done:
                later = stage.collect(done) if stage.collect else None
                deque(done, maxlen=0)  # The tasks run only as their values are taken.
            waiting[:0] = map(prepared, later or ())
