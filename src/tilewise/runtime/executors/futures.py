"""Tasks on any `concurrent.futures.Executor`.

Its workers cannot be addressed, so a task goes without the function, and again with it if the worker asks.
"""

import concurrent.futures
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Any

from tilewise.runtime.budget import cpu_count
from tilewise.runtime.executors.base import Packed, Remote, settle
from tilewise.runtime.shipping import work


class Futures(Remote):
    queues = False

    def __init__(self, workers: int | None, pool: concurrent.futures.Executor) -> None:
        self._pool, self.name = pool, type(pool).__name__
        self.workers = self.per_machine = workers or getattr(pool, "_max_workers", None) or cpu_count()

    @contextmanager
    def _connect(self, packed: Packed) -> Iterator[Callable[[bytes], Future[Any]]]:
        over = threading.Event()

        def run(task: bytes) -> Any:
            for fetch in (None, partial(bytes, packed.payload)):
                if not over.is_set() and (
                    answer := self._pool.submit(work, packed.token, fetch, task).result()
                ):
                    return answer

        def submit(task: bytes) -> Future[Any]:
            future: Future[Any] = Future()
            threading.Thread(target=settle, args=(future, partial(run, task)), daemon=True).start()
            return future

        try:
            yield submit
        finally:
            over.set()
