"""A source dressed as a lazy xarray variable, and the way back."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from xarray.backends import BackendArray
from xarray.core import indexing

from tilewise.geometry.boxes import box_shape
from tilewise.storage.sources.base import Source


class _Backend(BackendArray):
    def __init__(self, source: Source) -> None:
        self.source, self.shape, self.dtype = source, source.shape, source.dtype

    def __getitem__(self, key: indexing.ExplicitIndexer) -> np.ndarray:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.BASIC, self._read)

    def _read(self, key: tuple[Any, ...]) -> np.ndarray:
        picked = [range(n)[k] for k, n in zip(key, self.shape, strict=True)]
        spans = [range(p, p + 1) if isinstance(p, int) else p for p in picked]
        shape = [len(p) for p in picked if isinstance(p, range)]
        return (self._read_spans(spans) if all(spans) else np.empty(shape, self.dtype)).reshape(shape)

    def _read_spans(self, spans: list[range]) -> np.ndarray:
        """Strided reads go in halves until small, so that a thumbnail never holds the whole array."""
        box = tuple(slice(span[0], span[-1] + 1) for span in spans)
        if all(span.step == 1 for span in spans):
            return self.source.read(box)
        sizes = box_shape(box)
        if np.prod(sizes, dtype=float) * self.dtype.itemsize <= 2**25:
            return self.source.read(box)[tuple(slice(None, None, span.step) for span in spans)].copy()
        axis = int(np.argmax(np.divide(sizes, self.source.chunks or 1) * (np.array(sizes) > 1)))
        middle = len(spans[axis]) // 2
        halves = [
            [*spans[:axis], half, *spans[axis + 1 :]] for half in (spans[axis][:middle], spans[axis][middle:])
        ]
        return np.concatenate([self._read_spans(half) for half in halves], axis)


def lazy_variable(
    source: Source, dims: Sequence[Hashable], attrs: Mapping[Any, Any] | None = None
) -> xr.Variable:
    encoding = {"preferred_chunks": dict(zip(dims, source.chunks, strict=True))} if source.chunks else {}
    lazy: Any = indexing.LazilyIndexedArray(_Backend(source))
    return xr.Variable(dims, indexing.CopyOnWriteArray(lazy), attrs, encoding)


def source_behind(variable: xr.Variable) -> Source | None:
    """The source of a `lazy_variable` that has not been sliced, transposed, decoded or written to since."""
    data: Any = variable._data
    while isinstance(data, indexing.CopyOnWriteArray):
        data = data.array
    if type(data) is not indexing.LazilyIndexedArray or not isinstance(data.array, _Backend):
        return None
    spans = zip(data.key.tuple, data.array.shape, strict=True)
    return (
        data.array.source if all(isinstance(k, slice) and range(n)[k] == range(n) for k, n in spans) else None
    )
