"""Keeping jobs off each other's outputs."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import filelock

from tilewise.storage.stores.location import Location


@contextmanager
def locked(location: Location, wait: bool = False) -> Iterator[None]:
    """Be the only job that writes to a local `location`. The lock ends with the process, however that ends."""
    if location.local is None:
        yield
        return
    path = location.beside("lock").path
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(path).acquire(blocking=wait)
    except filelock.Timeout:
        raise FileExistsError(
            f"Another job is writing {location}. Wait for it, or choose another out."
        ) from None
    with lock:
        try:
            yield
        finally:
            with suppress(OSError):
                path.unlink()
