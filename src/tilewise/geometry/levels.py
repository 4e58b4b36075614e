"""The levels of a pyramid: their factors, and tiles that nest from one level into the next."""

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise, product

from tilewise.geometry.boxes import Box, Shape, Tiling, ceil_div, grow, shrink
from tilewise.geometry.rechunk import times_cut


def next_step(voxel: Sequence[float]) -> Shape:
    """Double the finest axes, unless doubling all of them leaves voxels nearer to cubes."""
    finest = tuple(2 if math.isclose(size, min(voxel), rel_tol=1e-3) else 1 for size in voxel)
    doubled = [size * f for size, f in zip(voxel, finest, strict=True)]
    return (2,) * len(voxel) if max(voxel) / min(voxel) < max(doubled) / min(doubled) else finest


def usual_steps(voxel: Mapping[int, float], ndim: int) -> Iterator[Shape]:
    """Step after step, without end, given the size of a voxel along each axis that shrinks."""
    sizes = list(voxel.values())
    while True:
        step = next_step(sizes)
        by_axis = dict(zip(voxel, step, strict=True))
        yield tuple(by_axis.get(axis, 1) for axis in range(ndim))
        sizes = [size * factor for size, factor in zip(sizes, step, strict=True)]


def magnify(box: Box, factors: Sequence[int]) -> Box:
    return tuple(slice(s.start * f, s.stop * f) for s, f in zip(box, factors, strict=True))


@dataclass(frozen=True)
class Nesting:
    """Tiles for making several levels in one pass. Level 0 is read, and `steps[j]` leads from level `j`.

    A tile of a written level is whole shards, and is made from whole tiles of the level before.

    Attributes:
        cells: The box that holds level 0's cells.
        chunk: What reading level 0 decodes at a time.
        shards: Of each level. Level 0 has None if it is only read.
        seed: The tiles of the first written level are multiples of this.
        origin: Where the chunks are counted from, if not from 0.
    """

    cells: Box
    chunk: Shape
    steps: tuple[Shape, ...]
    shards: tuple[Shape | None, ...]
    seed: Shape
    origin: Shape = ()

    @property
    def first(self) -> int:
        return int(self.shards[0] is None)

    @cached_property
    def reach(self) -> list[Box]:
        """The box of each level that comes from `cells`."""
        boxes = [self.cells]
        for step in self.steps:
            boxes.append(shrink(boxes[-1], step))
        return boxes

    @cached_property
    def tiles(self) -> list[Shape]:
        """Each level's tile. One that is only read has the least whole chunks that are whole blocks."""
        ones = (1,) * len(self.cells)
        tiles: list[Shape] = []
        for level, (shard, step) in enumerate(zip(self.shards, (*self.steps, ones), strict=True)):
            if level < self.first:
                inner = self.chunk
            elif level == self.first:
                inner = self.seed
            else:
                inner = tuple(t // f for t, f in zip(tiles[-1], self.steps[level - 1], strict=True))
            tile = map(math.lcm, inner, shard or ones, step)
            # A tile that spans its axis has no border to align, and must not pass its length on.
            spans = [ceil_div(max(s.stop, 1), f) * f for s, f in zip(self.reach[level], step, strict=True)]
            tiles.append(tuple(map(min, tile, spans)))
        return tiles

    @property
    def tasks(self) -> Tiling:
        return Tiling(self.reach[-1], self.tiles[-1])

    def largest(self, level: int, tile: Shape | None = None) -> int:
        """The most cells in a tile of `level`, with the rest of the shards that its own cells lie in."""
        unit = self.shards[level] or (1,) * len(self.cells)
        spans = zip(tile or self.tiles[level], self.reach[level], unit, strict=True)
        return math.prod(min(t, s.stop - s.start // u * u) for t, s, u in spans)

    @property
    def span(self) -> Shape:
        """The cells of level 0 under a tile of the first written level: reads never cross its borders."""
        return tuple(map(operator.mul, self.tiles[1], self.steps[0])) if self.first else self.tiles[0]

    @cached_property
    def times_decoded(self) -> float:
        """How often a chunk is decoded, on average: once more for each border that cuts it."""
        axes = zip(self.cells, self.span, self.chunk, self.origin or [0] * len(self.cells), strict=True)
        return math.prod(times_cut(s.start, s.stop, span, chunk, origin) for s, span, chunk, origin in axes)

    def grown(self, cells: int, order: Sequence[Sequence[int]]) -> "Nesting":
        """With the first written tiles covering up to `cells` of level 0, grown along each group of axes in turn."""
        seed, stops = self.tiles[self.first], [s.stop for s in self.reach[self.first]]
        block = math.prod(self.steps[0]) if self.first else 1
        for axes in order:
            seed = grow(seed, stops, cells // block, axes)
        return replace(self, seed=seed)

    def better_aligned(self) -> list["Nesting"]:
        """Nestings with tiles that are longer on one axis, so that fewer of their borders cut chunks."""
        found = []
        tile = self.tiles[self.first]
        for axis, (span, chunk) in enumerate(zip(self.span, self.chunk, strict=True)):
            exact = math.lcm(span, chunk) // span
            for multiple in {min(2, exact), exact} - {1}:
                longer = replace(self, seed=(*tile[:axis], tile[axis] * multiple, *tile[axis + 1 :]))
                if longer.times_decoded < self.times_decoded:
                    found.append(longer)
        return found


def from_block_starts(box: Box, step: Shape) -> list[Box]:
    """`box` in parts for the kernels, which count blocks from their first cell: a short first block goes apart."""
    first_blocks = [min(ceil_div(s.start, f) * f, s.stop) for s, f in zip(box, step, strict=True)]
    cuts = [sorted({s.start, first, s.stop}) for s, first in zip(box, first_blocks, strict=True)]
    return list(product(*([slice(*pair) for pair in pairwise(points)] for points in cuts)))
