"""Feeding a model batches of windows, while the next are read and cut."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from tilewise.engine.copying import Copies
from tilewise.jobs.batches.batch import Batch
from tilewise.jobs.windows.layout.placement import Placement
from tilewise.jobs.windows.reading.decodes import worst
from tilewise.jobs.windows.reading.footprint import Footprint
from tilewise.jobs.windows.reading.reader import WindowReader
from tilewise.jobs.windows.reading.routes import as_if_copied, heavy, in_own_order, rerouted
from tilewise.models.runner import Outputs, Runner
from tilewise.runtime.budget import settle_budget
from tilewise.runtime.forks import PerProcess
from tilewise.runtime.prefetch import Background, look_ahead, one_ahead, read_ahead
from tilewise.storage.sources.cache import BlockCache

# Handing a smaller batch from one thread to another costs more than cutting it.
LEAST_THREADED_BATCH = 2**19
First = tuple[np.ndarray, Outputs]


@contextmanager
def blaming(what: str, placement: Placement, index: np.ndarray) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"Raised by {what}, for {placement.name_windows(index)}.")
        raise


@dataclass
class Model:
    """The user's `prepare` and model."""

    runner: Runner
    prepare: Callable[[Batch], Any] | None
    #: The batches, and their outputs, that it holds besides those which go in and come out.
    spare: ClassVar[int] = 0

    def ready(self) -> AbstractContextManager[Any]:
        """Calls to `start` go inside this."""
        return self.runner.ready()

    def settings(self) -> dict[str, Any]:
        """What resuming compares."""
        return {}

    def start(self, batch: Batch) -> Callable[[], Outputs]:
        index = batch.index
        with blaming("prepare", batch._placement, index):
            inputs = batch.data if self.prepare is None else self.prepare(batch)
        with blaming("the model", batch._placement, index):
            return self.runner.start(inputs)


def reader_in_order(source: Footprint, n: int, held: int, copies: Copies) -> tuple[WindowReader, int, float]:
    """For tasks that go through the windows in order, `n` at a time, and hold `held` bytes besides their reading.

    Returns it, the bytes of a task, and how often a chunk is decoded. Any copy that it needs is added to `copies`.
    """
    options, large = copies.options, heavy(source, copies.options)
    budget = settle_budget(options.memory, (held + as_if_copied(source, large).least) * 5 // 4)
    together = 1 if options.executor.shares_memory else options.slots((held + source.least) * 5 // 4)[0]
    room = max((budget // together * 4 // 5 - held) * 3 // 4, 0)
    ahead, decoding = read_ahead(room)
    found = in_own_order(source, room - decoding, n)
    routed = rerouted(source, found, large if held + source.least > budget else [], copies, room - decoding)
    footprint = routed or source
    cache = max(min(room - decoding, footprint.everything), sum(map(footprint.block, footprint.blocks)))
    memory = (held + footprint.least) * 5 // 4 + cache + min(decoding, cache)
    return (
        WindowReader(footprint, BlockCache(cache), ahead, source.placement),
        memory,
        1.0 if routed else worst(found),
    )


@dataclass
class Feeder:
    """
    Attributes:
        check: Is given each batch's outputs and its length, and raises if they will not do.
        first: The first windows that go to the model, and their outputs, which planning has already computed.
        threaded: Whether batches are cut on a thread of their own.
        remote: Whether tasks run in other processes, maybe several at once on one copy of this.
        once: Whether there is only one task, so that `first` need not be kept.
    """

    model: Model
    reader: WindowReader
    check: Callable[[Outputs, int], None] | None
    first: First | None
    batch_size: int
    threaded: bool
    remote: bool
    once: bool = False
    _turn: PerProcess[Any] = field(default_factory=lambda: PerProcess(threading.Lock))

    @property
    def placement(self) -> Placement:
        return self.reader.placement

    def cutter(self) -> Background:
        return Background("cut" if self.threaded else None)

    def outputs(
        self, windows: Iterator[np.ndarray], cutter: Background
    ) -> Iterator[tuple[np.ndarray, Outputs]]:
        done, outputs = self.first or (np.empty(0, np.int64), {})
        self.first = None if self.once else self.first
        fresh = np.empty(0, np.int64)
        for index in windows:
            old, fresh = np.split(index, [np.searchsorted(index, done.max(initial=-1), "right")])
            if len(old) == len(done) > 0:
                yield old, outputs
            elif len(old):
                yield old, {key: values[np.searchsorted(done, old)] for key, values in outputs.items()}
            if len(fresh):
                break
        del outputs
        reader = self.reader
        # Several tasks may run on this one copy, and each was planned with a cache of its own.
        if self.remote:
            reader = WindowReader(
                reader.footprint, BlockCache(reader.cache.memory), reader.ahead, reader.placement
            )
        started = map(reader.start, _in_batches(fresh, windows, self.batch_size))
        yield from self._through_model(one_ahead(look_ahead(started, reader.ahead), cutter))

    def _through_model(self, batches: Iterator[Batch]) -> Iterator[tuple[np.ndarray, Outputs]]:
        running: deque[tuple[np.ndarray, Callable[[], Outputs]]] = deque()

        def oldest() -> tuple[np.ndarray, Outputs]:
            index, wait = running.popleft()
            with blaming("the model", self.placement, index):
                outputs = wait()
                if self.check is not None:
                    self.check(outputs, len(index))
            return index, outputs

        for batch in batches:
            running.append((batch.index, self._start(batch)))
            if len(running) > self.model.runner.ahead:
                yield oldest()
        while running:
            yield oldest()

    def _start(self, batch: Batch) -> Callable[[], Outputs]:
        if not self.remote:
            return self.model.start(batch)
        # A worker's threads share the model, which may reuse its output buffer for the next of them.
        with self._turn.get(), self.model.ready():
            outputs = {key: values.copy() for key, values in self.model.start(batch)().items()}
        return lambda: outputs


def _in_batches(first: np.ndarray, rest: Iterator[np.ndarray], n: int) -> Iterator[np.ndarray | range]:
    held: np.ndarray | None = first
    while held is not None:
        more = next(rest, None)
        full = len(held) if more is None else len(held) - len(held) % n
        for at in range(0, full, n):
            index = held[at : min(at + n, full)]
            consecutive = index[-1] - index[0] + 1 == len(index)
            yield range(int(index[0]), int(index[-1]) + 1) if consecutive else index
        held = None if more is None else np.concatenate([held[full:], more])
