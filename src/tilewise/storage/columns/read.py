"""Picking entries, or runs of entries, out of an array that is chunked along its first axis."""

import math
from functools import partial
from typing import Any

import numpy as np

from tilewise.runtime.prefetch import Pending
from tilewise.storage.sources.base import Source
from tilewise.storage.sources.cache import BlockCache, Blocks


class ColumnReader:
    """Reads `chunk` entries at a time, which have about `chunk_bytes`, through `cache`."""

    def __init__(
        self, source: Source, chunk: int, chunk_bytes: int, cache: BlockCache, favoured: bool
    ) -> None:
        self._dtype, self._entry, self._chunk = source.dtype, source.shape[1:], chunk
        self.length = source.shape[0]
        self._empty = not math.prod(self._entry)
        chunks = Blocks(source, (self._chunk, *(max(n, 1) for n in self._entry)), chunk_bytes, favoured)
        self._request = partial(cache.request, chunks)

    def take(self, index: np.ndarray, now: bool = False) -> Pending[Any]:
        """The entries at `index`, as a new array. `now` says that the caller will wait for them at once."""
        shape = (len(index), *self._entry)
        if self._empty or not len(index):
            return Pending(lambda: np.empty(shape, self._dtype))
        if len(index) == 1:
            number, place = divmod(int(index[0]), self._chunk)
            [block], cost = self._request([number], now)
            return Pending(lambda: block.array[place : place + 1].copy(), cost)
        numbers, places = np.divmod(index, self._chunk)
        order = np.argsort(numbers, kind="stable")
        bounds = [0, *(np.flatnonzero(np.diff(numbers[order])) + 1).tolist(), len(index)]
        blocks, cost = self._request(numbers[order[bounds[:-1]]].tolist())

        def finish() -> np.ndarray:
            out = np.empty(shape, self._dtype)
            sorted_places = places[order]
            for block, start, stop in zip(blocks, bounds, bounds[1:], strict=False):
                if stop - start == 1:
                    out[order[start]] = block.array[sorted_places[start]]
                else:
                    out[order[start:stop]] = block.array.take(sorted_places[start:stop], axis=0)
            return out

        return Pending(finish, cost)

    def runs(self, starts: np.ndarray, stops: np.ndarray) -> Pending[Any]:
        """A new array for each run of entries."""
        chunk = self._chunk
        runs = list(zip(starts.tolist(), stops.tolist(), strict=True))
        spans = [range(0) if a == b or self._empty else range(a // chunk, -(-b // chunk)) for a, b in runs]
        numbers = sorted({number for span in spans for number in span})
        found, cost = self._request(numbers)
        blocks = dict(zip(numbers, found, strict=True))

        def one(start: int, stop: int, span: range) -> np.ndarray:
            pieces = [blocks[n].array[max(0, start - n * chunk) : stop - n * chunk] for n in span]
            return np.concatenate(pieces) if pieces else np.empty((stop - start, *self._entry), self._dtype)

        return Pending(lambda: [one(*run, span) for run, span in zip(runs, spans, strict=True)], cost)
