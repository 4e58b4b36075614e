"""Appending to several arrays whose final lengths are not known, so that each shard is written once."""

import io
import json
import math
import time
import zipfile
from collections import deque
from collections.abc import Callable, Container, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from tilewise.geometry.boxes import whole
from tilewise.runtime.warning import warn_user
from tilewise.storage.sources.base import Sink
from tilewise.storage.stores.location import Location

CHECKPOINT = ".checkpoint"
_VERSION = 1
#: Shards being written at once. One is encoded while the other goes to disk.
WRITES_IN_FLIGHT = 2
# A checkpoint is made when it adds at most this share to the bytes, or else to the time, of the job.
_OVERHEAD = 1 / 32
_LEAST_SECONDS = 2.0
#: A shard of text is made shorter once it has this many characters, and warned of at four times as many.
_MOST_TEXT = 2**23


@dataclass(frozen=True)
class ArraySpec:
    """An array that grows along its first axis. `chunk` and `shard` count entries along that axis."""

    dtype: str
    entry: tuple[int, ...]
    chunk: int
    shard: int

    @property
    def entry_bytes(self) -> int:
        return math.prod(self.entry) * np.dtype(self.dtype).itemsize

    @property
    def endless(self) -> int:
        """A length to stand in for the final one. A full shard's bytes do not depend on the array's length."""
        return self.shard * (2**56 // (self.shard * max(1, math.prod(self.entry))))


#: The sink for a named array, given its spec and length.
OpenSink = Callable[[str, ArraySpec, int], Sink]


def write_entries(sink: Sink, start: int, values: np.ndarray) -> None:
    if values.size:
        sink.write((slice(start, start + len(values)), *whole(values.shape[1:])), values)


@dataclass
class Checkpoint:
    """All that is needed to go on: shards below `counts` are stored, and `tails` has the entries after them."""

    state: dict[str, Any]
    specs: dict[str, ArraySpec]
    counts: dict[str, int]
    tails: dict[str, np.ndarray]

    def encode(self) -> bytes:
        texts = {name: tail.ravel().tolist() for name, tail in self.tails.items() if tail.dtype.kind == "T"}
        specs = {name: asdict(spec) for name, spec in self.specs.items()}
        header = {"version": _VERSION, "state": self.state, "counts": self.counts}
        header |= {"specs": specs, "texts": texts}
        numbers: Any = {str(i): self.tails[name] for i, name in enumerate(self.specs) if name not in texts}
        file = io.BytesIO()
        np.savez(file, header=np.frombuffer(json.dumps(header).encode(), np.uint8), **numbers)
        return file.getvalue()

    @classmethod
    def load(cls, location: Location) -> "Checkpoint | None":
        stored = location.get(CHECKPOINT)
        if stored is None:
            return None
        try:
            members = dict(np.load(io.BytesIO(stored), allow_pickle=False))
            header = json.loads(members["header"].tobytes())
            if header["version"] != _VERSION:
                raise ValueError(f"it has version {header['version']}, and this release reads {_VERSION}")
        except (ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            raise OSError(
                f"{location / CHECKPOINT} cannot be read: {error}. Delete it to start over."
            ) from None
        specs = {name: ArraySpec(**s | {"entry": tuple(s["entry"])}) for name, s in header["specs"].items()}
        tails = {}
        for i, (name, spec) in enumerate(specs.items()):
            if name in header["texts"]:
                shape = (header["counts"][name] % spec.shard, *spec.entry)
                tails[name] = np.array(header["texts"][name], spec.dtype).reshape(shape)
            else:
                tails[name] = members[str(i)]
        return cls(header["state"], specs, header["counts"], tails)


class _Array:
    def __init__(self, spec: ArraySpec, count: int) -> None:
        self.spec, self.count = spec, count
        self.sink: Sink | None = None
        #: Of the text in `buffer`.
        self.characters = 0
        self.buffer = np.empty((0, *spec.entry), spec.dtype)
        #: Buffers whose shard has been written. Reusing them keeps the allocator from hoarding.
        self.spare: list[np.ndarray] = []

    @property
    def tail(self) -> np.ndarray:
        return self.buffer[: self.count % self.spec.shard]

    def fill(self, values: np.ndarray) -> int:
        """Copy entries up to the end of the current shard. Returns how many."""
        held = self.count % self.spec.shard
        taken = min(len(values), self.spec.shard - held)
        if not len(self.buffer):
            shape = (self.spec.shard, *self.spec.entry)
            self.buffer = self.spare.pop() if self.spare else np.empty(shape, self.spec.dtype)
        self.buffer[held : held + taken] = values[:taken]
        self.count += taken
        if self.spec.dtype == "T":
            self.characters = (self.characters if held else 0) + int(np.strings.str_len(values[:taken]).sum())
        return taken

    def with_shorter_shards(self) -> "_Array":
        """An empty array with room for several of the longest of this one's entries in a shard."""
        longest = np.strings.str_len(self.buffer[: self.count]).reshape(self.count, -1).sum(axis=1).max()
        rows = min(_MOST_TEXT // 4 // int(longest), self.spec.shard // 2)
        chunk = max(rows // 8, 1)
        return _Array(replace(self.spec, chunk=chunk, shard=max(rows // chunk, 1) * chunk), 0)


class ColumnWriter:
    """Buffers entries until they fill a shard. It overwrites what an earlier run stored past its checkpoint.

    Args:
        location: Where the checkpoint is kept.
        start: The point to go on from; for a new table, one with no entries.
        fixed: The arrays whose chunks or shards the user has chosen.
    """

    def __init__(
        self, location: Location, open_sink: OpenSink, start: Checkpoint, fixed: Container[str]
    ) -> None:
        self._location, self._open_sink, self._fixed = location, open_sink, fixed
        self._warned: set[str] = set()
        self._arrays: dict[str, _Array] = {}
        for name, spec in start.specs.items():
            tail = start.tails.get(name, ())
            self._arrays[name] = array = _Array(spec, start.counts.get(name, 0) - len(tail))
            if len(tail):
                array.fill(np.asarray(tail))
        self._pool = ThreadPoolExecutor(WRITES_IN_FLIGHT + 1, "tilewise-append")
        self._writes: deque[Future[None]] = deque()
        self._saving: Future[None] | None = None
        #: None while the arrays are between two states.
        self._state: dict[str, Any] | None = start.state
        self._unsaved_bytes, self._due = 0, time.monotonic() + _LEAST_SECONDS
        self._failed = False

    @property
    def specs(self) -> dict[str, ArraySpec]:
        return {name: array.spec for name, array in self._arrays.items()}

    def count(self, name: str) -> int:
        return self._arrays[name].count

    def append(
        self, entries: Mapping[str, np.ndarray], stored: Mapping[str, int], state: dict[str, Any]
    ) -> None:
        """Add `entries`, count those that others have `stored`, and note the caller's `state` after both."""
        self._state = None
        for name, count in stored.items():
            self._arrays[name].count += count
            self._unsaved_bytes += count * self._arrays[name].spec.entry_bytes
        for name, values in entries.items():
            array = self._arrays[name]
            self._unsaved_bytes += values.nbytes
            while len(values):
                values = values[array.fill(values) :]
                if array.characters > _MOST_TEXT and array.spec.shard > 1 and self._can_shorten(name):
                    values = np.concatenate([array.buffer[: array.count], values])
                    array = self._arrays[name] = array.with_shorter_shards()
                elif array.count % array.spec.shard == 0:
                    array.sink = array.sink or self._open_sink(name, array.spec, array.spec.endless)
                    self._write(array, array.sink, array.buffer)
        # A checkpoint holds the entries of every short shard, but those of a shard that a worker wrote are not here.
        if all(self._arrays[name].count % self._arrays[name].spec.shard == 0 for name in stored):
            self._state = state
            held = sum(array.tail.nbytes for array in self._arrays.values())
            if held < self._unsaved_bytes * _OVERHEAD or time.monotonic() > self._due:
                self._save()

    def _can_shorten(self, name: str) -> bool:
        """Shards of text can be laid out anew until the first is stored. After that there is only a warning."""
        array = self._arrays[name]
        if array.count <= array.spec.shard and name not in self._fixed:
            return True
        if array.characters > 4 * _MOST_TEXT and name not in self._warned:
            self._warned.add(name)
            warn_user(
                f"The text of {name!r} has grown too long for its shards of {array.spec.shard:,} entries, so the "
                f"job may pass its budget. Pass a smaller shards={{{name!r}: …}}, or store it as bytes."
            )
        return False

    def _write(self, array: _Array, sink: Sink, values: np.ndarray) -> None:
        def write(start: int, buffer: np.ndarray) -> None:
            try:
                write_entries(sink, start, values)
            except BaseException:
                self._failed = True
                raise
            array.spare.append(buffer)

        while len(self._writes) >= WRITES_IN_FLIGHT:
            self._writes[0].result()
            self._writes.popleft()
        self._writes.append(self._pool.submit(write, array.count - len(values), array.buffer))
        array.buffer = array.buffer[:0].copy()

    def _save(self) -> None:
        if self._state is None or (self._saving is not None and not self._saving.done()):
            return
        if self._saving is not None:
            self._saving.result()
        tails = {name: array.tail for name, array in self._arrays.items()}
        counts = {name: array.count for name, array in self._arrays.items()}
        encoded, earlier = Checkpoint(self._state, self.specs, counts, tails).encode(), list(self._writes)
        self._unsaved_bytes, self._due = 0, math.inf

        def save() -> None:
            for write in earlier:
                write.result()
            start = time.monotonic()
            self._location.put(CHECKPOINT, encoded)
            self._due = time.monotonic() + max(_LEAST_SECONDS, (time.monotonic() - start) / _OVERHEAD)

        self._saving = self._pool.submit(save)

    def finish(self) -> None:
        """Write the last, short shards, and wait for all writes."""
        self._state = None
        for name, array in self._arrays.items():
            if len(array.tail):
                self._write(array, self._open_sink(name, array.spec, array.count), array.tail)
        for future in (*self._writes, self._saving):
            if future is not None:
                future.result()

    def close(self) -> None:
        """Stop. If the job has failed, keep what it has done; the job's own error is the one to report."""
        try:
            if self._saving is not None and self._saving.exception() is not None:
                return
            if not self._failed:
                self._save()
        finally:
            self._pool.shutdown()
