"""Choosing what windows are read from: the source, a copy of it in other blocks, or the windows gathered."""

import math
import os
import weakref
from collections.abc import Callable, Hashable, Iterable
from contextlib import ExitStack
from typing import Any

import numpy as np

from tilewise.engine.copying import BEARABLE_DECODES, MOST_DECODES, Copies, can_copy, is_heavy
from tilewise.engine.options import Options
from tilewise.engine.stages import filled
from tilewise.geometry.boxes import Shape, grow
from tilewise.geometry.rechunk import halved
from tilewise.jobs.windows.layout.placement import Placement
from tilewise.jobs.windows.reading import decodes
from tilewise.jobs.windows.reading.decodes import Decodes, worst
from tilewise.jobs.windows.reading.footprint import Footprint
from tilewise.jobs.windows.reading.gathering import Gathering
from tilewise.jobs.windows.reading.mixing import Mixing
from tilewise.jobs.windows.reading.reader import WindowReader
from tilewise.runtime.budget import require_fits, settle_budget
from tilewise.runtime.prefetch import read_ahead
from tilewise.storage.sources.cache import BlockCache
from tilewise.storage.sources.raw import RawArray
from tilewise.storage.stores.location import Location

#: A shuffle of overlapping windows may decode a chunk this often.
_MOST_WITH_OVERLAP = 1.95
_LEAST_BLOCK, _LARGEST_BLOCK = 2**16, 2**21
#: Gathering may take this many times the source's bytes, since a copy is slow to read a few cells at a time.
_MOST_GATHERED = 8
#: So many small windows are gathered before a shuffle. They then mix better, and working out their decodes is slow.
_MANY_POINTS = 2**16


def copyable(footprint: Footprint) -> list[Hashable]:
    """A copy's blocks are shaped for windows on one grid, so members on several are read as they are."""
    names = [] if footprint.placement.nested else footprint.blocks
    return [name for name in names if can_copy(footprint.variables[name].source)]


def heavy(footprint: Footprint, options: Options) -> list[Hashable]:
    """The variables with chunks that a budget need not hold, since they can be copied."""
    names = copyable(footprint) if options.scratch is not False else []
    return [name for name in names if is_heavy([footprint.variables[name].source])]


def as_if_copied(footprint: Footprint, names: Iterable[Hashable], budget: int = 0) -> Footprint:
    """For sizing a job before its copies are planned. Without a `budget`, they have the smallest blocks."""
    stand_ins = {}
    for name in names:
        source, block = footprint.variables[name].source, _block(footprint, name, budget, by_rows=False)
        stand_ins[name] = RawArray(Location(""), source.shape, source.dtype, block, block, block)
    return footprint.reading(stand_ins)


