"""Tasks on this machine's cores, in loky's processes. They stay warm for a minute between jobs."""

import os
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import loky

from tilewise.runtime.budget import cpu_count
from tilewise.runtime.executors.base import Packed, Remote
from tilewise.runtime.shipping import work

_THREAD_LIMITS = ("OMP", "OPENBLAS", "MKL", "NUMEXPR", "NUMBA", "BLIS")


def _follow(driver: int) -> None:
    """Leave Ctrl-C to the driver, and end with it: an orphan would go on writing to an unlocked output."""

    def watch() -> None:
        while os.getppid() == driver:
            time.sleep(0.2)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


class Processes(Remote):
    name = "processes"

    def __init__(self, workers: int | None) -> None:
        self.workers = self.per_machine = workers or cpu_count()

    @contextmanager
    def _connect(self, packed: Packed) -> Iterator[Callable[[bytes], Future[Any]]]:
        share = str(max(1, cpu_count() // self.workers))
        env = {f"{library}_NUM_THREADS": share for library in _THREAD_LIMITS}
        pool = loky.get_reusable_executor(
            self.workers, timeout=60, env=env, initializer=_follow, initargs=(os.getpid(),)
        )
        with tempfile.TemporaryDirectory(prefix="tilewise-") as folder:
            (path := Path(folder, "function")).write_bytes(packed.payload)
            try:
                yield partial(_submit, pool, packed.token, path)
            except BaseException:
                pool.shutdown(kill_workers=True)
                raise


def _submit(pool: Any, token: str, path: Path, task: bytes) -> Future[Any]:
    try:
        return pool.submit(work, token, path.read_bytes, task)
    except loky.BrokenProcessPool as error:  # A worker died between two tasks: report it like any other loss.
        (failed := Future[Any]()).set_exception(error)
        return failed
