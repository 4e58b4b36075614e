"""Boxes (one slice per axis, with explicit bounds) and regular tilings."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

Shape = tuple[int, ...]
Box = tuple[slice, ...]


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def whole(shape: Sequence[int]) -> Box:
    return tuple(slice(0, n) for n in shape)


def box_shape(box: Box) -> Shape:
    return tuple(s.stop - s.start for s in box)


def box_size(box: Box) -> int:
    return math.prod(box_shape(box))


def intersect(a: Box, b: Box) -> Box:
    """The common part, which has a zero-length axis if there is none."""
    starts = [max(p.start, q.start) for p, q in zip(a, b, strict=True)]
    return tuple(slice(lo, max(lo, min(p.stop, q.stop))) for lo, p, q in zip(starts, a, b, strict=True))


def relative(box: Box, outer: Box) -> Box:
    """`box` as an index into an array that holds `outer`."""
    return tuple(slice(s.start - o.start, s.stop - o.start) for s, o in zip(box, outer, strict=True))


def as_view(box: Box) -> Any:
    """`box` as an index that gives an array even where there are no axes."""
    return (*box, ...)


def with_axis(box: Box, axis: int, start: int, stop: int) -> Box:
    return (*box[:axis], slice(start, stop), *box[axis + 1 :])


def tiles_touching(box: Box, tile: Sequence[int]) -> Iterator[Shape]:
    """The grid positions of the tiles that `box` touches, in C order."""
    if box_size(box) == 0:
        return iter(())
    return product(*(range(s.start // t, ceil_div(s.stop, t)) for s, t in zip(box, tile, strict=True)))


def grow(unit: Sequence[int], shape: Sequence[int], cells: int, axes: Sequence[int] | None = None) -> Shape:
    """Double `unit` along `axes`, shortest first, until it covers `shape` or would pass `cells`."""
    tile = list(unit)
    while open_axes := [a for a in (range(len(tile)) if axes is None else axes) if tile[a] < shape[a]]:
        axis = min(reversed(open_axes), key=tile.__getitem__)
        longer = min(2 * tile[axis], ceil_div(shape[axis], unit[axis]) * unit[axis])
        if math.prod(tile) // tile[axis] * longer > cells:
            break
        tile[axis] = longer
    return tuple(tile)


@dataclass(frozen=True)
class Tiling:
    """`shape` cut into boxes of `tile`, shorter at the far edges: a lazy sequence in C order."""

    shape: Shape
    tile: Shape

    @property
    def counts(self) -> Shape:
        return tuple(ceil_div(n, t) for n, t in zip(self.shape, self.tile, strict=True))

    def __len__(self) -> int:
        return math.prod(self.counts)

    def __getitem__(self, index: int) -> Box:
        if not 0 <= index < len(self):
            raise IndexError(index)
        position = []
        for count in reversed(self.counts):
            index, at = divmod(index, count)
            position.append(at)
        return self.box(position[::-1])

    def __iter__(self) -> Iterator[Box]:
        return map(self.__getitem__, range(len(self)))

    def box(self, position: Sequence[int]) -> Box:
        return tuple(
            slice(i * t, min((i + 1) * t, n)) for i, t, n in zip(position, self.tile, self.shape, strict=True)
        )