def _block(footprint: Footprint, name: Hashable, budget: int, by_rows: bool) -> Shape:
    """A copy's block: whole steps from one window to the next, joined into a near cube or along the last axes."""
    placement, source, columns = (
        footprint.placement,
        footprint.variables[name].source,
        footprint.columns[name],
    )
    # The budget is known to hold the source's own block. A larger one must be a trifle beside it.
    nbytes = max(min(budget // 48, footprint.block(name)), budget // 128, _LEAST_BLOCK)
    cells = min(nbytes, _LARGEST_BLOCK) // source.dtype.itemsize
    steps = [
        min(span, max(a.stride, span // 2))
        for a, span in zip(placement.grid.axes, placement.spans, strict=True)
    ]
    unit = halved(
        [n if c < 0 else min(steps[c], n) for c, n in zip(columns, source.shape, strict=True)], cells
    )
    windowed = sorted((axis for axis, c in enumerate(columns) if c >= 0), key=columns.__getitem__)
    for axes in [[axis] for axis in reversed(windowed)] if by_rows else [windowed]:
        unit = grow(unit, source.shape, cells, axes)
    return tuple(map(min, unit, source.shape))


def copied(
    footprint: Footprint, names: Iterable[Hashable], copies: Copies, cache: int | None = None
) -> Footprint:
    """Plan copies of these variables. With the `cache` of a pass in order, their blocks are shaped for that pass."""
    budget, sources = copies.options.budget, {}
    by_rows = False
    if cache is not None and footprint.placement.full:
        by_rows = worst(decodes.in_order(as_if_copied(footprint, names, budget), cache, 1)) > MOST_DECODES
    for name in names:
        source = footprint.variables[name].source
        sources[name] = copies.copy(source, _block(footprint, name, budget, by_rows), name)
    return footprint.reading(sources)


def unsuited(
    footprint: Footprint, found: Decodes, too_large: Iterable[Hashable], most: float
) -> list[Hashable]:
    return [name for name in copyable(footprint) if found[name] > most or name in too_large]


def rerouted(
    footprint: Footprint, found: Decodes, too_large: list[Hashable], copies: Copies, cache: int
) -> Footprint | None:
    """For windows read in their own order, which directly would cost `found`. None if they are to be read so."""
    placement = footprint.placement
    if not (names := unsuited(footprint, found, too_large, MOST_DECODES)):
        return None
    nbytes, windows = sum(map(footprint.size, names)), len(placement) * footprint.window
    plain = all(not s.dtype.hasobject and s.dtype.kind != "T" and s.shape for s in footprint.data.sources)
    most = nbytes * (1 if placement.scattered is None else _MOST_GATHERED)
    gathers = plain and not placement.full and 0 < windows <= most
    if not copies.allows(worst(found), footprint.sources(names), windows if gathers else nbytes):
        return None
    if not gathers:
        return copied(footprint, names, copies, cache)
    gathering = Gathering(footprint, copies)
    if names := unsuited(footprint, gathering.decodes(), too_large, MOST_DECODES):
        gathering = Gathering(copied(footprint, names, copies), copies)
    return gathering.finish()


def in_own_order(footprint: Footprint, cache: int, n: int) -> Decodes:
    if footprint.everything <= cache or not len(footprint.placement):
        return dict.fromkeys(footprint.blocks, 1.0)
    if footprint.placement.full:
        return decodes.in_order(footprint, cache, n)
    return decodes.simulated(footprint, cache, n, [np.arange(len(footprint.placement))])


def _cache_for(footprint: Footprint, n: int, budget: int) -> tuple[int, int]:
    """The bytes of the cache, and of reading ahead."""
    room = budget - n * footprint.window
    ahead, decoding = read_ahead(room)
    return footprint.everything if footprint.lazy_bytes <= budget else room - decoding, ahead


def direct_reader(
    footprint: Footprint, n: int, memory: int | None, placement: Placement | None = None
) -> WindowReader:
    """For windows that are asked for in any order, `n` at a time."""
    require_fits(n * footprint.window, f"A batch of {n} windows", "Use a smaller batch_size.")
    cache, ahead = _cache_for(footprint, n, settle_budget(memory, n * footprint.window + footprint.least))
    return WindowReader(footprint, BlockCache(cache), ahead, placement)


class Route:
    """How passes over all the windows are read. Making one fills its scratch, which lasts as long as it does."""

    def __init__(self, source: Footprint, n: int, shuffle: bool, options: Options) -> None:
        batch, large = n * source.window, heavy(source, options)
        require_fits(batch, f"A batch of {n} windows", "Use a smaller batch_size.")
        budget = settle_budget(options.memory, batch + as_if_copied(source, large).least)
        too_large = large if batch + source.least > budget else []
        copies, cache = Copies(options), _cache_for(source, n, budget)[0]
        self._placement, self._footprint, self._mixing = source.placement, source, None
        self._direct = source, n, budget
        self._order: str | None = None
        if not shuffle:
            found = in_own_order(source, cache, n)
            self._footprint = rerouted(source, found, too_large, copies, cache) or source
        elif (source.everything > cache and len(source.placement)) or too_large:
            self._footprint, self._mixing = _shuffled(source, n, budget, too_large, copies)
            usual = Mixing.of(source, cache).cell if source.everything > cache else None
            if (self._mixing and self._mixing.cell) != usual or self._footprint.blocks != source.blocks:
                self._order = str(self._mixing or "all windows at once")
        self._cache, self._ahead = _cache_for(self._footprint, n, budget)
        if self._footprint.blocks != source.blocks:
            self._cache = min(self._cache, _cache_of_copy(budget))
        if self._footprint.placement is not self._placement:
            self._cache = min(self._cache, _cache_of_gathered(budget) if shuffle else budget // 6)
        # With room to spare for all of the source, its blocks have no bearing on the order or the decodes.
        if self._footprint is source and batch + 2 * (joined := source.joined()).everything <= budget:
            self._footprint, self._cache = joined, joined.everything

        if copies.stages:
            stack = ExitStack()
            stack.enter_context(filled(copies.stages, options, copies.scratch))
            weakref.finalize(self, _close_in, os.getpid(), stack.close)

    def reader(self) -> WindowReader:
        """It keeps this route, and so its scratch, alive."""
        cache = BlockCache(self._cache)
        return WindowReader(
            self._footprint, cache, self._ahead, self._placement, self._mixing, self._order, self._usual
        )

    def _usual(self) -> WindowReader:
        """It reads the source itself, in the order that a state saved by the first release counts in."""
        source, n, budget = self._direct
        cache, ahead = _cache_for(source, n, budget)
        return WindowReader(
            source,
            BlockCache(cache),
            ahead,
            mixing=Mixing.of(source, cache) if source.everything > cache else None,
        )


def _cache_of_copy(budget: int) -> int:
    """The allocator still holds some of what the copying used, and a block of a copy is cheap to read again."""
    return budget * 3 // 5


def _cache_of_gathered(budget: int) -> int:
    """The rest is for the windows' origins and their places in the order."""
    return budget * 2 // 5


def _close_in(owner: int, close: Callable[[], Any]) -> None:
    """A forked worker shares the scratch of the process that made it, and must leave it there."""
    if os.getpid() == owner:
        close()


def _shuffled(
    source: Footprint, n: int, budget: int, too_large: list[Hashable], copies: Copies
) -> tuple[Footprint, Mixing | None]:
    """The order depends on nothing but the arguments, since all ranks must agree on it."""
    placement, cache = source.placement, _cache_for(source, n, budget)[0]
    overlap = placement.scattered is not None or any(
        a.stride < s for a, s in zip(placement.grid.axes, placement.spans, strict=True)
    )
    most = _MOST_WITH_OVERLAP if overlap else MOST_DECODES
    small = len(placement) * source.window <= source.lazy_bytes // 2
    if placement.scattered is not None and len(placement) >= _MANY_POINTS and small:
        hopeless = dict.fromkeys(source.blocks, math.inf)
        if (gathered := rerouted(source, hopeless, too_large, copies, cache)) is not None:
            cache = _cache_of_gathered(budget)
            return gathered, None if gathered.everything <= cache else Mixing.of(gathered, cache)
    mixing = Mixing.of(source, cache)
    found = mixing.decodes(n)
    if not (names := unsuited(source, found, too_large, most)):
        return source, mixing
    if not too_large and (larger := mixing.within(most, n)):
        return source, larger
    if not copies.allows(math.inf if too_large else worst(found), source.sources(names)):
        return source, mixing
    if worst(found) <= BEARABLE_DECODES and not too_large:
        # A rank with no room for the copy reads the source itself, so the order and the blocks stay as they are.
        same = {name: copies.copy(source.variables[name].source, source.blocks[name], name) for name in names}
        return source.reading(same), mixing
    footprint = copied(source, names, copies)
    cache = min(_cache_for(footprint, n, budget)[0], _cache_of_copy(budget))
    # Other blocks give other cells, which may in turn not suit a variable that was not copied.
    mixing = Mixing.of(footprint, cache)
    if others := unsuited(footprint, mixing.decodes(n), [], most):
        mixing = Mixing.of(footprint := copied(footprint, others, copies), cache)
    return footprint, None if footprint.everything <= cache else mixing
