"""Boxes (one slice per axis, with explicit bounds) and regular tilings."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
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


def stops(box: Box) -> Shape:
    """The shape of the least array that holds `box`."""
    return tuple(s.stop for s in box)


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


def shrink(box: Box, factors: Sequence[int]) -> Box:
    """The blocks of `factors` cells that `box` touches."""
    return tuple(slice(s.start // f, ceil_div(s.stop, f)) for s, f in zip(box, factors, strict=True))


def tiles_touching(box: Box, tile: Sequence[int]) -> Iterator[Shape]:
    """The grid positions of the tiles that `box` touches, in C order."""
    if box_size(box) == 0:
        return iter(())
    return product(*(range(span.start, span.stop) for span in shrink(box, tile)))


def tile_parts(box: Box, tile: Sequence[int]) -> Iterator[tuple[Shape, Box, Box]]:
    """For each of `tiles_touching`: its position, and the cells that it shares with `box` as an index into each."""
    positions, in_tiles, in_box = [], [], []
    for span, side in zip(box, tile, strict=True):
        if span.stop <= span.start:
            return iter(())
        positions.append(steps := range(span.start // side, ceil_div(span.stop, side)))
        ends = [(max(i * side, span.start), min(i * side + side, span.stop), i * side) for i in steps]
        in_tiles.append([slice(start - corner, stop - corner) for start, stop, corner in ends])
        in_box.append([slice(start - span.start, stop - span.start) for start, stop, _ in ends])
    return zip(product(*positions), product(*in_tiles), product(*in_box), strict=True)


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
    """`box`, cut along a grid of `tile` that starts at the origin: a lazy sequence in C order."""

    box: Box
    tile: Shape

    @cached_property
    def _grid(self) -> Box:
        return shrink(self.box, self.tile)

    def __len__(self) -> int:
        return box_size(self._grid) if box_size(self.box) else 0

    def __getitem__(self, index: int) -> Box:
        if not 0 <= index < len(self):
            raise IndexError(index)
        spans = []
        for steps, side in zip(reversed(self._grid), reversed(self.tile), strict=True):
            index, step = divmod(index, steps.stop - steps.start)
            spans.append(slice((steps.start + step) * side, (steps.start + step + 1) * side))
        return intersect(tuple(reversed(spans)), self.box)

    def __iter__(self) -> Iterator[Box]:
        return map(self.__getitem__, range(len(self)))
