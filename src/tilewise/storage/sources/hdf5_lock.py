"""One lock for netCDF-C and HDF5, which crash when two threads are in them, even for different files."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from xarray.backends.netCDF4_ import NETCDF4_PYTHON_LOCK

from tilewise.runtime.forks import delaying_fork


class _Reentrant:
    """xarray's own lock, which its holder may take again.

    xarray locks its reads and writes, but not all that it does to open a file. So we hold the lock around
    those calls, and give xarray this object to lock with inside them.
    """

    def __init__(self) -> None:
        self._turn, self._depth = threading.RLock(), 0

    def acquire(self, blocking: bool = True) -> bool:
        if not self._turn.acquire(blocking):
            return False
        held = False
        try:
            held = self._depth > 0 or NETCDF4_PYTHON_LOCK.acquire(blocking)
        finally:
            if held:
                self._depth += 1
            else:
                self._turn.release()
        return held

    def release(self) -> None:
        self._depth -= 1
        if not self._depth:
            NETCDF4_PYTHON_LOCK.release()
        self._turn.release()

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, *_: object) -> None:
        self.release()

    def __reduce__(self) -> str:
        return "LOCK"


LOCK = _Reentrant()


@contextmanager
def alone_in_hdf5() -> Iterator[None]:
    with delaying_fork(), LOCK:
        yield
