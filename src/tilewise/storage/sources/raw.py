"""A temporary array of uncompressed cells, which is quick to write and to read in part, also after a fork."""

import itertools
import math
import os
from collections.abc import Iterator

import numpy as np

from tilewise.geometry.boxes import (
    Box,
    Shape,
    Tiling,
    box_shape,
    ceil_div,
    intersect,
    relative,
    shrink,
    whole,
)
from tilewise.geometry.levels import magnify
from tilewise.storage.sources.base import Source
from tilewise.storage.stores.location import Location

_SLAB_BYTES = 2**21


class RawArray(Source):
    """Each `shard` is one file, with no header. It holds a grid of `piece`s, each whole, both in C order.

    It is a sink too. `chunks` is the block that readers are meant to take, which may span several shards.
    """

    overhead = 2
    in_storage = True

    def __init__(
        self, location: Location, shape: Shape, dtype: np.dtype, shard: Shape, piece: Shape, chunks: Shape
    ) -> None:
        self.location, self.shape, self.dtype = location, shape, dtype
        self.shard, self.piece, self.chunks = shard, piece, chunks
        self.waits = location.local is None
        self._piece_bytes = math.prod(piece) * dtype.itemsize

    @property
    def nbytes(self) -> int:
        """Of all the files, with the padding of the pieces at each shard's far edges."""
        axes = zip(self.shape, self.shard, self.piece, strict=True)
        pieces = [
            n // shard * ceil_div(shard, piece) + ceil_div(n % shard, piece) for n, shard, piece in axes
        ]
        return math.prod(pieces) * self._piece_bytes

    def _shards(self, box: Box) -> Iterator[tuple[str, Box, Shape]]:
        """The key, the cells and the grid of pieces of each shard that `box` touches."""
        for at in itertools.product(*(range(s.start, s.stop) for s in shrink(box, self.shard))):
            cells = tuple(
                slice(i * s, min(i * s + s, n)) for i, s, n in zip(at, self.shard, self.shape, strict=True)
            )
            yield ".".join(map(str, at)), cells, tuple(map(ceil_div, box_shape(cells), self.piece))

    def stored(self, box: Box) -> np.ndarray:
        shards = list(self._shards(box))
        found = self.location.exist([key for key, _, _ in shards])
        for i, (key, _, grid) in enumerate(shards):
            if found[i] and self.location.local:  # A power cut may have cut the file short.
                found[i] = os.path.getsize(self.location.local / key) == math.prod(grid) * self._piece_bytes
        return np.reshape(found, box_shape(shrink(box, self.shard)))

    def write(self, box: Box, values: np.ndarray) -> None:
        for key, cells, grid in self._shards(box):
            self.location.put_parts(key, self._slabs(values[relative(cells, box)], grid), sync=False)

    def _slabs(self, values: np.ndarray, grid: Shape) -> Iterator[memoryview]:
        """A shard's bytes, a few pieces at a time, so that no second copy of it is held."""
        slab, room = [1] * len(grid), max(1, _SLAB_BYTES // self._piece_bytes)
        for axis in reversed(range(len(grid))):
            slab[axis] = min(grid[axis], room)
            room = room // grid[axis] or 1
        for pieces in Tiling(whole(grid), tuple(slab)):
            cells = magnify(pieces, self.piece)
            part = values[cells]
            if part.shape != box_shape(cells):
                padded = np.zeros(box_shape(cells), self.dtype)
                padded[whole(part.shape)] = part
                part = padded
            split = part.reshape(
                [n for pair in zip(box_shape(pieces), self.piece, strict=True) for n in pair]
            )
            by_piece = split.transpose(*range(0, split.ndim, 2), *range(1, split.ndim, 2))
            yield _as_bytes(np.ascontiguousarray(by_piece, self.dtype)).data

    def read(self, box: Box) -> np.ndarray:
        out = np.empty(box_shape(box), self.dtype)
        for key, cells, grid in self._shards(box):
            common = intersect(box, cells)
            wanted, into = relative(common, cells), out[relative(common, box)]
            pieces = shrink(wanted, self.piece)
            counts = box_shape(pieces)
            direct = into.shape == self.piece and math.prod(counts) == 1 and into.flags.c_contiguous
            buffer = into if direct else np.empty(counts + self.piece, self.dtype)
            self.location.read_into(key, self._runs(pieces, grid, _as_bytes(buffer)))
            if not direct:
                in_order = buffer.transpose(
                    [a for axis in range(len(grid)) for a in (axis, axis + len(grid))]
                )
                covered = magnify(pieces, self.piece)
                into[...] = in_order.reshape(box_shape(covered))[relative(wanted, covered)]
        return out

    def _runs(self, pieces: Box, grid: Shape, buffer: np.ndarray) -> list[tuple[int, np.ndarray]]:
        """The stretches of a file that hold `pieces`: where each starts, and its part of `buffer`."""
        firsts = [0]
        for span, count in zip(pieces[:-1], grid[:-1], strict=True):
            firsts = [first * count + i for first in firsts for i in range(span.start, span.stop)]
        starts = [(first * grid[-1] + pieces[-1].start) * self._piece_bytes for first in firsts]
        return list(zip(starts, buffer.reshape(len(starts), -1), strict=True))


def _as_bytes(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)
