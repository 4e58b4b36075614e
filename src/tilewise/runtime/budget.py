"""Memory budgets, and the machine's size."""

import ctypes
import operator
import sys
from typing import Any

import humanfriendly
import loky
import psutil

DEFAULT_MEMORY = 2**30
# Asking the system takes longer than cutting a small batch.
_SURELY_FITS = 2**26

_share: int | None = None


def parse_memory(memory: Any) -> int | None:
    """Bytes from a number or from text such as "2GB" (10⁹) or "2GiB" (2³⁰). None stays None."""
    if memory is None:
        return None
    try:
        size = humanfriendly.parse_size(memory) if isinstance(memory, str) else int(memory)
    except (humanfriendly.InvalidSize, TypeError, ValueError, OverflowError):
        size = 0
    if size < 1 or isinstance(memory, bool):
        raise ValueError(f'memory={memory!r} is not a size. Give bytes, or text such as "512MB" or "2GiB".')
    return size


def format_size(size: float) -> str:
    return str(humanfriendly.format_size(int(size)))


class BudgetTooSmall(ValueError):
    """The job cannot run within the `memory` that the user gave."""


def settle_budget(memory: int | None, least: int) -> int:
    """The bytes that a job may use, given what the user asked for and the least that works."""
    if memory is None:
        return max(DEFAULT_MEMORY, least)
    if memory < least:
        raise BudgetTooSmall(
            f"memory={memory} ({format_size(memory)}) is too small for this job. "
            f'The least that works is {least} bytes: pass memory="{-(-least // 10**6)}MB" or more.'
        )
    return memory


def require_fits(size: int, what: str, fix: str) -> None:
    """Refuse an allocation larger than the machine, which the kernel would grant and later kill."""
    if size > _SURELY_FITS and size > (total := psutil.virtual_memory().total):
        raise MemoryError(
            f"{what} needs {format_size(size)}, but this machine has {format_size(total)}. {fix}"
        )


def cpu_count() -> int:
    """The cores that this process may use, within its affinity, its cgroup and its share as a worker."""
    return _share or int(loky.cpu_count())


def share_cores(cores: int | None) -> None:
    """In a worker, keep our own threads to the cores that are this process's. None lifts that."""
    global _share
    _share = cores


def whole_number(name: str, value: Any, least: int | None = 1) -> int:
    """`value` as an int, or an error that names the argument."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    number = operator.index(value)
    if least is not None and number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}.")
    return number


def return_freed_memory() -> None:
    """glibc keeps what a thread has freed for that thread, where the next stage's threads could not use it."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)
