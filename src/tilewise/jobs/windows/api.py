"""`tw.windows`: equal windows over an array."""

import copy
import math
import numbers
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import product
from typing import Any, Self

import numpy as np
import xarray as xr

from tilewise.coords.frame import Frame
from tilewise.engine.arguments import extents, per_windowed, whole_numbers
from tilewise.engine.copying import Copies
from tilewise.engine.display import Summarised
from tilewise.engine.inputs import Input, take_input
from tilewise.engine.options import Options
from tilewise.geometry.grid import Grid, WindowAxis
from tilewise.jobs.batches.passes import Batched, Reading, item_number
from tilewise.jobs.windows.cutter import PAD_MODES
from tilewise.jobs.windows.footprint import Footprint
from tilewise.jobs.windows.masks import points_in, take_mask, windows_in
from tilewise.jobs.windows.members import join_members
from tilewise.jobs.windows.placement import Placement
from tilewise.jobs.windows.reader import WindowReader
from tilewise.jobs.windows.routes import Route, direct_reader, in_own_order, rerouted
from tilewise.runtime.checks import fitting_value, is_sequence, one_of
from tilewise.runtime.warning import warn_user
from tilewise.storage.sources.base import Source
from tilewise.storage.sources.cache import BlockCache

_NUMBER = numbers.Number | np.generic


class Windows(Batched, Summarised):
    """Equal windows over an array, numbered in C order. `tw.windows` makes them.

    `len(w)` counts them, and `w[i]` reads one, with its own coordinates if the source is xarray.
    """

    def __init__(self, data: Input, placement: Placement, as_dataset: bool = False) -> None:
        self._input, self._placement, self._as_dataset = data, placement, as_dataset
        self._routes: dict[Any, Route] = {}
        for value, source in product(placement.used_pad or (), data.sources):
            if not isinstance(value, str):
                fitting_value("pad", value, source.dtype)

    def __len__(self) -> int:
        return len(self._placement)

    def _sources(self) -> list[Source]:
        return self._input.sources

    def _reader(self, n: int, memory: int | None) -> WindowReader:
        return direct_reader(Footprint(self._input, self._placement), n, memory)

    def _epoch_reader(self, n: int, shuffle: bool, memory: int | None, scratch: Any) -> WindowReader:
        # The route is kept, so that later epochs and a DataLoader's workers find its scratch.
        key = n, shuffle, memory, str(scratch)
        if key not in self._routes:
            options = Options.of({"memory": memory, "scratch": scratch})
            self._routes[key] = Route(Footprint(self._input, self._placement), n, shuffle, options)
        return self._routes[key].reader()

    def _reading(self) -> Reading:
        footprint = Footprint(self._input, self._placement)
        return Reading(footprint.window, footprint.least, footprint.everything)

    def _keeping(self, memory: int, copies: Copies | None = None) -> Self:
        other, footprint = copy.copy(self), Footprint(self._input, self._placement)
        if copies is not None:
            footprint = (
                rerouted(footprint, in_own_order(footprint, memory, 1), [], copies, memory) or footprint
            )
        other._single, other._routes = WindowReader(footprint, BlockCache(memory), 0, self._placement), {}
        return other

    @cached_property
    def _single(self) -> WindowReader:
        """It reads the windows that are asked for by number."""
        return self._reader(1, None)

    def __getitem__(self, index: int) -> Any:
        number = item_number(index, len(self), "window")
        return self._window(self._single.start(range(number, number + 1)).finish().data, number)

    def __iter__(self) -> Iterator[Any]:
        for number, batch in enumerate(self.batches(1)):
            yield self._window(batch.data, number)

    def _window(self, batch: Any, number: int) -> Any:
        data = {name: array[0] for name, array in batch.items()} if self._input.several else batch[0]
        if self._input.labelled:
            data = self._placement.label_window(data, number)
        return xr.Dataset(data, attrs=self._input.attrs) if self._as_dataset else data

    def plot(self, ax: Any = None) -> Any:
        """Draw the windows over the data, with their overlaps and halos, and those that `where` skips.

        Args:
            ax: The Matplotlib axes to draw on; by default a new figure's.

        Returns:
            The axes.
        """
        from tilewise.jobs.windows.plot import plot_windows

        return plot_windows(self._input, self._placement, ax)

    def _summary(self) -> tuple[str, dict[str, object]]:
        placement, settings = self._placement, self._placement.settings()
        rows = {"source": self._input.frame.sizes, "size": settings["size"]}
        if self._input.several:
            rows["variables"] = list(self._input.variables)
        if placement.scattered is None:
            grid = " × ".join(map(str, placement.grid.counts))
            rows |= {"stride": settings["stride"], "grid": f"{grid}, edge={settings['edge']!r}"}
        if placement.kept is not None:
            rows["skipped"] = f"{len(placement.grid) - len(self):,}"
        if any(placement.halo):
            rows["halo"] = settings["halo"]
        return f"Windows: {len(self):,}", rows


