"""A stored array that a job writes with its axes in another order."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewise.geometry.boxes import Box
from tilewise.storage.sources.base import Sink


class TransposedSink:
    """Axis `i` of `sink` is axis `order[i]` of this."""

    array, in_storage = None, True

    def __init__(self, sink: Sink, order: Sequence[int]) -> None:
        self._sink, self._order, self._back = sink, tuple(order), tuple(np.argsort(order).tolist())
        self.shape, self.shard = (
            tuple(sizes[axis] for axis in self._back) for sizes in (sink.shape, sink.shard)
        )
        self.dtype = sink.dtype

    def as_stored(self, values: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(values[axis] for axis in self._order)

    def write(self, box: Box, values: np.ndarray) -> None:
        self._sink.write(self.as_stored(box), values.transpose(self._order))

    def stored(self, box: Box) -> np.ndarray | None:
        found = self._sink.stored(self.as_stored(box))
        return None if found is None else found.transpose(self._back)
