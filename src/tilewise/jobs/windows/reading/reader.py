"""Reading batches of windows through one cache."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from tilewise.geometry.permutation import Permutation
from tilewise.jobs.batches.batch import Batch, index_array
from tilewise.jobs.batches.passes import Order
from tilewise.jobs.windows.layout.placement import Placement
from tilewise.jobs.windows.reading.cutter import Rows
from tilewise.jobs.windows.reading.footprint import Footprint
from tilewise.jobs.windows.reading.mixing import Mixing
from tilewise.runtime.prefetch import Pending
from tilewise.storage.sources.cache import BlockCache


class WindowReader:
    """Reads through `cache`, and keeps `ahead` bytes of reads under way for batches still to come.

    Args:
        placement: Where the windows lie in the user's array, if `footprint` is that of a scratch array of them.
        mixing: How a shuffle keeps to a few blocks at a time. None mixes all windows.
        order: What sets its shuffle apart from that of the first release, if anything.
        usual: Makes the reader of `in_usual_order`. It is kept, and so is any scratch that it keeps.
    """

    def __init__(
        self,
        footprint: Footprint,
        cache: BlockCache,
        ahead: int,
        placement: Placement | None = None,
        mixing: Mixing | None = None,
        order: str | None = None,
        usual: Callable[[], "WindowReader"] | None = None,
    ) -> None:
        self._usual = usual
        self.footprint, self.cache, self.ahead = footprint, cache, ahead if footprint.blocks else 0
        self.placement, self._mixing = footprint.placement if placement is None else placement, mixing
        self.order = order
        placement = footprint.placement
        self._cutters = {}
        # Half of the cache is for the batch in use, and half for the next one.
        batches = 1 if footprint.everything <= cache.memory else 2
        for name in footprint.variables:
            own = footprint.held(name, placement.spans) if name in footprint.blocks else 0

            share = own / max(footprint.all_held(placement.spans), 1) / batches
            self._cutters[name] = footprint.cutter(name, cache, share)
        self._halo = np.array(placement.halo) if any(placement.halo) else None

    def in_usual_order(self) -> "WindowReader":
        return self._usual() if self._usual else self

    def shuffle(self, key: int) -> Order:
        return Permutation(len(self.placement), key) if self._mixing is None else self._mixing.order(key)

    def start(self, index: np.ndarray | range) -> Pending[Any]:
        placement, cutters = self.footprint.placement, self._cutters.values()
        plain = placement.full and not placement.nested and isinstance(index, range)
        if plain and all(c.suits_stencil(placement.grid, len(index)) for c in cutters):
            parts = [Pending(partial(c.cut_run, placement.grid, int(index[0]), len(index))) for c in cutters]
        else:
            parts = self.cut(placement.origins(index_array(index)))
        return Pending(partial(self._finish, parts, index), sum(part.cost for part in parts))

    def cut(self, origins: np.ndarray, into: Sequence[Rows] | None = None) -> list[Pending[Any]]:
        """Start reading each variable's windows at these origins. `into` is as for `Cutter.start`, for each."""
        starts = origins if self._halo is None else origins - self._halo
        return [
            cutter.start(self.footprint.starts_in(name, starts), into[i] if into else None)
            for i, (name, cutter) in enumerate(self._cutters.items())
        ]

    def makers(self, n: int) -> list[Callable[[], np.ndarray]]:
        """For each variable, a function that gives one and the same empty batch of `n`."""
        return [cache(partial(np.empty, (n, *c.shape), c.dtype)) for c in self._cutters.values()]

    def _finish(self, parts: list[Pending[Any]], index: np.ndarray | range) -> Batch:
        return Batch(self._as_data([part.finish() for part in parts]), index, self.placement)

    def _as_data(self, arrays: list[np.ndarray]) -> Any:
        if self.placement is not self.footprint.placement:  # Each gathered window is one row of its array.
            arrays = [array[:, 0] for array in arrays]
        return dict(zip(self._cutters, arrays, strict=True)) if self.footprint.several else arrays[0]

    def zeros(self) -> Any:
        """The data of a batch of one window of zeros."""
        return self._as_data([np.zeros((1, *c.shape), c.dtype) for c in self._cutters.values()])
