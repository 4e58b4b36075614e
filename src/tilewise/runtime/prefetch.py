"""Overlapping one step of a job with the next."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from typing import Any, Protocol, Self, TypeVar

from tilewise.runtime.forks import PerProcess

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

#: For reads, which mostly wait. A read never waits for other work in this pool.
READERS = PerProcess(partial(ThreadPoolExecutor, 32, "tilewise-read"))

_MOST_AHEAD = 64


class Pending(Protocol[T_co]):
    """Work whose reads have started. `cost` is the bytes that starting it brought into memory."""

    @property
    def cost(self) -> int: ...

    def finish(self) -> T_co: ...


def look_ahead(started: Iterable[Pending[T]], budget: int) -> Iterator[T]:
    """Finish each item in turn, having started later ones until their reads come to `budget` bytes."""
    queue: deque[Pending[T]] = deque()
    ahead = 0
    for item in started:
        ahead += item.cost if queue else 0
        queue.append(item)
        while queue and (ahead >= budget or len(queue) > _MOST_AHEAD):
            yield queue.popleft().finish()
            ahead -= queue[0].cost if queue else 0
    while queue:
        yield queue.popleft().finish()


class Background:
    """A thread that runs calls in order, one at a time, while the caller prepares the next.

    A call's exception comes out of the next `submit`, or of leaving the `with` block.
    """

    def __init__(self, enabled: bool = True) -> None:
        self._pool = ThreadPoolExecutor(1, "tilewise-stage") if enabled else None
        self._running: Future[Any] | None = None

    def submit(self, fn: Callable[..., Any], *args: Any) -> None:
        self.wait()
        if self._pool is None:
            (done := Future[Any]()).set_result(fn(*args))
            self._running = done
        else:
            self._running = self._pool.submit(copy_context().run, fn, *args)

    def wait(self) -> Any:
        running, self._running = self._running, None
        return running and running.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        try:
            if kind is None:
                self.wait()
        finally:
            # A write must not outlive its job, which holds the lock on the output.
            if self._pool is not None:
                self._pool.shutdown()


def one_ahead(items: Iterator[T], thread: Background) -> Iterator[T]:
    """`items`, each made on `thread` while the one before is in use. None ends them."""
    thread.submit(next, items, None)
    while (item := thread.wait()) is not None:
        thread.submit(next, items, None)
        yield item
