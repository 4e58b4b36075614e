"""Decoded blocks of a lazy source, so that windows sharing a chunk decode it once."""

import math
import threading
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import Future

import numpy as np

from tilewise.geometry.boxes import Shape, Tiling, box_shape, grow
from tilewise.runtime.prefetch import READERS
from tilewise.storage.sources.base import Source

# Smaller chunks are read several at a time, since each read has a cost in Python.
_LEAST_BLOCK = 2**18
_UNCHUNKED_BLOCK = 2**20


def block_shape(source: Source, whole_axes: Sequence[int] = ()) -> Shape:
    """The unit of reading: whole chunks, joined along `whole_axes` first, as all of those are wanted anyway."""
    shape = [max(n, 1) for n in source.shape]
    unit = [min(c, n) for c, n in zip(source.chunks or [1] * len(shape), shape, strict=True)]
    cells = (_LEAST_BLOCK if source.chunks else _UNCHUNKED_BLOCK) // source.dtype.itemsize
    if not source.chunks and shape:
        unit[-1] = min(shape[-1], 1024)
    block = grow(grow(unit, shape, cells, whole_axes), shape, cells)
    return tuple(min(b, n) for b, n in zip(block, shape, strict=True))


class Block:
    """A block that has been asked for. Holding it keeps its cells in memory, whatever the cache drops."""

    __slots__ = ("_index", "_read", "_row", "array")

    def __init__(self, read: Future[list[np.ndarray | None]], index: int) -> None:
        self._read, self._index = read, index
        self._row: tuple[int, ...] | None = None

    def row(self) -> tuple[int, ...]:
        """Its address and strides, once read."""
        if self._row is None:
            arrays = self._read.result()
            if (array := arrays[self._index]) is not None:
                # The list is shared with the other blocks of that read, which may outlive this one.
                self.array, arrays[self._index] = array, None
            self._row = (self.array.ctypes.data, *self.array.strides)
        return self._row

    @property
    def failed(self) -> bool:
        return self._row is None and self._read.done() and self._read.exception() is not None


class BlockCache:
    """The most recently used blocks of `source`, at most `memory` bytes of them."""

    def __init__(self, source: Source, block: Shape, memory: int) -> None:
        self._source, self._tiling = source, Tiling(source.shape, block)
        self.block_bytes = math.prod(block) * source.dtype.itemsize
        self._blocks: OrderedDict[int, Block] = OrderedDict()
        self._lock = threading.Lock()
        self.resize(memory)

    def resize(self, memory: int) -> None:
        self.capacity = max(1, memory // self.block_bytes)

    def request(self, numbers: Sequence[int]) -> tuple[list[Block], int]:
        """The blocks with these numbers, and the bytes of those whose reads this call started."""
        with self._lock:
            missing = []
            for number in numbers:
                if number in self._blocks and not self._blocks[number].failed:
                    self._blocks.move_to_end(number)
                else:
                    self._blocks.pop(number, None)
                    missing.append(number)
            # Those asked for all stay, even if they are more than fit.
            for _ in range(len(self._blocks) + len(missing) - max(self.capacity, len(numbers))):
                self._blocks.popitem(last=False)
            for some in [missing] if self._source.batched and missing else [[number] for number in missing]:
                read = READERS.get().submit(self._read, some)
                self._blocks.update((number, Block(read, i)) for i, number in enumerate(some))
            return [self._blocks[number] for number in numbers], len(missing) * self.block_bytes

    def _read(self, numbers: list[int]) -> list[np.ndarray | None]:
        boxes = [self._tiling[number] for number in numbers]
        arrays = self._source.read_many(boxes)
        for box, array in zip(boxes, arrays, strict=True):
            # Kernels go by address, so a file that shrank must not get that far.
            if array.shape != box_shape(box) or array.dtype != self._source.dtype:
                raise OSError(
                    f"The source gave {array.dtype} {array.shape} for {box}. Has it changed since it was opened?"
                )
        return list(arrays)
