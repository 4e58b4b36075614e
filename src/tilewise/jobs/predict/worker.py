"""Running one task of a prediction: reading, the model and writing, side by side."""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tilewise.geometry.boxes import Box, box_size
from tilewise.jobs.batches.batch import Batch
from tilewise.jobs.predict.assembly import Signature, StitchedOutput, require_signature
from tilewise.jobs.predict.tasks import OwnedBoxes, windows_around
from tilewise.jobs.windows.placement import Placement
from tilewise.jobs.windows.reader import WindowReader
from tilewise.models.runner import Outputs, Runner
from tilewise.runtime.forks import PerProcess
from tilewise.runtime.prefetch import Background, look_ahead, one_ahead
from tilewise.runtime.receipts import advance
from tilewise.storage.sources.base import Sink
from tilewise.storage.sources.cache import BlockCache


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

    def start(self, batch: Batch) -> Callable[[], Outputs]:
        index = batch.index
        with blaming("prepare", batch._placement, index):
            inputs = batch.data if self.prepare is None else self.prepare(batch)
        with blaming("the model", batch._placement, index):
            return self.runner.start(inputs)


class _Unfinished:
    """Which of the shards in a task's box of one output are still to be written."""

    def __init__(self, output: StitchedOutput, sink: Sink, box: Box) -> None:
        axes, dims = output.geometry.stitched_axes, list(output.finisher.sizes)
        self._axes = list(axes.values())
        spans = dict(zip(output.geometry.dims, box, strict=True))
        shard = dict(zip(dims, sink.shard, strict=True))
        self._starts = np.array([spans[dim].start for dim in axes])
        self._units = np.array([shard[dim] for dim in axes])
        stored = sink.stored(output.finisher.box(box))
        if stored is None or not stored.any():
            # The whole box is one unfinished unit.
            self._units = np.array([spans[dim].stop for dim in axes]) - self._starts
            todo = np.ones([1] * len(axes), bool)
        else:
            todo = np.moveaxis(~stored, [dims.index(dim) for dim in axes], range(len(axes)))
            todo = np.asarray(todo.reshape(*todo.shape[: len(axes)], -1).any(axis=-1))
        # A summed-area table, so that the unfinished shards under a window are counted from its corners.
        self._sums = np.pad(todo, [(1, 0)] * todo.ndim).astype(np.int64)
        for axis, dim in enumerate(axes):
            np.cumsum(self._sums, axis, out=self._sums)
            used = np.flatnonzero(todo.any(axis=tuple(a for a in range(todo.ndim) if a != axis)))
            first, last = (used[0], used[-1] + 1) if used.size else (0, 0)
            start, unit = spans[dim].start, int(self._units[axis])
            spans[dim] = slice(start + int(first) * unit, min(start + int(last) * unit, spans[dim].stop))
        #: The box around them.
        self.box: Box = tuple(spans.values())

    def touched_by(self, index: np.ndarray, origins: np.ndarray) -> np.ndarray:
        starts = np.array([along.origins(index, origins) for along in self._axes]).T - self._starts
        stops = starts + [along.cells.size for along in self._axes]
        ends = np.clip([starts // self._units, -(-stops // self._units)], 0, np.array(self._sums.shape) - 1)
        axes = range(len(self._axes))
        corners = itertools.product((0, 1), repeat=len(axes))
        counts = [(-1) ** sum(c) * self._sums[tuple(ends[1 - c[a], :, a] for a in axes)] for c in corners]
        return np.greater(sum(counts), 0)


@dataclass
class Worker:
    """The function that runs a prediction's tasks.

    Attributes:
        first: The outputs for the first windows, which planning has already computed.
        threaded: Whether batches are cut on a thread of their own.
        remote: Whether tasks run in other processes, maybe several at once on one copy of this.
    """

    model: Model
    reader: WindowReader
    stitched: Sequence[StitchedOutput]
    sinks: Mapping[Hashable, Sink]
    signature: Signature
    first: Outputs | None
    batch_size: int
    threaded: bool
    remote: bool
    _turn: PerProcess[Any] = field(default_factory=lambda: PerProcess(threading.Lock))

    @property
    def placement(self) -> Placement:
        return self.reader.placement

    def __call__(self, task: OwnedBoxes) -> None:
        own = [output for output in self.stitched if output.name in task]
        todo = {p.name: _Unfinished(p, self.sinks[p.name], task[p.name]) for p in own}
        stitched = [p for p in self.stitched if p.name in todo and box_size(todo[p.name].box)]
        with Background("write") as writer, Background("cut" if self.threaded else None) as cutter:
            canvases = [p.canvas(self.sinks[p.name], todo[p.name].box, True, writer) for p in stitched]
            for index, outputs in self._outputs(self._windows(stitched, task, todo), cutter):
                origins = self.placement.origins(index)
                for output, canvas in zip(stitched, canvases, strict=True):
                    canvas.add(index, origins, outputs[output.geometry.key])
                advance(len(index))
            for canvas in canvases:
                canvas.close()

    def _windows(
        self, stitched: Sequence[StitchedOutput], task: OwnedBoxes, todo: Mapping[Hashable, _Unfinished]
    ) -> Iterator[np.ndarray]:
        """In order, the windows that touch an unfinished shard."""
        for index in windows_around(stitched, task):
            origins = self.placement.origins(index)
            wanted = np.any([todo[p.name].touched_by(index, origins) for p in stitched], axis=0)
            advance(len(index) - int(wanted.sum()))
            yield index[wanted]

    def _outputs(
        self, windows: Iterator[np.ndarray], cutter: Background
    ) -> Iterator[tuple[np.ndarray, Outputs]]:
        known = len(next(iter(self.first.values()))) if self.first else 0
        fresh = np.empty(0, np.int64)
        for index in windows:
            old, fresh = np.split(index, [np.searchsorted(index, known)])
            if self.first and len(old):
                yield old, (self.first if len(old) == known else {k: v[old] for k, v in self.first.items()})
            if len(fresh):
                break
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
                require_signature(outputs := wait(), len(index), self.signature)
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
        with self._turn.get(), self.model.runner.ready():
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
