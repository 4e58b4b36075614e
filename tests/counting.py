"""Counting the chunks that a job reads, and the shards that it writes."""

import errno
import threading
from collections import Counter

from tilewise.storage.formats.tiff.tiles import EncodedTiles


class Traffic:
    """How often each Zarr chunk was decoded and each shard written, by the array's path and the position."""

    def __init__(self):
        self.decoded, self.written, self.fail_after = Counter(), Counter(), None

    def of(self, counter, path):
        return {at: n for (where, at), n in counter.items() if where == str(path)}

    def clear(self):
        self.decoded.clear()
        self.written.clear()
        self.fail_after = None


def count_traffic(monkeypatch):
    """Counts this process's Zarr reads and writes. Writes fail as on a full disk after `fail_after` shards."""
    from tilewise.geometry.boxes import tiles_touching
    from tilewise.storage.sources.zarr import ZarrArray
    from tilewise.storage.stores import bulk

    seen, lock, read, write = Traffic(), threading.Lock(), bulk.read, ZarrArray._store

    def counted_read(target, boxes):
        chunk = bulk._array(target).chunk_layout.read_chunk.shape
        with lock:
            seen.decoded.update((target.url, at) for box in boxes for at in tiles_touching(box, chunk))
        return read(target, boxes)

    def counted_chunk(array, box, read_chunk=ZarrArray._from_one_small_chunk):
        if (cells := read_chunk(array, box)) is not None:
            with lock:
                seen.decoded.update((array.location.url, at) for at in tiles_touching(box, array.chunks))
        return cells

    def counted_write(array, parts):
        for part in parts:
            with lock:
                if seen.fail_after is not None and seen.written.total() >= seen.fail_after:
                    raise OSError(errno.ENOSPC, "No space left on device")
                seen.written.update((array.location.url, at) for at in tiles_touching(part[0], array.shard))
            write(array, [part])

    monkeypatch.setattr(bulk, "read", counted_read)
    monkeypatch.setattr(ZarrArray, "_from_one_small_chunk", counted_chunk)
    monkeypatch.setattr(ZarrArray, "_store", counted_write)
    store_tiles = EncodedTiles._store

    def counted_tiles(self, key, *more):
        if seen.fail_after is not None and seen.written.total() >= seen.fail_after:
            raise OSError(28, "No space left on device")
        store_tiles(self, key, *more)
        seen.written[self._folder.url, key] += 1

    monkeypatch.setattr(EncodedTiles, "_store", counted_tiles)
    return seen