def require_windows(given: Any) -> Windows:
    if not isinstance(given, Windows):
        raise TypeError(f"Expected windows, as from tw.windows(data, size), not a {type(given).__name__}.")
    return given


def windows(
    data: Any,
    size: Any,
    *,
    overlap: Any = None,
    stride: Any = None,
    edge: str = "shift",
    halo: Any = 0,
    pad: Any = "reflect",
    where: Any = None,
    min_fraction: float | None = None,
    at: Any = None,
) -> Windows:
    """Lay equal windows over an array. No cell of `data` is read.

    `size`, `overlap`, `stride` and `halo` take a dict keyed by dimension name or axis number, a tuple, or one
    number for the spatial dimensions.

    Args:
        data: A path; an xarray, NumPy, zarr, dask, h5py or tensorstore array; a `Dataset`; or a dict of arrays.
        size: Dimensions that it leaves out go whole into each window.
        overlap: Cells that neighbours share.
        stride: Cells from one window to the next, instead of `overlap`. Default: `size`.
        edge: "shift" moves a last window back to end at the edge, "drop" keeps only windows on the stride, and
            "pad" lets the last one run over.
        halo: Context on both sides. A model sees `size + 2 * halo` cells, and `predict` keeps the core.
        pad: Values outside the array: "reflect", "edge", "wrap" or a number; or a dict of them by dimension.
        where: A boolean mask over some or all windowed dimensions. Keeps windows whose core has a true cell.
        min_fraction: Keeps only windows with at least this share of true cells in their core.
        at: `(n, k)` integer centres to use instead of a grid. A window starts at `centre - size // 2`.
    """
    if isinstance(data, Mapping) and not isinstance(data, xr.Dataset):
        source, sizes = join_members(data, size)
    else:
        source = take_input(data)
        sizes = extents("size", size, source.frame)
    if not isinstance(size, Mapping) and not is_sequence(size):
        sizes = _without_flat(sizes, source.frame, edge, at)
    frame, dims = source.frame, tuple(sizes)
    if not dims:
        raise ValueError(f"size={size!r} names no dimension. Choose from {list(frame.dims)}.")
    one_of("edge", edge, ("shift", "drop", "pad"))
    if at is not None and (overlap is not None or stride is not None):
        raise ValueError("at places each window itself. Leave out overlap and stride.")
    strides = _strides(source, sizes, overlap, stride)
    halos = whole_numbers("halo", per_windowed("halo", halo, frame, sizes), 0)
    pads = dict.fromkeys(dims, pad)
    if isinstance(pad, Mapping | tuple | list):
        pads = per_windowed("pad", pad, frame, sizes)
    for value in pads.values():
        known = value in PAD_MODES if isinstance(value, str) else isinstance(value, _NUMBER)
        if not known:
            raise ValueError(f"pad={value!r} is unknown. Use {', '.join(map(repr, PAD_MODES))} or a number.")
    grid = Grid(tuple(WindowAxis(frame.sizes[dim], sizes[dim], strides[dim], edge) for dim in dims))
    if at is None:
        _require_room(dims, grid)
    placement = Placement(
        frame,
        dims,
        grid,
        tuple(halos.get(dim, 0) for dim in dims),
        tuple(pads.get(dim, "reflect") for dim in dims),
        {name: (variable.dims, variable.attrs) for name, variable in source.variables.items()},
        scattered=None if at is None else _origins_at(at, dims, grid),
    )
    return Windows(source, _select(placement, where, min_fraction), isinstance(data, xr.Dataset))


