"""Picking entries, or runs of entries, out of an array that is chunked along its first axis."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewise.storage.sources.base import Source
from tilewise.storage.sources.cache import Block, BlockCache


@dataclass
class Started:
    """Reads under way: `cost` is the bytes that they bring in, and `finish` waits for their result."""

    cost: int
    finish: Callable[[], Any]


def _decoded(block: Block) -> np.ndarray:
    block.row()
    return block.array


class ColumnReader:
    """Reads whole chunks, and keeps the last `kept` of them."""

    def __init__(self, source: Source, kept: int) -> None:
        assert source.chunks is not None
        self._dtype, self._entry, self._chunk = source.dtype, source.shape[1:], source.chunks[0]
        self.length = source.shape[0]
        self._empty = not math.prod(self._entry)
        block = (self._chunk, *(max(n, 1) for n in self._entry))
        self._cache = BlockCache(source, block, kept * math.prod(block) * self._dtype.itemsize)

    def take(self, index: np.ndarray) -> Started:
        """The entries at `index`, as a new array."""
        shape = (len(index), *self._entry)
        if self._empty or not len(index):
            return Started(0, lambda: np.empty(shape, self._dtype))
        if len(index) == 1:
            number, place = divmod(int(index[0]), self._chunk)
            [block], cost = self._cache.request([number])
            return Started(cost, lambda: _decoded(block)[place : place + 1].copy())
        numbers, places = np.divmod(index, self._chunk)
        order = np.argsort(numbers, kind="stable")
        bounds = [0, *(np.flatnonzero(np.diff(numbers[order])) + 1).tolist(), len(index)]
        blocks, cost = self._cache.request(numbers[order[bounds[:-1]]].tolist())

        def finish() -> np.ndarray:
            out = np.empty(shape, self._dtype)
            sorted_places = places[order]
            for block, start, stop in zip(blocks, bounds, bounds[1:], strict=False):
                if stop - start == 1:
                    out[order[start]] = _decoded(block)[sorted_places[start]]
                else:
                    out[order[start:stop]] = _decoded(block).take(sorted_places[start:stop], axis=0)
            return out

        return Started(cost, finish)

    def runs(self, starts: np.ndarray, stops: np.ndarray) -> Started:
        """A new array for each run of entries."""
        chunk = self._chunk
        runs = list(zip(starts.tolist(), stops.tolist(), strict=True))
        spans = [
            range(a // chunk, -(-b // chunk)) if a < b and not self._empty else range(0) for a, b in runs
        ]
        numbers = sorted({number for span in spans for number in span})
        found, cost = self._cache.request(numbers)
        blocks = dict(zip(numbers, found, strict=True))

        def one(start: int, stop: int, span: range) -> np.ndarray:
            pieces = [_decoded(blocks[n])[max(0, start - n * chunk) : stop - n * chunk] for n in span]
            return np.concatenate(pieces) if pieces else np.empty((stop - start, *self._entry), self._dtype)

        return Started(cost, lambda: [one(*run, span) for run, span in zip(runs, spans, strict=True)])
