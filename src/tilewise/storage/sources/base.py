"""What jobs know of storage. Sources and sinks pickle, and work from any thread and after a fork."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from tilewise.geometry.boxes import Box, Shape


class Source(ABC):
    """An array to read boxes from."""

    shape: Shape
    #: In native byte order.
    dtype: np.dtype
    #: The least that one read decodes; None if any box costs only its own size.
    chunks: Shape | None = None
    #: The whole array, in any layout and byte order, if it is in memory.
    array: np.ndarray | None = None
    #: Whether one `read_many` is cheaper than as many reads side by side.
    batched = False
    #: Bytes held while reading, as a multiple of the bytes returned.
    overhead = 3

    @abstractmethod
    def read(self, box: Box) -> np.ndarray:
        """The cells of `box`, with any strides. It may be a view of the user's array: never write to it."""

    def read_many(self, boxes: Sequence[Box]) -> list[np.ndarray]:
        return [self.read(box) for box in boxes]


class Sink(Protocol):
    """An array to write, once, in boxes made of whole shards."""

    shape: Shape
    dtype: np.dtype
    #: The unit of writing: the shard, or the chunk of an array without shards.
    shard: Shape
    #: The whole NumPy array if it is in memory, for kernels that write in place; else None.
    array: Any
    #: False for a result in memory, be it another process's.
    in_storage: bool

    def write(self, box: Box, values: np.ndarray) -> None:
        """Store `values`, which the caller may reuse on return. Shards already stored may be left as they are."""

    def stored(self, box: Box) -> np.ndarray | None:
        """For each shard that `box` touches, on their grid, whether an earlier run stored it. None if none can be."""

    def has(self, box: Box) -> bool:
        """Whether an earlier run stored every shard that `box` touches."""


def native(dtype: np.dtype) -> np.dtype:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def plain(values: np.ndarray, dtype: np.dtype | None = None) -> np.ndarray:
    """`values` as an ordinary array. Masked floats become NaN, as in xarray; masked integers are refused."""
    if np.ma.is_masked(values):
        if values.dtype.kind not in "fc":
            raise ValueError(
                f"A masked {values.dtype} array has no NaN for its masked cells. Use .filled(value)."
            )
        values = np.ma.filled(values, np.nan)
    return np.asarray(values, dtype)
