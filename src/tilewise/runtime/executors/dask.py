"""Tasks on the user's Dask cluster."""

from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

from tilewise.runtime.executors.base import Packed, Remote, settle
from tilewise.runtime.extras import require
from tilewise.runtime.shipping import work

distributed = require("distributed", "dask")


def tilewise_task(token: str, payload: bytes, task: bytes, reads_cluster: bool) -> bytes | None:
    if reads_cluster:  # A lost chunk is computed again, and must find a free thread while we wait for it.
        distributed.secede()
    return work(token, lambda: payload, task)


class Dask(Remote):
    name = "dask"

    def __init__(self, workers: int | None, client: Any) -> None:
        try:
            self._client = client or distributed.default_client()
        except ValueError:
            raise RuntimeError(
                'executor="dask" needs a connected cluster. First run `client = distributed.Client(address)`, '
                "or `distributed.Client()` for one on this machine."
            ) from None
        hosts: Counter[str] = Counter()
        for address, threads in self._client.nthreads().items():
            hosts[address.rpartition(":")[0]] += threads
        # An adaptive cluster has no workers until it has tasks.
        self.workers = workers or max(hosts.total(), 1)
        self.per_machine = min(self.workers, max(hosts.values(), default=1))
        self.queues = self.workers >= hosts.total()

    @contextmanager
    def _connect(self, packed: Packed) -> Iterator[Callable[[bytes], Future[Any]]]:
        client, running = self._client, set()
        distributed.wait(packed.futures)
        if len(packed.payload) > 2**20:
            payload = client.scatter([packed.payload], broadcast=True, hash=False)[0]
        else:  # The scheduler keeps this one, so it outlives any worker.
            payload = client.submit(bytes, packed.payload, pure=False)

        def submit(task: bytes) -> Future[Any]:
            future: Future[Any] = Future()
            theirs = client.submit(
                tilewise_task, packed.token, payload, task, bool(packed.futures), pure=False
            )
            running.add(theirs)
            theirs.add_done_callback(lambda done: (settle(future, done.result), running.discard(done)))
            return future

        try:
            yield submit
        finally:
            client.cancel([*running.copy(), payload])
