"""A source seen with its axes in another order, or from another origin."""

from collections.abc import Iterable, Sequence

import numpy as np

from tilewise.geometry.boxes import Box, box_shape, box_size, intersect, relative, whole
from tilewise.storage.sources.base import Source
from tilewise.storage.stores.location import Location


class Rearranged(Source):
    """`box` of the source once its axes are in the order `axes`, where None is a new axis of length 1.

    Cells outside the source are zeros. Booleans may be seen as `uint8`.
    """

    def __init__(self, source: Source, axes: Sequence[int | None], box: Box, dtype: np.dtype) -> None:
        self._source, self._axes, self._box = source, axes, box
        self._held = whole([1 if axis is None else source.shape[axis] for axis in axes])
        self.shape, self.dtype = box_shape(box), dtype
        self.batched, self.overhead, self.waits = source.batched, source.overhead, source.waits
        self.shares = source.shares
        origins = source.origin or [0] * len(source.shape)
        self.origin = tuple(
            (0 if a is None else origins[a]) - s.start for a, s in zip(axes, box, strict=True)
        )
        self.chunks = source.chunks and tuple(1 if axis is None else source.chunks[axis] for axis in axes)

    @classmethod
    def of(
        cls, source: Source, axes: Iterable[int | None], box: Box, dtype: np.dtype | None = None
    ) -> Source:
        axes, dtype = tuple(axes), source.dtype if dtype is None else dtype
        same = (axes, box, dtype) == (tuple(range(len(source.shape))), whole(source.shape), source.dtype)
        return source if same else cls(source, axes, box, dtype)

    @property
    def array(self) -> np.ndarray | None:  # type: ignore[override]
        array = self._source.array
        return self._arranged(array) if array is not None and self._box == self._held else None

    def version(self) -> str:
        return f"{self._axes} {self._box} {self._source.version()}"

    def locations(self) -> Iterable[Location]:
        return self._source.locations()

    def _arranged(self, values: np.ndarray) -> np.ndarray:
        values = values.transpose([axis for axis in self._axes if axis is not None])
        values = np.expand_dims(values, [new for new, axis in enumerate(self._axes) if axis is None])
        return values.view(self.dtype) if values.dtype.kind == "b" else values

    def read_many(self, boxes: Sequence[Box]) -> list[np.ndarray]:
        moved = [
            tuple(slice(s.start + o.start, s.stop + o.start) for s, o in zip(box, self._box, strict=True))
            for box in boxes
        ]
        inside = [intersect(box, self._held) for box in moved]
        order = [self._axes.index(axis) for axis in range(len(self._source.shape))]
        wanted = [tuple(box[k] for k in order) for box in inside if box_size(box)]
        parts = iter(self._source.read_many(wanted))
        results = []
        for box, part in zip(moved, inside, strict=True):
            if box == part and box_size(part):
                results.append(self._arranged(next(parts)))
                continue
            results.append(np.zeros(box_shape(box), self.dtype))
            if box_size(part):
                results[-1][relative(part, box)] = self._arranged(next(parts))
        return results
