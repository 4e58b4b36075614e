"""A small file whose cells are held in memory until it is written. A stop loses them, so it is for one of many."""

from collections.abc import Hashable

import numpy as np

from tilewise.geometry.boxes import Box, Shape, grow
from tilewise.storage.formats.files import FileRequest
from tilewise.storage.formats.known import FileFormat
from tilewise.storage.outputs.base import Request
from tilewise.storage.outputs.file import FileOutput
from tilewise.storage.sources.arrays import ArraySource
from tilewise.storage.stores.location import Location

_BLOCK_CELLS = 2**18


class Held(ArraySource):
    """A source and a sink."""

    in_storage = False

    def __init__(self, shape: Shape, dtype: np.dtype) -> None:
        super().__init__(np.zeros(shape, dtype))
        self.shard = (1,) * len(shape)

    def write(self, box: Box, values: np.ndarray) -> None:
        self.array[box] = values

    def stored(self, box: Box) -> None:
        return None


class _InBlocks(ArraySource):
    """As a format's writer wants its cells."""

    def __init__(self, array: np.ndarray) -> None:
        super().__init__(array)
        self.chunks = self.shard = grow((1,) * array.ndim, array.shape, _BLOCK_CELLS)


class HeldFile(FileOutput):
    """The job puts its arrays, each with its overviews, in `levels`."""

    def __init__(self, location: Location, request: Request, form: FileFormat, file: FileRequest) -> None:
        super().__init__(location, request, form, file)
        self.levels: dict[Hashable, list[Held]] = {}

    def _folders(self) -> list[Location]:
        return []

    def _commit(self) -> None:
        self._write({name: [_InBlocks(level.array) for level in own] for name, own in self.levels.items()})
