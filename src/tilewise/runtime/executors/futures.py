"""Tasks on any `concurrent.futures.Executor`.

Its workers cannot be addressed, so a task goes without the function, and again with it if the worker asks.
"""

import concurrent.futures
import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, wait
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

from threadpoolctl import ThreadpoolController

from tilewise.runtime.executors.base import GRACE, Packed, Remote, settle
from tilewise.runtime.machine import cpu_count, share_cores
from tilewise.runtime.shipping import work


@lru_cache(1)
def _libraries(token: str) -> Any:
    return ThreadpoolController()


def _work_nearby(marker: str, cores: int, token: str, fetch: Any, task: bytes) -> bytes | None:
    """On the driver's machine, a task knows its share of the cores, and stops when `marker` is removed."""
    share_cores(cores)
    try:
        with _libraries(token).limit(limits=cores):
            return work(token, fetch, task, lambda: not os.path.exists(marker))
    finally:
        share_cores(None)  # The pool is the user's, and goes on to other work.


class Futures(Remote):
    queues = False

    def __init__(self, workers: int | None, pool: concurrent.futures.Executor) -> None:
        self._pool, self.name = pool, type(pool).__name__
        self.workers = self.per_machine = workers or getattr(pool, "_max_workers", None) or cpu_count()

    @contextmanager
    def _connect(self, packed: Packed) -> Iterator[Callable[[bytes], Future[Any]]]:
        marker = tempfile.mkdtemp(prefix="tilewise-")
        run: Any = work
        if isinstance(self._pool, ProcessPoolExecutor):
            run = partial(_work_nearby, marker, max(1, cpu_count() // self.workers))
        running: set[Future[Any]] = set()

        def send(fetch: Any, task: bytes) -> Future[Any]:
            running.add(theirs := self._pool.submit(run, packed.token, fetch, task))
            theirs.add_done_callback(running.discard)
            return theirs

        def finish(first: Future[Any], task: bytes) -> Any:
            if (answer := first.result()) is None and os.path.exists(marker):
                return send(partial(bytes, packed.payload), task).result()
            return answer

        def submit(task: bytes) -> Future[Any]:
            future: Future[Any] = Future()
            outcome = partial(finish, send(None, task), task)
            threading.Thread(target=settle, args=(future, outcome), daemon=True).start()
            return future

        try:
            yield submit
        finally:
            os.rmdir(marker)
            wait([theirs for theirs in running.copy() if not theirs.cancel()], GRACE)
