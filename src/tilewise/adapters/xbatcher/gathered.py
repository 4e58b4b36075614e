"""One variable's values for an xbatcher batch, by tilewise's gather."""

import math

import numpy as np
import xarray as xr

from tilewise.adapters.xbatcher.layout import BatchLayout, Origins, Selector
from tilewise.adapters.xbatcher.values import Values
from tilewise.geometry.grid import Grid
from tilewise.jobs.windows.cutter import Cutter
from tilewise.storage.sources.cache import BlockCache
from tilewise.storage.sources.wrapping import as_source


class GatheredValues(Values):
    """Cuts with a `Cutter`, which reads each chunk of a lazy variable once while it stays in `cache`."""

    def __init__(self, variable: xr.Variable, layout: BatchLayout, cache: BlockCache) -> None:
        super().__init__(variable, layout, load=False, concat=False)
        columns = [self._cut_dims.index(dim) if dim in layout.sizes else -1 for dim in variable.dims]
        spans = [layout.sizes[dim] for dim in self._cut_dims]
        self._source = as_source(variable)
        self._cutter = Cutter(self._source, columns, spans, cache=cache)
        # Without chunks there is no decoding to share, and a large window is read fastest in one piece.
        large = math.prod(self._cutter.shape) >= math.prod(self._cutter.block)
        self._read_whole = large and self._source.chunks is None
        self._grid = Grid(tuple(layout.runs[dim].axis for dim in self._cut_dims))

    def window(self, cells: Selector) -> xr.Variable:
        if self._read_whole:
            box = tuple(cells.get(dim, slice(0, n)) for dim, n in self.variable.sizes.items())
            return self.labelled(self.variable.dims, np.require(self._source.read(box), requirements="W"))
        starts = np.array([[cells[dim].start for dim in self._cut_dims]], np.int64)
        return self.labelled(self.variable.dims, self._cutter.cut(starts)[0])

    def windows(self, origins: Origins) -> np.ndarray:
        ranges = [origins[dim] for dim in self._cut_dims]
        counts = tuple(map(len, ranges))
        if counts == self._grid.counts:
            cut = self._cutter.cut_run(self._grid, 0, len(self._grid))
        else:
            starts = np.empty((*counts, len(counts)), np.int64)
            for column, at in enumerate(ranges):
                starts[..., column].swapaxes(column, -1)[...] = np.arange(at.start, at.stop, at.step)
            cut = self._cutter.cut(starts.reshape(-1, len(counts)))
        return cut.reshape(counts + self._cutter.shape)
