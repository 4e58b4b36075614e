"""Tasks on the user's Dask cluster."""

import asyncio
import os
import socket
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any

from tilewise.runtime.executors.base import GRACE, Packed, Remote, settle
from tilewise.runtime.extras import require
from tilewise.runtime.machine import share_cores
from tilewise.runtime.shipping import forget, work
from tilewise.runtime.surroundings import require_fit
from tilewise.runtime.warning import ignoring

distributed = require("distributed", "dask")


def _this_process() -> tuple[str, int]:
    return socket.gethostname(), os.getpid()


def tilewise_task(token: str, payload: bytes, task: bytes, reads_cluster: bool, driver: Any) -> bytes | None:
    worker = distributed.get_worker()
    # The share is the whole process's, and would outlast the job in the user's own.
    if _this_process() != driver:
        share_cores(worker.state.nthreads)
    # Dask cannot interrupt a task. It marks one that was cancelled, or whose client has gone.
    own = worker.state.tasks.get(worker.get_current_task())
    if reads_cluster:  # A lost chunk is computed again, and must find a free thread while we wait for it.
        distributed.secede()
    return work(token, lambda: payload, task, lambda: own is None or own.state == "cancelled")


async def _leave(token: str) -> None:
    deadline = time.monotonic() + GRACE
    while forget(token) and time.monotonic() < deadline:
        await asyncio.sleep(0.02)


class Dask(Remote):
    name = "dask"

    def __init__(self, workers: int | None, client: Any) -> None:
        try:
            self._client = client or distributed.default_client()
        except ValueError:
            raise RuntimeError(
                'executor="dask" needs a connected cluster. First run `distributed.Client(address)`, or '
                "`distributed.Client()` for one on this machine."
            ) from None
        hosts: Counter[str] = Counter()
        for address, threads in self._client.nthreads().items():
            hosts[address.rpartition(":")[0]] += threads
        # An adaptive cluster has no workers until it has tasks.
        self.workers = workers or max(hosts.total(), 1)
        self.per_machine = min(self.workers, max(hosts.values(), default=1))
        self.queues = self.workers >= hosts.total()

    def prepare(self, fn: Callable[[Any], Any]) -> Packed:
        packed = super().prepare(fn)
        self.queues &= not packed.futures  # Tasks that have left the thread pool make no other one wait.
        return packed

    def require_reach(self, prepared: Sequence[Packed], written: Sequence[str]) -> None:
        def ask(inspect: Any) -> Any:
            return self._client.run(inspect, on_error="ignore")  # A worker that is lost gets no tasks.

        require_fit(ask, [path for packed in prepared for path in packed.paths], written)

    @contextmanager
    def _connect(self, packed: Packed) -> Iterator[Callable[[bytes], Future[Any]]]:
        client, running = self._client, dict[Any, str | None]()
        list(distributed.as_completed(packed.futures, loop=client.loop))  # `wait` needs a default client.
        # The scheduler keeps a task's arguments, so this needs no worker yet and outlives any. Scattered
        # data would do neither. It is sent once, which is all that Dask's warning asks for.
        with ignoring("Sending large graph"):
            payload = client.submit(bytes, packed.payload, pure=False)

        # Left to itself, the scheduler gives tasks to the workers that hold the payload, and idle ones steal them late.
        threads = client.nthreads()

        def submit(task: bytes) -> Future[Any]:
            future: Future[Any] = Future()
            arguments = packed.token, payload, task, bool(packed.futures), _this_process()
            busy = Counter(running.copy().values())
            idlest = min(threads, key=lambda address: busy[address] / threads[address], default=None)
            where = {} if packed.futures or not idlest else {"workers": [idlest], "allow_other_workers": True}
            theirs = client.submit(tilewise_task, *arguments, pure=False, **where)
            running[theirs] = idlest

            def finish(done: Any) -> None:
                running.pop(done, None)
                settle(future, done.result)

            theirs.add_done_callback(finish)
            return future

        try:
            yield submit
        finally:
            with suppress(Exception):  # If the cluster has gone, the job's own error says so.
                client.cancel([*running.copy(), payload])
                client.run(_leave, packed.token, on_error="ignore")