def _without_flat(sizes: dict[Hashable, int], frame: Frame, edge: str, at: Any) -> dict[Hashable, int]:
    """One number for the size leaves out a spatial dimension of length 1, such as the sea surface's depth."""
    longer = {dim: size for dim, size in sizes.items() if frame.sizes[dim] != 1 or size == 1}
    if longer == sizes or len(longer) < 2:
        return sizes
    if at is not None:
        return longer if np.shape(at)[1:] == (len(longer),) else sizes
    if edge != "pad":
        return longer
    flat = [dim for dim in sizes if dim not in longer]
    warn_user(f"Windows are padded along {flat}, of length 1. Give size={longer} to leave that whole.")
    return sizes


def _strides(source: Input, sizes: dict[Hashable, int], overlap: Any, stride: Any) -> dict[Hashable, int]:
    if overlap is not None and stride is not None:
        raise ValueError(
            f"Give overlap={overlap!r} or stride={stride!r}, not both: stride is size - overlap."
        )
    if stride is not None:
        return sizes | whole_numbers("stride", per_windowed("stride", stride, source.frame, sizes), 1)
    given = per_windowed("overlap", 0 if overlap is None else overlap, source.frame, sizes)
    shared = whole_numbers("overlap", given, 0)
    for dim, cells in shared.items():
        if cells >= sizes[dim]:
            raise ValueError(
                f"overlap of {dim!r} is {cells}, but must be below its size, {sizes[dim]}. "
                f"Use at most {sizes[dim] - 1}."
            )
    return {dim: size - shared.get(dim, 0) for dim, size in sizes.items()}


def _require_room(dims: tuple[Hashable, ...], grid: Grid) -> None:
    for dim, axis in zip(dims, grid.axes, strict=True):
        if axis.size > axis.length > 0 and axis.edge != "pad":
            raise ValueError(
                f"The window is larger than the array along {dim!r}: {axis.size} cells of {axis.length}. "
                'Use a smaller size, or edge="pad".'
            )
    if math.prod(grid.counts) >= 2**63:
        raise ValueError(f"{grid.counts} windows are more than can be numbered (2**63). Use a larger stride.")


def _origins_at(at: Any, dims: tuple[Hashable, ...], grid: Grid) -> np.ndarray:
    centres = np.asarray(at)
    if centres.ndim == 1 and (len(dims) == 1 or not centres.size):
        centres = centres.reshape(-1, len(dims))
    if centres.ndim != 2 or centres.shape[1] != len(dims):
        raise ValueError(
            f"at has shape {centres.shape}, but needs (n, {len(dims)}): a column for each of {list(dims)}."
        )
    if centres.size and centres.dtype.kind not in "iu":
        raise TypeError(
            f"at must hold integer cell numbers, not {centres.dtype}. Round them and use .astype(int)."
        )
    lengths = [axis.length for axis in grid.axes]
    if (outside := np.flatnonzero(((centres < 0) | (centres >= lengths)).any(axis=1))).size:
        raise ValueError(
            f"Point {outside[0]} of at, {centres[outside[0]].tolist()}, lies outside "
            f"{dict(zip(dims, lengths, strict=True))}. Its columns are cell numbers, in that order."
        )
    return np.ascontiguousarray(centres, np.int64) - [axis.size // 2 for axis in grid.axes]


def _select(placement: Placement, where: Any, min_fraction: float | None) -> Placement:
    is_share = isinstance(min_fraction, numbers.Real) and 0 <= min_fraction <= 1
    if min_fraction is not None and (where is None or not is_share):
        raise ValueError(f"min_fraction={min_fraction!r} must be from 0 to 1, and needs a mask in where=.")
    if where is None:
        return placement
    frame, dims = placement.frame, placement.dims
    mask = take_mask("where", where, frame, {dim: [frame.sizes[dim]] for dim in dims})
    if placement.scattered is not None:
        kept = points_in(mask, dims, placement.size, placement.scattered, min_fraction)
        return replace(placement, scattered=kept)
    return replace(placement, kept=windows_in(mask, dims, placement.grid, min_fraction))
