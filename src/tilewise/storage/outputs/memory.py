"""A result in the driver's memory, which workers in other processes can write to all the same."""

import uuid
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from tilewise.geometry.boxes import Box, Shape
from tilewise.runtime.receipts import post
from tilewise.storage.sources.arrays import ArraySource

_LIVE: WeakValueDictionary[str, "MemorySink"] = WeakValueDictionary()


class MemorySink(ArraySource):
    """It starts as zeros. Its pickle holds no cells, and sends what is written to it back here."""

    def __init__(self, shape: Shape, dtype: np.dtype) -> None:
        super().__init__(np.zeros(shape, dtype))
        self._token = uuid.uuid4().hex
        _LIVE[self._token] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _FarSink, (self._token, self.shape, self.dtype)


class _FarSink:
    array = None
    in_storage = False

    def __init__(self, token: str, shape: Shape, dtype: np.dtype) -> None:
        self._token, self.shape, self.dtype, self.shard = token, shape, dtype, (1,) * len(shape)

    def write(self, box: Box, values: np.ndarray) -> None:
        post(partial(_deliver, self._token, box, values.copy()))

    def stored(self, box: Box) -> None:
        return None

    def has(self, box: Box) -> bool:
        return False


def _deliver(token: str, box: Box, values: np.ndarray) -> None:
    _LIVE[token].write(box, values)
