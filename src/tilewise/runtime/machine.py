"""This machine's cores, and its allocator."""

import ctypes
import sys

import loky

_share: int | None = None


def cpu_count() -> int:
    """The cores that this process may use, within its affinity, its cgroup and its share as a worker."""
    return _share or int(loky.cpu_count())


def share_cores(cores: int | None) -> None:
    """In a worker, keep our own threads to the cores that are this process's. None lifts that."""
    global _share
    _share = cores


def return_freed_memory() -> None:
    """glibc keeps what a thread has freed for that thread, where the next stage's threads could not use it."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)
