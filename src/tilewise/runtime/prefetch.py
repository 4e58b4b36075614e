"""Overlapping one step of a job with the next."""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, Self, TypeVar

from tilewise.runtime.forks import PerProcess
from tilewise.runtime.machine import cpu_count

T = TypeVar("T")


#: For reads, which mostly wait. A read never waits for other work in this pool.
READERS = PerProcess(partial(ThreadPoolExecutor, 32, "tilewise-read"))

#: For reads that keep a core busy. glibc keeps freed memory for each thread, so more would only cost memory.
DECODERS = PerProcess(lambda: ThreadPoolExecutor(cpu_count(), "tilewise-decode"))

# Threads are used again, each in one role: glibc would give every new one an arena, and keep its freed batches there.
_IDLE: PerProcess[dict[str | None, list[ThreadPoolExecutor]]] = PerProcess(partial(defaultdict, list))

_CORES = PerProcess(lambda: (cpu_count(), ThreadPoolExecutor(cpu_count(), "tilewise-kernel")))
_LEAST_SHARE = 2**20
_MOST_STARTED = 64


@dataclass(slots=True)
class Pending(Generic[T]):
    """Work whose reads have started. `finish` waits for its result, and `cost` is the bytes that it adds to memory."""

    finish: Callable[[], T]
    cost: int = 0


def look_ahead(started: Iterable[Pending[T]], budget: int) -> Iterator[T]:
    """Finish each item in turn, having started later ones until their reads come to `budget` bytes."""
    queue: deque[Pending[T]] = deque()
    ahead = 0
    for item in started:
        ahead += item.cost if queue else 0
        queue.append(item)
        while queue and (ahead >= budget or len(queue) > _MOST_STARTED):
            yield queue.popleft().finish()
            ahead -= queue[0].cost if queue else 0
    while queue:
        yield queue.popleft().finish()


class Gate:
    """Lets work start while the bytes of what is running come to at most `most`. One may always run."""

    def __init__(self) -> None:
        self._running, self._changed = 0, threading.Condition()

    def run(self, cost: int, most: int, fn: Callable[..., T], *args: Any) -> T:
        with self._changed:
            self._changed.wait_for(lambda: not self._running or self._running + cost <= most)
            self._running += cost
        try:
            return fn(*args)
        finally:
            with self._changed:
                self._running -= cost
                self._changed.notify_all()


class Background:
    """A thread that runs calls in order, one at a time, while the caller prepares the next.

    A call's exception comes out of the next `submit`, or of leaving the `with` block. With no `role`, calls
    run at once, on the caller's thread.
    """

    def __init__(self, role: str | None) -> None:
        self._role = role
        self._running: Future[Any] | None = None
        self._pool: ThreadPoolExecutor | None = None
        if role is not None:
            try:
                self._pool = _IDLE.get()[role].pop()
            except IndexError:
                self._pool = ThreadPoolExecutor(1, f"tilewise-{role}")

    def submit(self, fn: Callable[..., Any], *args: Any) -> None:
        self.wait()
        if self._pool is None:
            (done := Future[Any]()).set_result(fn(*args))
            self._running = done
        else:
            self._running = self._pool.submit(copy_context().run, fn, *args)

    def wait(self) -> Any:
        result = self._running and self._running.result()
        self._running = None
        return result

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        try:
            if kind is None:
                self.wait()
        finally:
            # A write must not outlive its job, which holds the lock on the output.
            if self._pool is not None:
                wait([self._running] if self._running else [])
                _IDLE.get()[self._role].append(self._pool)


def one_ahead(items: Iterator[T], thread: Background) -> Iterator[T]:
    """`items`, each made on `thread` while the one before is in use. None ends them."""
    thread.submit(next, items, None)
    while (item := thread.wait()) is not None:
        thread.submit(next, items, None)
        yield item


def in_order(fn: Callable[[Any], T], items: Iterable[Any], at_once: int) -> Iterator[T]:
    """`fn` of each item, with `at_once` of them under way on the cores."""
    running: deque[Future[T]] = deque()
    try:
        for item in items:
            if len(running) == at_once:
                yield running.popleft().result()
            running.append(DECODERS.get().submit(copy_context().run, fn, item))
        while running:
            yield running.popleft().result()
    finally:
        wait([future for future in running if not future.cancel()])


def side_by_side(
    fn: Callable[[Any], None], items: Sequence[Any], waits: bool = False, deep: bool = False
) -> None:
    """Call `fn` on each, on every core. A job's own threads keep the cores busy already, and call it in turn.

    There are two exceptions. In both, the caller runs the calls that no thread has started, so it never waits for a
    pool that is full of its like.

    Args:
        waits: The calls mostly wait for a server, and go to many threads.
        deep: They belong to a read so large that a budget may hold only one, and go to the cores.
    """
    if len(items) > 1 and (waits or deep):
        started = [
            (READERS if waits else DECODERS).get().submit(copy_context().run, fn, item) for item in items
        ]
        try:
            for item, future in zip(items[::-1], started[::-1], strict=True):
                fn(item) if future.cancel() else future.result()
        finally:
            wait([future for future in started if not future.cancel()])
        return
    alone = len(items) < 2 or threading.current_thread().name.startswith("tilewise")
    deque(map(fn, items) if alone else in_order(fn, items, len(items)), maxlen=0)


def cores_for(nbytes: int) -> int:
    """Among how many threads to share a kernel's work on so many bytes."""
    if nbytes < 2 * _LEAST_SHARE or threading.current_thread().name.startswith("tilewise"):
        return 1
    return min(_CORES.get()[0], nbytes // _LEAST_SHARE)


def all_at_once(calls: Sequence[Callable[[], Any]]) -> None:
    """For kernels that share one piece of work. The caller's thread takes the first, and they wait behind no read."""
    running = [_CORES.get()[1].submit(call) for call in calls[1:]]
    try:
        calls[0]()
    finally:
        wait(running)
    for future in running:
        future.result()
