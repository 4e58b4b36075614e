"""Keeping jobs off each other's outputs, and off their own sources."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
import tensorstore as ts
import xarray as xr
import zarr
from xarray.backends import CachingFileManager

from tilewise.runtime.shipping import parts_of
from tilewise.storage.sources.arrays import ArraySource, IndexedSource, TensorStoreSource
from tilewise.storage.stores.location import Location


def beside(path: Path, role: str) -> Path:
    """A hidden sibling: on the same file system, so that a rename is atomic."""
    return path.with_name(f".{path.name}.tilewise-{role}")


@contextmanager
def locked(location: Location, wait: bool = False) -> Iterator[None]:
    """Be the only job that writes to a local `location`. The lock ends with the process, however that ends."""
    if location.local is None:
        yield
        return
    path = beside(location.local.resolve(), "lock")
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


def _paths_in(part: Any) -> Iterator[Any]:
    if isinstance(part, Location):
        yield part.local
    elif isinstance(part, Path):
        yield part
    elif isinstance(part, zarr.Array):
        yield hasattr(part.store, "root") and Path(part.store.root, part.path)
    elif isinstance(part, CachingFileManager):
        yield from part._args[:1]
    elif isinstance(part, ArraySource):
        array = part.array
        while array is not None:
            yield getattr(array, "filename", None)
            array = getattr(array, "base", None)  # type: ignore[assignment]
    elif isinstance(part, IndexedSource):
        yield getattr(getattr(part._handle, "file", None), "filename", None)
    elif isinstance(part, TensorStoreSource | ts.TensorStore):
        store: Any = getattr(part, "_store", part)
        yield getattr(store.kvstore, "path", None)
    elif isinstance(part, xr.Variable):
        yield part.encoding.get("source")
    elif type(part).__module__.startswith("tilewise."):
        yield getattr(part, "path", None)


def refuse_overlap(out: Path, sources: Any) -> None:
    """Refuse to replace `out` if it is, holds or lies inside a file that `sources` reads."""
    out = out.resolve()
    for part in parts_of(sources):
        for path in _paths_in(part):
            if not isinstance(path, str | os.PathLike) or not path:
                continue
            source = Path(path).resolve()
            if source.is_relative_to(out) or any(
                out.is_relative_to(root) for root in _stores_holding(source)
            ):
                raise ValueError(
                    f"Cannot replace {out}: it overlaps the source {source}. Choose another out."
                )


def _stores_holding(path: Path) -> Iterator[Path]:
    """`path`, and the Zarr groups that it is a member of."""
    yield path
    while path != path.parent and any((path.parent / key).is_file() for key in ("zarr.json", ".zgroup")):
        yield (path := path.parent)
