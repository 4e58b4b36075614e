"""A source that was sliced, reversed or transposed."""

import hashlib
import math
from collections.abc import Sequence
from itertools import pairwise, product
from typing import Any

import numpy as np

from tilewise.geometry.boxes import Box, box_shape
from tilewise.storage.sources.base import Source
from tilewise.storage.sources.cache import read_shared
from tilewise.storage.sources.derived import Derived

#: The positions to take along one axis. One number drops the axis.
Pick = int | range | np.ndarray


class Picked(Derived):
    """`picks` has an entry for each axis of `source`. The axes that remain are then put in `order`."""

    def __init__(self, source: Source, picks: Sequence[Pick], order: Sequence[int]) -> None:
        super().__init__(source, source.dtype)
        self._picks = [range(pick, pick + 1) if isinstance(pick, int) else pick for pick in picks]
        kept = [axis for axis, pick in enumerate(picks) if not isinstance(pick, int)]
        #: For each of its own axes, that of the source.
        self._axes = [kept[axis] for axis in order]
        self._dropped = [axis for axis in range(len(picks)) if axis not in kept]
        self.shape, self.origin = tuple(len(self._picks[axis]) for axis in self._axes), ()
        self._units = source.chunks or source.page or (1,) * len(picks)
        sides, in_step = zip(*map(_chunk_of, self._picks, self._units), strict=True) if picks else ((), ())
        own = tuple(sides[axis] for axis in self._axes)
        self.chunks, self.page = source.chunks and own, source.page and own
        # Its blocks then cut the source's chunks, which are kept in the job's cache for their neighbours.
        self._cuts = bool(source.chunks) and not all(in_step)
        decoded = math.prod(map(min, self._units, source.shape)) / math.prod(sides)
        self.overhead = math.ceil(source.overhead * min(decoded, 16)) + self._cuts
        self.shares = min((source.shares + self._cuts) * decoded, 2)

    @classmethod
    def of(
        cls, source: Source, picks: Sequence[Pick] | None = None, order: Sequence[int] | None = None
    ) -> Source:
        """By default all cells are taken, in their own order."""
        every = list(map(range, source.shape))
        picks = every if picks is None else list(map(_as_range, picks))
        plain = list(range(sum(not isinstance(pick, int) for pick in picks)))
        order = plain if order is None else list(order)
        same = order == plain and all(
            isinstance(a, range) and a == b for a, b in zip(picks, every, strict=True)
        )
        return source if same else cls(source, picks, order)

    def _described(self) -> str:
        picks = [pick if isinstance(pick, range) else pick.tolist() for pick in self._picks]
        return hashlib.blake2b(repr((picks, self._axes)).encode(), digest_size=8).hexdigest()

    def version(self) -> str:
        return f"{self._described()} {self.source.version()}"

    def recipe(self, files: bool = True) -> str:
        return self.source.recipe(files)

    def _wanted(self, box: Box) -> list[Any]:
        wanted = list(self._picks)
        for axis, span in zip(self._axes, box, strict=True):
            wanted[axis] = wanted[axis][span]
        return wanted

    def lacks(self, box: Box) -> bool:
        return self.source.lacks(tuple(slice(min(each), max(each) + 1) for each in self._wanted(box)))

    def read_many(self, boxes: Sequence[Box]) -> list[np.ndarray]:
        parts = [list(product(*map(_runs, self._wanted(box), self._units))) for box in boxes]
        asked = [tuple(span for _, span, _ in part) for own in parts for part in own]
        found = iter(
            (read_shared(self.source, box) for box in asked) if self._cuts else self.source.read_many(asked)
        )
        results, turn = [], (*self._axes, *self._dropped)
        for box, own in zip(boxes, parts, strict=True):
            out = np.empty([len(each) for each in self._wanted(box)], self.dtype)
            for part in own:
                values = next(found)
                for axis, (_, _, inside) in enumerate(part):
                    values = values[(*[slice(None)] * axis, inside)]
                if len(own) == 1:  # A view would keep all that was read alive.
                    out = (
                        values
                        if values.size == math.prod(s.stop - s.start for _, s, _ in part)
                        else values.copy()
                    )
                else:
                    out[tuple(into for into, _, _ in part)] = values
            results.append(out.transpose(turn).reshape(box_shape(box)))
        return results


def _as_range(pick: Pick) -> Pick:
    if not isinstance(pick, np.ndarray):
        return pick
    step = int(pick[1] - pick[0]) if len(pick) > 1 else 1
    even = len(pick) and step and (np.diff(pick) == step).all()
    return range(int(pick[0]), int(pick[-1]) + step, step) if even else pick


def _chunk_of(pick: range | np.ndarray, side: int) -> tuple[int, bool]:
    """How many picked cells lie in one chunk of the source, and whether blocks of so many keep to its chunks."""
    numbers = np.asarray(pick) // side
    if not len(numbers) or numbers.min() == numbers.max():
        return max(len(numbers), 1), True
    starts = np.flatnonzero(np.diff(numbers)) + 1
    count = int(np.diff(starts, prepend=0, append=len(numbers)).max())
    return count, not (starts % count).any() and len(np.unique(numbers)) == len(starts) + 1


def _runs(wanted: range | np.ndarray, side: int) -> list[tuple[slice, slice, Any]]:
    """Reads along one axis that skip the chunks with nothing wanted.

    Each is: its place among the wanted cells, the cells to read, and which of those to take.
    """
    if not len(wanted):
        return []
    if isinstance(wanted, range) and abs(wanted.step) <= side:
        low, high = sorted((wanted[0], wanted[-1]))
        return [(slice(None), slice(low, high + 1), slice(None, None, wanted.step))]
    cells = np.asarray(wanted)
    ends = [0, *(np.flatnonzero(np.abs(np.diff(cells // side)) > 1) + 1).tolist(), len(cells)]
    runs = [(slice(start, stop), cells[start:stop]) for start, stop in pairwise(ends)]
    return [(into, slice(int(some.min()), int(some.max()) + 1), some - some.min()) for into, some in runs]
