"""The shapes for copying an array from one chunking to another. They follow from shapes and sizes alone."""

import math
from collections.abc import Sequence

import numpy as np

from tilewise.geometry.boxes import Shape, ceil_div, grow

#: Counts along an axis are taken from at most this many of its parts, and scaled. They repeat soon.
SAMPLE = 4096


def copy_layout(shape: Shape, chunk: Shape, block: Shape, cells: int) -> tuple[Shape, Shape]:
    """The box that one task copies, of up to `cells`, and the pieces that it is stored in.

    A box is whole chunks, so that each is decoded once. A later read of one `block` takes a piece from each box
    that it touches, so boxes grow first along the axes where the block is the longer.
    """
    box = [min(c, n) for c, n in zip(chunk, shape, strict=True)]
    for goal in (block, shape):
        goal = tuple(map(min, goal, shape))
        box = list(grow(box, goal, cells))
        for axis in reversed(range(len(box))):  # Doubling may have left nearly half of the room.
            fitting = cells // (math.prod(box) // box[axis]) // chunk[axis]
            if goal != shape:
                box[axis] = max(box[axis], min(fitting, ceil_div(goal[axis], chunk[axis])) * chunk[axis])
    box = list(map(min, box, shape))
    return tuple(box), tuple(map(min, box, block))


def times_cut(start: int, stop: int, tile: int, chunk: int, origin: int = 0) -> float:
    """How often a chunk of `start:stop` is read, on average, if each `tile` reads all the chunks that it touches.

    Tiles are counted from 0, and chunks from `origin`.
    """
    borders = range((start // tile + 1) * tile, stop, tile)
    sample = np.array(borders[:SAMPLE], np.int64)
    cuts = np.count_nonzero((sample - origin) % chunk) * len(borders) / max(len(sample), 1)
    chunks = ceil_div(stop - origin, chunk) - (start - origin) // chunk
    return 1 + float(cuts) / max(chunks, 1)


def halved(shape: Sequence[int], cells: int) -> Shape:
    """`shape` with its longest side halved until it has at most `cells`."""
    sides = list(shape)
    while math.prod(sides) > max(cells, 1):
        longest = sides.index(max(sides))
        sides[longest] = ceil_div(sides[longest], 2)
    return tuple(sides)
