"""Lazy, bounded submission of tasks, written once for all executors."""

import sys
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import AbstractContextManager, contextmanager
from itertools import islice
from typing import Any

from tilewise.runtime.receipts import Receipt
from tilewise.runtime.shipping import pack, parts_of, unpack

Submit = Callable[[Any], Future[Any]]
Report = Callable[[int], Any]


class Executor(ABC):
    name: str
    #: Tasks that run at once, in all and on one machine.
    workers: int
    per_machine: int
    #: Whether tasks run in the driver's process, so that nothing is pickled.
    shares_memory = False
    #: Whether tasks beyond `workers` wait their turn, so that the next one can be sent early.
    queues = True

    @abstractmethod
    def _session(self, fn: Callable[[Any], Any], report: Report) -> AbstractContextManager[Submit]:
        """Yield a function that submits one task. Leaving by an exception cancels what was submitted."""

    def _receipt(self, future: Future[Any]) -> Receipt:
        return future.result()

    def prepare(self, fn: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """`fn` made ready for `map`. What cannot reach the workers is refused here, before any work."""
        return fn

    def map(
        self,
        fn: Callable[[Any], Any],
        tasks: Iterable[Any],
        *,
        slots: int | None = None,
        ordered: bool = True,
        report: Report = lambda units: None,
    ) -> Generator[Any, None, None]:
        """`fn(task)` for each task. Close the generator if you leave it early.

        At most `slots` tasks run at once (default: `workers`), and at most twice as many are taken from
        `tasks` and not yet yielded.
        """
        slots = min(slots or self.workers, self.workers)
        limit = 2 * slots if self.queues and slots == self.workers else slots
        waiting = iter(tasks)
        flying: list[Future[Any]] = []
        receipts: dict[Future[Any], Receipt] = {}
        with self._session(self.prepare(fn), report) as submit:
            while True:
                flying += map(submit, islice(waiting, limit - len(flying)))
                if not flying:
                    return
                for future in wait(
                    [f for f in flying if f not in receipts], return_when=FIRST_COMPLETED
                ).done:
                    receipts[future] = self._receipt(future)
                    report(receipts[future].units)
                    for parcel in receipts[future].parcels:
                        parcel()
                while ready := [f for f in (flying[:1] if ordered else flying) if f in receipts]:
                    flying.remove(ready[0])
                    yield receipts.pop(ready[0]).value


class Packed:
    """A job's function, pickled once, with the futures of any Dask cluster data that it reads."""

    def __init__(self, fn: Callable[[Any], Any]) -> None:
        self.fn, self.token = fn, uuid.uuid4().hex
        self.payload = pack(fn, "The model, the function or the source")
        future = getattr(sys.modules.get("distributed"), "Future", None)
        suspect = future is not None and future.__module__.encode() in self.payload
        self.futures = [part for part in parts_of(fn) if isinstance(part, future or ())] if suspect else []

    def __call__(self, task: Any) -> Any:
        return self.fn(task)


class Remote(Executor):
    """An executor whose workers are other processes. Its futures give what `shipping.work` returns."""

    @abstractmethod
    def _connect(self, packed: Packed) -> AbstractContextManager[Callable[[bytes], Future[Any]]]: ...

    def prepare(self, fn: Callable[[Any], Any]) -> Packed:
        packed = fn if isinstance(fn, Packed) else Packed(fn)
        if packed.futures and self.name != "dask":
            raise ValueError('The source is held on a Dask cluster. Use executor="dask" or "threads".')
        return packed

    @contextmanager
    def _session(self, fn: Callable[[Any], Any], report: Report) -> Iterator[Submit]:
        with self._connect(self.prepare(fn)) as submit:
            yield lambda task: submit(pack(task, "A sample"))

    def _receipt(self, future: Future[Any]) -> Receipt:
        try:
            answer = future.result()
        except Exception as error:
            raise RuntimeError(
                f"A worker of the {self.name} executor was lost, as happens when it is killed or runs out of "
                f"memory: {type(error).__name__}: {error}"
            ) from error
        return unpack(answer)


def settle(future: Future[Any], outcome: Callable[[], Any]) -> None:
    """Finish `future` with what `outcome` returns or raises."""
    try:
        future.set_result(outcome())
    except BaseException as error:
        future.set_exception(error)
