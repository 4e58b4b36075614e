"""Reading windows of many scenes through one cache, and shuffling them so that each chunk is decoded about once.

The scenes are cut into strips, and a few random strips are read together. Where the cache holds several scenes, a strip
is a whole scene, and its windows come in any order. Otherwise it is swept along the first windowed dimension, so that
the cache need hold only a few rows of its blocks.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from tilewise.geometry.boxes import ceil_div
from tilewise.geometry.permutation import Permutation, derive_key, uniform
from tilewise.jobs.batches.batch import Batch, index_array
from tilewise.jobs.batches.passes import Order
from tilewise.jobs.windows.layout.scenes import Scene, Scenes, grouped, naming
from tilewise.jobs.windows.reading.cutter import Rows
from tilewise.jobs.windows.reading.footprint import Footprint
from tilewise.jobs.windows.reading.reader import WindowReader
from tilewise.runtime.budget import require_fits, settle_budget
from tilewise.runtime.prefetch import Pending, read_ahead
from tilewise.storage.sources.cache import BlockCache

#: Strips are made smaller until this many mix.
_WANTED_STRIPS = 4
_MOST_READERS = 1024
#: About what describes one array of one scene.
_MEMBER_BYTES = 6000
#: Bytes for each window while an epoch's order is worked out.
_ORDER_BYTES = 128


@dataclass(frozen=True)
class _Strips:
    """How one scene is cut. A strip is `sides` long, holds `nbytes`, and is swept in rows of `row` cells."""

    sides: tuple[int, ...]
    row: int
    nbytes: int

    @classmethod
    def of(cls, footprint: Footprint, cache: int) -> "_Strips":
        lengths, spans = [max(n, 1) for n in footprint.placement.lengths], footprint.placement.spans
        room, blocks = cache // _WANTED_STRIPS, footprint.sides()
        if footprint.everything <= room:
            return cls(tuple(lengths), lengths[0], footprint.everything)
        sides = list(lengths)

        def held(row: int) -> int:
            # The cache drops the row before this one last, as it was used last.
            extents = [
                row + blocks[0] + spans[0] - 1,
                *(s + span - 1 for s, span in zip(sides[1:], spans[1:], strict=True)),
            ]
            return footprint.all_held(extents, [True] * len(sides))

        # Windows reach over a strip's side into blocks that another strip decodes again.
        while held(blocks[0]) > room:
            least = 4 if 2 * held(blocks[0]) <= cache else 2 if held(blocks[0]) <= cache else 0.5
            wide = [
                a
                for a in range(1, len(sides))
                if sides[a] > max(least * max(blocks[a], spans[a]), blocks[a]) * 1.5
            ]
            if not wide:
                break
            axis = max(wide, key=lambda a: sides[a] / blocks[a])
            sides[axis] = ceil_div(sides[axis], 2 * blocks[axis]) * blocks[axis]
        row = blocks[0]
        while row < lengths[0] and held(2 * row) <= room:
            row *= 2
        return cls(tuple(sides), row, held(row))


class Sizes:
    """What reading these scenes holds. Scenes of one shape and chunking are worked out once."""

    def __init__(self, scenes: list[Scene]) -> None:
        known: dict[Any, int] = {}
        self.footprints: list[Footprint] = []
        self.kinds = np.empty(len(scenes), np.int64)
        for number, scene in enumerate(scenes):
            kind = tuple((s.shape, s.chunks, s.shares, s.array is None) for s in scene.data.sources)
            if kind not in known:
                known[kind] = len(self.footprints)
                self.footprints.append(Footprint(scene.data, scene.placement))
            self.kinds[number] = known[kind]
        self.window, self.least = self.footprints[0].window, max(f.least for f in self.footprints)
        self.everything = int(np.array([f.everything for f in self.footprints])[self.kinds].sum())


class SceneReader:
    """For batches of up to `n`. It uses `cache` if that has the right size, and so finds an earlier epoch's blocks."""

    order: str | None = None

    def __init__(
        self, scenes: Scenes, sizes: Sizes, n: int, memory: int | None, cache: BlockCache | None
    ) -> None:
        require_fits(n * sizes.window, f"A batch of {n} windows", "Use a smaller batch_size.")
        # Windows of scenes in memory are cut scene by scene, and then put together.
        room = settle_budget(memory, 2 * n * sizes.window + sizes.least) - 2 * n * sizes.window
        room -= min(
            _MEMBER_BYTES * len(scenes.scenes) * len(scenes.scenes[0].data.variables),
            (room - sizes.least) // 2,
        )
        self.ahead, decoding = read_ahead(room) if sizes.everything else (0, 0)
        nbytes = sizes.everything if sizes.everything <= room else room - decoding
        self.cache = cache if cache is not None and cache.memory == nbytes else BlockCache(nbytes)
        self._scenes, self._sizes = scenes, sizes
        self._readers: dict[int, WindowReader] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_readers": {}}

    def in_usual_order(self) -> "SceneReader":
        return self

    def _reader(self, number: int) -> WindowReader:
        if (reader := self._readers.get(number)) is None:
            if len(self._readers) >= _MOST_READERS:
                self._readers = {}
            scene = self._scenes.scenes[number]
            reader = self._readers[number] = WindowReader(
                Footprint(scene.data, scene.placement), self.cache, 0
            )
        return reader

    def start(self, index: np.ndarray | range) -> Pending[Batch]:
        numbers = index_array(index)
        origins, started = self._scenes.origins(numbers), []
        batches = dict(zip(self._names(0), self._reader(0).makers(len(numbers)), strict=True))
        for number, rows in grouped(self._scenes.scene_numbers(numbers)):
            into = [Rows(batches[name], rows) for name in self._names(number)]
            with naming(self._scenes.scenes[number].title):
                started.append((number, into, self._reader(number).cut(origins[rows], into)))
        cost = sum(part.cost for _, _, parts in started for part in parts)
        return Pending(partial(self._finish, started, batches, index), cost)

    def _names(self, number: int) -> list[Any]:
        data = self._scenes.scenes[number].data
        return list(data.variables) if data.several else [None]

    def _finish(
        self,
        started: list[tuple[int, list[Rows], list[Pending[Any]]]],
        batches: dict[Any, Callable[[], np.ndarray]],
        index: np.ndarray | range,
    ) -> Batch:
        arrays = {}
        for number, into, parts in started:
            for name, (batch, rows), part in zip(self._names(number), into, parts, strict=True):
                with naming(self._scenes.scenes[number].title):
                    cells = part.finish()
                if cells is not None and len(started) == 1:
                    arrays[name] = cells
                elif cells is not None:
                    batch()[rows] = cells
        arrays = {name: arrays[name] if name in arrays else batch() for name, batch in batches.items()}
        data = arrays if self._scenes.scenes[0].data.several else arrays[None]
        return Batch(data, index, self._scenes)

    @cached_property
    def _strips(self) -> list[_Strips]:
        # The rest of the cache is for the next strips, which arrive before these end.
        return [_Strips.of(footprint, self.cache.memory - self.ahead) for footprint in self._sizes.footprints]

    def shuffle(self, key: int) -> Order:
        count = len(self._scenes)
        if self._sizes.everything <= self.cache.memory:
            return Permutation(count, key)
        require_fits(
            count * _ORDER_BYTES, f"Shuffling {count:,} windows", "Use a larger stride, or .random(n)."
        )
        everything = np.arange(count)
        numbers, origins = self._scenes.scene_numbers(everything), self._scenes.origins(everything)
        starts, kinds = (
            np.maximum(origins - self._scenes.scenes[0].placement.halo, 0),
            self._sizes.kinds[numbers],
        )
        sides, rows, nbytes = (
            np.array([getattr(s, f) for s in self._strips]) for f in ("sides", "row", "nbytes")
        )
        places = np.column_stack([numbers, starts // sides[kinds]])
        _, firsts, strip = np.unique(
            np.ravel_multi_index(places.T, places.max(axis=0) + 1), return_index=True, return_inverse=True
        )
        group = self._groups(nbytes[kinds[firsts]], derive_key(key, 1))
        progress = (starts[:, 0] // rows[kinds] + uniform(count, key)) / -(-sides[kinds, 0] // rows[kinds])
        backwards = uniform(len(firsts), derive_key(key, 2)) < 0.5
        return np.lexsort((np.where(backwards[strip], 1 - progress, progress), group[strip])).__getitem__

    def _groups(self, nbytes: np.ndarray, key: int) -> np.ndarray:
        """For each strip, the number of the group that it is read with. Groups are about even, and fit the cache."""
        room, order = self.cache.memory - self.ahead, Permutation(len(nbytes), key)(np.arange(len(nbytes)))
        fitting = min(max(room // max(int(nbytes.mean()), 1), 1), _MOST_READERS // 4)
        most = ceil_div(len(nbytes), ceil_div(len(nbytes), fitting))
        groups, group, held, members = np.empty(len(nbytes), np.int64), 0, 0, 0
        for strip, size in zip(order.tolist(), nbytes[order].tolist(), strict=True):
            if members == most or held + size > room:
                group, held, members = group + 1, 0, 0
            groups[strip], held, members = group, held + size, members + 1
        return groups
